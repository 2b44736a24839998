"""A causal language model on audio frames, trained as a speech recognizer or pretrained with BEST-RQ.

A document has one placeholder per stacked frame. For a recognizer, a start token, transcript and end token follow.
"""
