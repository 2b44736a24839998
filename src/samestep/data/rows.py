"""A corpus as numbered rows, each a list of documents.

All three packings are one structure: the examples are lined up end to end, and a row is the part
of that line between two edges. `concat` puts an edge every `seq_len` tokens, `none` one after each
example, and `whole` first lines up the examples row by row.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep.data.cache import cached, mapped
from samestep.data.corpus import Corpus
from samestep.data.packing import fit_whole
from samestep.data.selection import Counts, held_out, select


class Document(NamedTuple):
    """A stretch of the corpus that attends to itself only."""

    start: int
    length: int


@dataclass(frozen=True)
class RowRules:
    seq_len: int
    packing: str = "auto"
    overlong: str = "cut"
    share: tuple[float, float] = (0, 1)  # the records to take, as quantiles of a keyed hash
    seed: int = 0  # that hash's key


class Rows:
    def __init__(self, corpus: Corpus, rules: RowRules) -> None:
        self.corpus, self.seq_len = corpus, rules.seq_len
        self.packing = rules.packing
        if self.packing == "auto":
            self.packing = "concat" if corpus.weights is None else "none"
        folder = cached("rows", [corpus.fingerprint, asdict(rules)], lambda to: self._build(to, rules))
        self._starts = mapped(folder / "starts", np.int64)  # of each example, in the corpus
        self._bounds = mapped(folder / "bounds", np.int64)  # of each example, in the line, and its end
        self._edges = mapped(folder / "edges", np.int64)  # of each row, in the line; empty for concat
        facts = json.loads((folder / "facts.json").read_text())
        self.counts = Counts(**facts["counts"])
        self.longest_row: int = facts["longest_row"]
        self.longest_document: int = facts["longest_document"]

    def __len__(self) -> int:
        return -(-self.counts.tokens // self.seq_len) if self.packing == "concat" else len(self._edges) - 1

    def __getitem__(self, row: int) -> list[Document]:
        low, high = int(self._edge(row)), int(self._edge(row + 1))
        first, last = self._bounds.searchsorted(low, side="right") - 1, self._bounds.searchsorted(high)
        bounds = self._bounds[first : last + 1].tolist()
        return [
            Document(start + max(low - begin, 0), min(end, high) - max(begin, low))
            for start, begin, end in zip(self._starts[first:last].tolist(), bounds, bounds[1:], strict=False)
        ]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._edge(rows + 1) - self._edge(rows)

    def examples(self) -> Iterator[Document]:
        """In file order, before packing."""
        for example in np.argsort(self._starts):
            yield Document(int(self._starts[example]), int(self._bounds[example + 1] - self._bounds[example]))

    def _edge(self, row: int | np.ndarray) -> np.ndarray:
        if self.packing == "concat":
            return np.minimum(row * self.seq_len, self.counts.tokens)
        return self._edges[row]

    def _build(self, folder: Path, rules: RowRules) -> None:
        records = held_out(self.corpus, rules.share, rules.seed)
        limit = None if self.packing == "concat" else self.seq_len
        starts, lengths, counts = select(self.corpus, records, limit, rules.overlong)
        row_lengths = lengths
        if self.packing == "whole":
            row_of = fit_whole(lengths, self.seq_len)
            row_lengths = np.bincount(row_of, weights=lengths).astype(np.int64)
            order = np.argsort(row_of, kind="stable")
            starts, lengths = starts[order], lengths[order]
        edges = np.zeros(0) if limit is None else np.append(0, np.cumsum(row_lengths))
        for name, values in {
            "starts": starts,
            "bounds": np.append(0, np.cumsum(lengths)),
            "edges": edges,
        }.items():
            values.astype(np.int64).tofile(folder / name)
        facts = {
            "counts": asdict(counts),
            "longest_row": min(self.seq_len, counts.tokens if limit is None else int(row_lengths.max(initial=0))),
            "longest_document": min(self.seq_len, int(lengths.max(initial=0))),
        }
        (folder / "facts.json").write_text(json.dumps(facts))
