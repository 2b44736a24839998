"""Callbacks observe a run, and request logs, evaluations, saves and stops. None changes a step's result."""
