"""A run from its config to its export: building the engine, the loop, checkpoints and resuming."""
