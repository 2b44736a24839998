"""Packs a dataset's examples into numbered rows. A row is a list of documents.

All three packings share one structure: the examples are concatenated into one sequence, and a row is the part of it
between two edges. `concat` puts an edge every `seq_len` tokens, and `none` after each example. `whole` (best-fit
packing) first reorders the examples row by row. A preference pair is one row of two documents.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from samestep.data.cache import cached
from samestep.data.cached_dataset import CachedDataset
from samestep.data.packing import best_fit
from samestep.data.selection import Counts, select
from samestep.data.splits import Split
from samestep.data.token_dataset import Document, TokenDataset

# This many records are packed together. Changing it would change the rows with which stored runs resume.
_BATCH_RECORDS = 1 << 17
_ARRAYS = ("starts", "bounds", "edges")


@dataclass(frozen=True)
class RowRules:
    seq_len: int
    packing: str = "auto"
    overlong: str = "cut"
    share: Split | None = None

    def packing_of(self, dataset: TokenDataset) -> str:
        if self.packing != "auto":
            return self.packing
        return "concat" if dataset.weights is None and not dataset.pairs else "none"


class Rows:
    def __init__(self, dataset: TokenDataset, rules: RowRules) -> None:
        self.dataset, self.seq_len, self.packing = dataset, rules.seq_len, rules.packing_of(dataset)
        if isinstance(dataset, CachedDataset):
            key = [dataset.fingerprint, asdict(rules), dataset.pairs]
            entry = cached("rows", key, lambda folder: self._build(folder, rules))
            metadata, arrays = entry.metadata, [entry.array(name, np.int64) for name in _ARRAYS]
        else:
            streams = {name: io.BytesIO() for name in _ARRAYS}
            metadata = self._pack(streams, rules)
            arrays = [np.frombuffer(stream.getvalue(), np.int64) for stream in streams.values()]
        # `starts` are the examples' offsets in the dataset, and `bounds` their offsets in the concatenated sequence.
        # `edges` are the rows' offsets in that sequence, which `concat` computes and does not store.
        self._starts, self._bounds, self._edges = arrays
        self.counts = Counts(**metadata["counts"])
        self.longest_row: int = metadata["longest_row"]
        self.longest_document: int = metadata["longest_document"]
        #: Entry b counts the examples of more than 2**(b-1) and up to 2**b tokens.
        self.histogram: list[int] = metadata["histogram"]

    def __len__(self) -> int:
        return -(-self.counts.tokens // self.seq_len) if self.packing == "concat" else len(self._edges) - 1

    def documents(self, row: int, source: int = 0) -> list[Document]:
        if self.packing == "concat":
            low, high = self._edge(np.array([row, row + 1])).tolist()
        else:
            low, high = self._edges[row : row + 2].tolist()
        second, last = self._bounds.searchsorted([low + 1, high]).tolist()
        first = second - 1
        bounds = self._bounds[first : last + 1].tolist()
        return [
            Document(start + max(low - begin, 0), min(end, high) - max(begin, low), self.dataset, source)
            for start, begin, end in zip(self._starts[first:last].tolist(), bounds, bounds[1:], strict=False)
        ]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._edge(rows + 1) - self._edge(rows)

    def examples(self) -> Iterator[Document]:
        """The examples in file order, before packing."""
        for index in np.argsort(self._starts[:]).tolist() if self.packing == "whole" else range(len(self._starts)):
            yield Document(int(self._starts[index]), int(self._bounds[index + 1] - self._bounds[index]), self.dataset)

    def example_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and the length of every example."""
        return self._starts[:], np.diff(self._bounds[:])

    def rows_until(self, token: int) -> int:
        """The number of unshuffled rows after which every example that starts before `token` has been seen."""
        earlier = np.flatnonzero(self._starts[:] < token) if self.packing == "whole" else None
        examples = self._starts.searchsorted(token) if earlier is None else earlier.max(initial=-1) + 1
        end = int(self._bounds[examples])
        return -(-end // self.seq_len) if self.packing == "concat" else int(self._edges.searchsorted(end))

    def _edge(self, rows: np.ndarray) -> np.ndarray:
        if self.packing == "concat":
            return np.minimum(rows * self.seq_len, self.counts.tokens)
        return self._edges[rows]

    def _build(self, folder: Path, rules: RowRules) -> dict[str, Any]:
        with ExitStack() as stack:
            return self._pack({name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}, rules)

    def _pack(self, streams: Mapping[str, BinaryIO], rules: RowRules) -> dict[str, Any]:
        """Write the three arrays to `streams`, and return the counts."""

        def append(name: str, values: Any) -> None:
            streams[name].write(np.asarray(values, np.int64).tobytes())

        dataset, concat = self.dataset, self.packing == "concat"
        counts, histogram = Counts(), np.zeros(64, np.int64)
        offset = longest_row = longest_document = 0
        append("bounds", [0])
        append("edges", [0])
        for first in range(0, len(dataset.lengths), _BATCH_RECORDS):
            lengths = dataset.lengths[first : first + _BATCH_RECORDS]
            records, starts = first + np.arange(len(lengths)), offset + lengths.cumsum() - lengths
            offset += int(lengths.sum())
            if rules.share is not None and isinstance(dataset, CachedDataset):
                in_split = rules.share.holds(dataset.hashes[records])
                records, starts = records[in_split], starts[in_split]
            starts, lengths, added = select(dataset, records, starts, None if concat else self.seq_len, rules.overlong)
            row_lengths = lengths[0::2] + lengths[1::2] if dataset.pairs else lengths
            if self.packing == "whole":
                row_of = best_fit(lengths, self.seq_len)
                row_lengths = np.bincount(row_of, weights=lengths).astype(np.int64)
                order = np.argsort(row_of, kind="stable")
                starts, lengths = starts[order], lengths[order]
            append("starts", starts)
            append("bounds", counts.tokens + lengths.cumsum())
            append("edges", [] if concat else counts.tokens + row_lengths.cumsum())
            counts += added
            histogram += np.bincount(np.ceil(np.log2(lengths)).astype(np.int64), minlength=64)
            longest_row = max(longest_row, counts.tokens if concat else int(row_lengths.max(initial=0)))
            longest_document = max(longest_document, int(lengths.max(initial=0)))
        return {
            "counts": asdict(counts),
            "longest_row": longest_row if dataset.pairs else min(self.seq_len, longest_row),
            "longest_document": min(self.seq_len, longest_document),
            "histogram": np.trim_zeros(histogram, "b").tolist(),
        }
