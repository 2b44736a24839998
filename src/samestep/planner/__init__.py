"""Predicts the memory and step time of every layout, from a model's config alone."""
