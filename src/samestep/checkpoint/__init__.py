"""The run folder and its checkpoints. docs/run-folder.md describes the formats."""
