"""Models that take images or audio through a transformers processor.

The processor sees each record twice. While the data is prepared it gives the token ids, including the placeholders for
images and clips, so that lengths, splits and mixtures work as for text. Ahead of a step it gives pixels and features.
"""
