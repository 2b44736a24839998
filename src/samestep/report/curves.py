"""Downsamples a metric over any number of steps, in bounded memory.

Steps fall into buckets, whose width doubles as the run grows. A bucket keeps its mean, and its lowest and highest
points with their steps, so a spike of one step in a million is still drawn exactly.
"""

from typing import NamedTuple

import numpy as np

MAX_BUCKETS = 1024


class _Buckets(NamedTuple):
    points: np.ndarray
    step_sum: np.ndarray
    value_sum: np.ndarray
    low: np.ndarray
    low_at: np.ndarray
    high: np.ndarray
    high_at: np.ndarray

    def merged(self, width: int) -> "_Buckets":
        old, keys = self, np.floor(self.low_at / width)
        if (keys[1:] < keys[:-1]).any():  # the steps are out of order, so someone has edited the file
            order = np.argsort(keys, kind="stable")
            old, keys = _Buckets(*(column[order] for column in self)), keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-np.inf))
        sizes = np.diff(starts, append=len(keys))

        def extreme(pick: np.ufunc, values: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            extremes = pick.reduceat(values, starts)
            return extremes, np.minimum.reduceat(np.where(values == extremes.repeat(sizes), steps, np.inf), starts)

        points, step_sum, value_sum = (np.add.reduceat(column, starts) for column in old[:3])
        lowest, highest = extreme(np.minimum, old.low, old.low_at), extreme(np.maximum, old.high, old.high_at)
        return _Buckets(points, step_sum, value_sum, *lowest, *highest)


class Curve:
    def __init__(self) -> None:
        self.width = 1  # of a bucket, in steps
        self.last: float | None = None
        self._buckets = _Buckets(*[np.empty(0)] * len(_Buckets._fields))

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        """Adds points, except those that are not finite."""
        finite = np.isfinite(values) & np.isfinite(steps)
        if not finite.any():
            return
        steps, values = steps[finite], values[finite]
        self.last = float(values[-1])
        new = (np.ones_like(steps), steps, values, values, steps, values, steps)
        self._buckets = _Buckets(*map(np.concatenate, zip(self._buckets, new, strict=True))).merged(self.width)
        while len(self._buckets.points) > MAX_BUCKETS:
            self.width *= 2
            self._buckets = self._buckets.merged(self.width)

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """With a width of 1, these are the points themselves."""
        return self._buckets.step_sum / self._buckets.points, self._buckets.value_sum / self._buckets.points

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns a band's outline: forward along the highest points, and back along the lowest."""
        buckets = self._buckets
        return np.append(buckets.high_at, buckets.low_at[::-1]), np.append(buckets.high, buckets.low[::-1])
