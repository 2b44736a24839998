"""The parallel axes: where weights and gradients live, and how they are communicated.

Every layout computes with weights cast to the run's precision, keeps fp32 master copies of the trainable weights,
and accumulates gradients in fp32.
"""
