"""Attention over packed documents, and the output layer fused with its loss. Tensors in, tensors out."""
