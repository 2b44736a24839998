"""Classifiers and reward models: a model with a score head, on text that it scores as a whole."""
