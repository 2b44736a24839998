"""Kernels for attention, the loss, norms and experts. They take tensors, and know nothing of models."""
