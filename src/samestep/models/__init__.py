"""Finding, building, loading and running transformers' own model classes."""
