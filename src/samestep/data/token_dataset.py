"""Tokenized records, in memory or mapped from disk."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from samestep.data.checked_array import Array
from samestep.data.examples import Tokens
from samestep.data.locations import File
from samestep.data.readers.base import Reading
from samestep.errors import InputError

_MAX_NAMED_BAD_RECORDS = 3
_COUNTERS = ("shapes", "forms", "unused_columns", "remarks")


@dataclass
class DatasetStats:
    """Counts and warnings from reading a source. Files are given by number, since the cache stores no file names."""

    shapes: Counter[str] = field(default_factory=Counter)  # records by dataset format
    forms: Counter[str] = field(default_factory=Counter)  # records by "chat", "completion", "text" or "ids"
    unused_columns: Counter[str] = field(default_factory=Counter)
    remarks: Counter[str] = field(default_factory=Counter)  # warnings, with the number of records that each concerns
    notes: list[tuple[int, str]] = field(default_factory=list)  # (file, warning)
    skipped: int = 0
    first_skipped: list[tuple[int, int, str]] = field(default_factory=list)  # (file, line, cause)
    largest_id: tuple[int, int, int] = (-1, 0, 0)  # (id, file, line)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "DatasetStats":
        values = values | {name: Counter(values[name]) for name in _COUNTERS}
        return cls(**values)

    def add(self, other: "DatasetStats") -> None:
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))
        self.notes += other.notes
        self.skipped += other.skipped
        self.first_skipped = (self.first_skipped + other.first_skipped)[:_MAX_NAMED_BAD_RECORDS]
        if other.largest_id[0] > self.largest_id[0]:
            self.largest_id = other.largest_id


@dataclass(eq=False)
class TokenDataset:
    tokens: Any  # all records' tokens, concatenated; a slice must stay within one record
    weights: Array | None  # each token's loss weight, or None if all are 1
    lengths: Array  # per record
    origins: Array  # (records, 2): file number and line
    stats: DatasetStats
    files: Sequence[File] = ()
    pairs: bool = False  # whether records alternate between a chosen answer and its rejected one
    scored: bool = False  # see `Reading.scored`
    prompts: Reading | None = None  # how the records were read, if they are prompts
    siblings: np.ndarray | None = None  # per record, the last record that was made from the same chat or pair
    extra: dict[str, np.ndarray] = field(default_factory=dict)  # further arrays for the cache writer
    annotations: Sequence[bytes] = ()  # each record's `Annotated.values` as JSON, if its format has any

    @classmethod
    def of(cls, records: Sequence[Tokens], origins: Any, stats: DatasetStats, **extra: np.ndarray) -> "TokenDataset":
        """Concatenate `records`, and note their largest token id in `stats`."""
        weights = None
        if any(record.weights is not None for record in records):
            parts = [np.ones(len(record.ids)) if record.weights is None else record.weights for record in records]
            weights = np.concatenate(parts, dtype=np.float32)
        tokens = np.concatenate([np.zeros(0, np.int32), *(record.ids for record in records)], dtype=np.int32)
        lengths = np.array([len(record.ids) for record in records], np.int64)
        origins = np.array(origins, np.int64).reshape(-1, 2)
        if tokens.size:
            file, line = origins[lengths.cumsum().searchsorted(tokens.argmax(), side="right")].tolist()
            stats.largest_id = (int(tokens.max()), file, line)
        return cls(tokens, weights, lengths, origins, stats, extra=extra)

    def records_at(self, tokens: Any) -> Any:
        """The number of the record that holds a token, or of each of an array of tokens."""
        return self._ends.searchsorted(tokens, side="right")

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.lengths[:].cumsum()

    def bad_record(self, record: int, cause: str) -> InputError:
        file, line = self.origins[record].tolist()
        return self.files[file].bad(line, cause)

    def check_vocabulary(self, size: int, advice: str) -> None:
        largest, file, line = self.stats.largest_id
        if largest >= size:
            raise self.files[file].bad(line, f"token id {largest} is outside the model's vocabulary of {size}{advice}")


class Document(NamedTuple):
    """A span of a dataset's tokens that attends only to itself."""

    start: int
    length: int
    dataset: TokenDataset
    source: int = 0

    @property
    def annotation(self) -> dict[str, Any]:
        """The values that its record has beside the tokens, such as a label."""
        stored = self.dataset.annotations
        return json.loads(stored[self.dataset.records_at(self.start)]) if len(stored) else {}

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids and loss weights. The first weight is 0, since nothing predicts the first token."""
        span, stored = slice(self.start, self.start + self.length), self.dataset.weights
        weights = np.ones(self.length, np.float32) if stored is None else stored[span].copy()
        weights[:1] = 0
        return self.dataset.tokens[span], weights
