"""A causal language model on audio frames, trained as a speech recogniser or pretrained with BEST-RQ.

A document has one placeholder per stacked frame. For a recogniser, a start token, transcript and end token follow.
"""
