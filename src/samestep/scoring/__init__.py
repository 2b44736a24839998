"""Scorers, which give each of a model's answers a number: built-in ones, users' functions and reward models."""
