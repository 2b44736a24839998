"""Experiment trackers. Their failures never stop a run, and metrics.jsonl has everything that they receive."""
