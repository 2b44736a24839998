"""Python functions that a model calls while it answers."""
