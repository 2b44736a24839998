"""The one seam for the tests' null GPU, a stand-in for CUDA on which every value reads as 0.

Wherever the host decides something from a value that it reads from the device, it goes through
`read_or_assume`. The work that produces the value always runs. See tests/nullgpu/README.md.
"""

import os
from typing import TypeVar

T = TypeVar("T")

ACTIVE = os.environ.get("SAMESTEP_NULL_GPU") == "1"
WARNING = "SAMESTEP_NULL_GPU is set, so no result is checked, and every loss and speed below is a placeholder"


def read_or_assume(read: T, assumed: T) -> T:
    """The value that was `read` from the device; on the null GPU, what a working device would have given."""
    return assumed if ACTIVE else read
