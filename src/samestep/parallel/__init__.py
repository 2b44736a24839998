"""Placements: where weights and gradients live. See `samestep.types.Placement`.

All of them compute with weights cast to the run's precision, keep fp32 masters of the weights that
train, and sum gradients in fp32.
"""
