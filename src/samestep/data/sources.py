"""A source is an endless, numbered sequence of rows: n -> (epoch, i) -> keyed permutation -> row."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from samestep.data.cached_dataset import CachedDataset
from samestep.data.permutation import permute
from samestep.data.rows import RowRules, Rows
from samestep.data.token_dataset import Document
from samestep.schedule import derive_seed

_SCAN_ROWS = 1 << 18


class Source(Protocol):
    name: str
    fingerprint: str
    rows: Rows  # all of them, or a stream's first
    size: int | None  # rows per epoch, unless it is a stream

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        """Rows by their number, with `label` as their documents' source."""

    def tokens(self, first: int, count: int) -> int: ...

    def done(self, taken: int) -> tuple[int, int]:
        """The epochs and files that are finished once `taken` rows are."""

    def cursor(self) -> Any:
        """JSON from which `take` can go on quickly, or None if it needs none."""

    def seek(self, cursor: Any) -> None: ...

    def in_file_order(self) -> Iterator[Rows]:
        """One epoch."""


class Indexed:
    """A source that is prepared as a whole before the run."""

    def __init__(self, name: str, corpus: CachedDataset, rules: RowRules, seed: int, shuffle: bool) -> None:
        self.name, self.fingerprint, self.rows = name, corpus.fingerprint, Rows(corpus, rules)
        self.size: int | None = len(self.rows)
        self._corpus, self._seed, self._shuffle = corpus, seed, shuffle

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        chosen = (self._permute(np.arange(at, at + n), epoch) for epoch, at, n in self._stretches(first, count))
        return [self.rows.documents(row, label) for rows in chosen for row in rows.tolist()]

    def tokens(self, first: int, count: int) -> int:
        rows, size = self.rows, len(self.rows)
        head = min(count, -first % size)
        epochs, tail = divmod(count - head, size)
        total = epochs * rows.counts.tokens
        for epoch, at, n in (*self._stretches(first, head), *self._stretches(first + count - tail, tail)):
            if rows.packing == "concat":  # every row but the last is full, so none needs a look
                short_row_at = self._permute(np.array([size - 1]), epoch, inverse=True)[0]
                total += n * rows.seq_len - (-rows.counts.tokens % rows.seq_len if at <= short_row_at < at + n else 0)
            else:
                for low in range(at, at + n, _SCAN_ROWS):
                    total += int(
                        rows.lengths(self._permute(np.arange(low, min(low + _SCAN_ROWS, at + n)), epoch)).sum()
                    )
        return total

    def done(self, taken: int) -> tuple[int, int]:
        epochs, rest = divmod(taken, len(self.rows))
        # Shuffled, every file goes on until the epoch's end.
        return epochs, epochs * len(self._corpus.files) + (0 if self._shuffle else bisect_right(self._file_ends, rest))

    def cursor(self) -> None:
        return None

    def seek(self, cursor: Any) -> None:
        """A row's number is all that it takes."""

    def in_file_order(self) -> Iterator[Rows]:
        yield self.rows

    @cached_property
    def _file_ends(self) -> list[int]:
        return [max(1, self.rows.rows_until(end)) for end in self._corpus.file_ends]

    def _stretches(self, first: int, count: int) -> Iterator[tuple[int, int, int]]:
        """(epoch, index within it, rows)"""
        while count:
            epoch, at = divmod(first, len(self.rows))
            rows = min(count, len(self.rows) - at)
            yield epoch, at, rows
            first, count = first + rows, count - rows

    def _permute(self, indices: np.ndarray, epoch: int, inverse: bool = False) -> np.ndarray:
        if not self._shuffle:
            return indices
        return permute(indices, len(self.rows), derive_seed(self._seed, "order", epoch), inverse)
