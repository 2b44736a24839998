"""A keyed permutation that needs no table: any index costs the same.

It is a Feistel network over the next power of four, walked until it lands below the size.
Stored runs depend on it. Changing it is a change of the checkpoint format.
"""

import numpy as np

from samestep.schedule import derive_seed

_ROUNDS = 8


def avalanche(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. An affine round would leave a batch nearly all of one parity."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(indices: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(key, round_)) for round_ in range(_ROUNDS)]
    values = indices.astype(np.uint64)
    walking = np.arange(len(values))
    while walking.size:
        left, right = values[walking] >> half, values[walking] & mask
        for round_key in reversed(keys) if inverse else keys:
            left, right = right, left ^ (avalanche(right ^ round_key) & mask)
        values[walking] = (right << half) | left  # swapped, so the same network undoes itself
        walking = walking[values[walking] >= size]
    return values.astype(np.int64)
