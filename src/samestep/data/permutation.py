"""A seeded permutation that computes any index in constant time and memory.

It is a Feistel network over the next power of four, with cycle walking: it is applied again until the result is below
the size. Stored runs depend on it, so changing it changes the checkpoint format.
"""

import numpy as np

from samestep.schedule import derive_seed

_ROUNDS = 8


def avalanche(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer. With an affine round, nearly all indices in a batch would have the same parity."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(indices: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(key, round_)) for round_ in range(_ROUNDS)]
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while pending.size:
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in reversed(keys) if inverse else keys:
            left, right = right, left ^ (avalanche(right ^ round_key) & mask)
        values[pending] = (right << half) | left  # swapped, so that reversed keys invert the network
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
