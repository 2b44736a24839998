"""A causal language model that hears: as a recogniser, or pretrained with BEST-RQ.

    manifest -> corpus -> rows -> passes

A document is a place for each stacked frame, and then for a recogniser a start token, the transcript and its end.
"""
