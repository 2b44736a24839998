"""Callbacks observe a run and ask for things. None changes the mathematics."""
