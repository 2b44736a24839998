"""The training step, and what it needs first: device settings, parallelism and checked kernels."""
