"""A source is an endless, numbered sequence of rows, in which each epoch is a seeded permutation of its data."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from samestep.data.cached_dataset import CachedDataset
from samestep.data.permutation import permute
from samestep.data.rows import RowRules, Rows
from samestep.data.token_dataset import Document
from samestep.errors import InputError
from samestep.schedule import derive_seed

_SCAN_ROWS = 1 << 18


class Source(Protocol):
    name: str
    fingerprint: str
    rows: Rows  # all rows, or those of a stream's first block
    size: int | None  # rows per epoch, unless it is a stream

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        """Return `count` rows from row number `first` on, with `label` as their `Document.source`."""

    def tokens(self, first: int, count: int) -> int: ...

    def done(self, taken: int) -> tuple[int, int]:
        """The numbers of epochs and of files that are finished after `taken` rows."""

    def cursor(self) -> Any:
        """A JSON value that lets `seek` resume quickly, or None if the row number is enough."""
        return None

    def seek(self, cursor: Any) -> None:
        return None

    def in_file_order(self) -> Iterator[Rows]:
        """One unshuffled epoch."""


class IndexedSource(Source):
    """A source that is completely tokenized and packed before the run."""

    def __init__(self, name: str, dataset: CachedDataset, rules: RowRules, seed: int, shuffle: bool) -> None:
        self.name, self.fingerprint, self.rows = name, dataset.fingerprint, Rows(dataset, rules)
        self.size: int | None = len(self.rows)
        self._dataset, self._seed, self._shuffle = dataset, seed, shuffle

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        chosen = (self._permute(np.arange(start, start + n), epoch) for epoch, start, n in self._by_epoch(first, count))
        return [self.rows.documents(row, label) for rows in chosen for row in rows.tolist()]

    def tokens(self, first: int, count: int) -> int:
        rows, size = self.rows, len(self.rows)
        if rows.dataset.prompts:
            raise InputError("the answers' lengths are not known in advance, so give lengths in steps, rows or epochs")
        head = min(count, -first % size)
        epochs, tail = divmod(count - head, size)
        total = epochs * rows.counts.tokens
        for epoch, start, n in (*self._by_epoch(first, head), *self._by_epoch(first + count - tail, tail)):
            if rows.packing == "concat":  # every row but the last is full, so no lengths are read
                short_row = self._permute(np.array([size - 1]), epoch, inverse=True)[0]
                missing = -rows.counts.tokens % rows.seq_len if start <= short_row < start + n else 0
                total += n * rows.seq_len - missing
            else:
                for low in range(start, start + n, _SCAN_ROWS):
                    indices = np.arange(low, min(low + _SCAN_ROWS, start + n))
                    total += int(rows.lengths(self._permute(indices, epoch)).sum())
        return total

    def done(self, taken: int) -> tuple[int, int]:
        epochs, rest = divmod(taken, len(self.rows))
        # With shuffling, no file is finished before the epoch is.
        return epochs, epochs * len(self._dataset.files) + (0 if self._shuffle else bisect_right(self._file_ends, rest))

    def in_file_order(self) -> Iterator[Rows]:
        yield self.rows

    @cached_property
    def _file_ends(self) -> list[int]:
        return [max(1, self.rows.rows_until(end)) for end in self._dataset.file_ends]

    def _by_epoch(self, first: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Split a range of rows at epoch boundaries, into (epoch, first index within it, number of rows)."""
        while count:
            epoch, start = divmod(first, len(self.rows))
            rows = min(count, len(self.rows) - start)
            yield epoch, start, rows
            first, count = first + rows, count - rows

    def _permute(self, indices: np.ndarray, epoch: int, inverse: bool = False) -> np.ndarray:
        if not self._shuffle:
            return indices
        return permute(indices, len(self.rows), derive_seed(self._seed, "order", epoch), inverse)
