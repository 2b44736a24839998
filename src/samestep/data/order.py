"""The order of the rows, as a function of one integer: position -> (epoch, i) -> row.

Each epoch has its own keyed permutation: a Feistel network over the next power of four, walked
until it lands below the row count. Any position costs the same, and nothing is stored.

Stored runs depend on this order. Changing it is a change of the checkpoint format.
"""

import numpy as np

from samestep.data.rows import Rows
from samestep.schedule import derive_seed

_ROUNDS = 8
_SCAN_ROWS = 1 << 20


def _avalanche(x: np.ndarray) -> np.ndarray:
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
            left, right = right, left ^ (_avalanche(right ^ round_key) & mask)
        values[walking] = (right << half) | left  # swapped, so the same network undoes itself
        walking = walking[values[walking] >= size]
    return values.astype(np.int64)


class Order:
    def __init__(self, rows: Rows, seed: int, shuffle: bool) -> None:
        self._rows, self._seed, self._shuffle = rows, seed, shuffle

    def rows_at(self, position: int, count: int) -> np.ndarray:
        """`count` rows from `position` on, all within one epoch."""
        epoch, first = divmod(position, len(self._rows))
        return self._permute(np.arange(first, first + count), epoch)

    def position_after(self, position: int, tokens: int) -> int:
        """The first position at which `tokens` more tokens have been seen."""
        size, epoch_tokens = len(self._rows), self._rows.counts.tokens
        while tokens > 0:
            epoch, index = divmod(position, size)
            if index == 0 and tokens > epoch_tokens:
                epochs = (tokens - 1) // epoch_tokens
                count, seen = epochs * size, epochs * epoch_tokens
            elif self._rows.packing == "concat":  # every row but one is full, so none needs a look
                count = min(size - index, -(-tokens // self._rows.seq_len))
                short_row_at = self._permute(np.array([size - 1]), epoch, inverse=True)[0]
                missing = -epoch_tokens % self._rows.seq_len if index <= short_row_at < index + count else 0
                seen = count * self._rows.seq_len - missing
            else:
                running = np.cumsum(self._rows.lengths(self.rows_at(position, min(size - index, _SCAN_ROWS))))
                count = min(len(running), int(running.searchsorted(tokens)) + 1)
                seen = int(running[count - 1])
            position, tokens = position + count, tokens - seen
        return position

    def _permute(self, indices: np.ndarray, epoch: int, inverse: bool = False) -> np.ndarray:
        if not self._shuffle:
            return indices
        return permute(indices, len(self._rows), derive_seed(self._seed, "order", epoch), inverse)
