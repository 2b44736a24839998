"""Tokenised records, in memory or mapped from disk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from samestep.data.locations import File
from samestep.errors import InputError

_BAD_RECORDS_NAMED = 3


@dataclass
class DatasetStats:
    """What reading turned up. Files go by their number, since the cache knows no names."""

    shapes: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)  # chat, completion (a prompt's, as plain text), text or ids
    unused_columns: Counter[str] = field(default_factory=Counter)
    remarks: Counter[str] = field(default_factory=Counter)  # each with the number of records it is about
    notes: list[tuple[int, str]] = field(default_factory=list)  # (file, note)
    skipped: int = 0
    first_skipped: list[tuple[int, int, str]] = field(default_factory=list)  # (file, line, cause)
    largest_id: tuple[int, int, int] = (-1, 0, 0)  # (id, file, line)

    def add(self, other: "DatasetStats") -> None:
        for name in ("shapes", "forms", "unused_columns", "remarks"):
            getattr(self, name).update(getattr(other, name))
        self.notes += other.notes
        self.skipped += other.skipped
        self.first_skipped = (self.first_skipped + other.first_skipped)[:_BAD_RECORDS_NAMED]
        if other.largest_id[0] > self.largest_id[0]:
            self.largest_id = other.largest_id


@dataclass(eq=False)
class TokenDataset:
    tokens: Any  # every record's, end to end; it can be sliced within a record
    weights: np.ndarray | None  # of predicting each token; None while every weight is 1
    lengths: np.ndarray  # per record
    origins: np.ndarray  # (records, 2): the number of its file, and its line
    stats: DatasetStats
    files: Sequence[File] = ()
    pairs: bool = False  # whether the records come in twos: a chosen answer, and the rejected one
    siblings: np.ndarray | None = None  # per record, the last one that was made from the same chat

    @classmethod
    def of(
        cls, records: Sequence[tuple[np.ndarray, np.ndarray | None]], origins: Any, stats: DatasetStats
    ) -> "TokenDataset":
        weights = None
        if any(own is not None for _, own in records):
            weights = np.concatenate(
                [np.ones(len(ids)) if own is None else own for ids, own in records], dtype=np.float32
            )
        tokens = np.concatenate([np.zeros(0, np.int32), *(ids for ids, _ in records)], dtype=np.int32)
        lengths = np.array([len(ids) for ids, _ in records], np.int64)
        return cls(tokens, weights, lengths, np.array(origins, np.int64).reshape(-1, 2), stats)

    def bad_record(self, record: int, cause: str) -> InputError:
        file, line = self.origins[record].tolist()
        return self.files[file].bad(line, cause)

    def check_vocabulary(self, size: int, advice: str) -> None:
        largest, file, line = self.stats.largest_id
        if largest >= size:
            raise self.files[file].bad(line, f"token id {largest} is outside the model's vocabulary of {size}{advice}")


class Document(NamedTuple):
    """A stretch of a store that attends to itself only."""

    start: int
    length: int
    store: TokenDataset
    source: int = 0

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Its ids and weights. Nothing predicts its first token."""
        part = slice(self.start, self.start + self.length)
        weights = np.ones(self.length, np.float32) if self.store.weights is None else self.store.weights[part].copy()
        weights[:1] = 0
        return self.store.tokens[part], weights
