"""Predicting memory and step time for every layout, from a model's config alone."""
