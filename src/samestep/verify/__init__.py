"""Comparing the gradients of a layout with those of plain PyTorch."""
