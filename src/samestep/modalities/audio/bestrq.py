"""BEST-RQ's labels: a frame is projected at random, and its label is the nearest of random unit vectors.

Every run has the same projection and codebook, so losses can be compared, and any export can be trained further.
"""

from functools import cache

import numpy as np

CODES, CODE_WIDTH = 8192, 16
_BLOCK_FRAMES = 256


def labels(frames: np.ndarray) -> np.ndarray:
    projection, codebook = quantizer(frames.shape[1])
    blocks = np.split(frames.astype(np.float64) @ projection, range(_BLOCK_FRAMES, len(frames), _BLOCK_FRAMES))
    return np.concatenate([(block @ codebook.T).argmax(axis=1) for block in blocks])


@cache
def quantizer(width: int) -> tuple[np.ndarray, np.ndarray]:
    """The projection (width, 16) and the codebook (8192, 16). The projection's scale changes no label."""
    rng = np.random.RandomState(0)  # stable across numpy versions, which stored runs depend on
    codebook = rng.standard_normal((CODES, CODE_WIDTH))
    return rng.uniform(-1, 1, (width, CODE_WIDTH)), codebook / np.linalg.norm(codebook, axis=1, keepdims=True)
