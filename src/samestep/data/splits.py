"""Held-out splits. A seeded hash of a record's tokens decides its split, so duplicates stay together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samestep.data.cached_dataset import CachedDataset
from samestep.data.permutation import avalanche
from samestep.schedule import derive_seed

_END = 1 << 63
# A split's size is exact up to this many records per source. Beyond that, its bounds are estimated from them.
_SAMPLE_RECORDS = 1 << 21


@dataclass(frozen=True)
class Split:
    """The records whose keyed hash is at least `low` and below `high`."""

    key: int
    low: int
    high: int

    @classmethod
    def between(cls, low: float, high: float, datasets: Sequence[CachedDataset], seed: int) -> "Split":
        """The split between two quantiles of the hashes of all `datasets` together."""
        key = derive_seed(seed, "share")
        values = np.sort(np.concatenate([_keyed(dataset.hashes[:_SAMPLE_RECORDS], key) for dataset in datasets]))

        def bound(quantile: float) -> int:
            below = math.ceil(round(quantile * len(values), 6))
            return 0 if not below else _END if quantile >= 1 else int(values[below - 1]) + 1

        return cls(key, bound(low), bound(high))

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        values = _keyed(hashes, self.key)
        return (values >= np.uint64(self.low)) & (values < np.uint64(self.high))


def _keyed(hashes: np.ndarray, key: int) -> np.ndarray:
    return avalanche(hashes ^ np.uint64(key)) >> np.uint64(1)
