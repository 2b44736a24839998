"""The rows of each training step, and of each part of an evaluation, before they are split into micro-batches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from samestep.data.microbatch import BatchingConfig
from samestep.data.permutation import permute
from samestep.data.rows import Rows
from samestep.data.sampler import Sampler
from samestep.data.token_dataset import Document
from samestep.schedule import derive_seed
from samestep.types import Progress

EVAL_ROWS_PER_RANK = 64
#: An evaluation's rows that share a KL baseline. It is the same number on every layout.
EVAL_ROWS_PER_BASELINE = 256


@dataclass(frozen=True)
class StepRows:
    """The rows of all ranks. See `samestep.types.StepData` for the other fields."""

    rows: Sequence[Sequence[Any]]
    progress: Progress = field(default_factory=Progress)  # at step 0 in an evaluation
    counts: Mapping[str, int] = field(default_factory=dict)
    attended_pairs: int = 0


def training_steps(sampler: Sampler, progress: Progress) -> Iterator[StepRows]:
    """The steps that follow `progress`, to the end of the run."""
    timeline = sampler.timeline
    sampler.seek(progress)
    while progress.step < timeline.total_steps:
        rows, progress = sampler.step(progress, timeline.next_rows(progress))
        tokens: Counter[int] = Counter()
        for row in rows:
            tokens[row[0].source] += sum(document.length for document in row)
        counts = {"rows": len(rows), "tokens": tokens.total()}
        if len(sampler.sources) > 1:
            counts |= {f"tokens/{source.name}": tokens[index] for index, source in enumerate(sampler.sources)}
        pairs = sum(document.length * (document.length + 1) // 2 for row in rows for document in row)
        yield StepRows(rows, progress, counts, pairs)


def evaluation_indices(size: int, max_rows: int | None) -> np.ndarray:
    """Every index below `size`, or the same sample of `max_rows` of them each time."""
    indices = np.arange(min(size, max_rows or size))
    return indices if len(indices) == size else np.sort(permute(indices, size, derive_seed("evaluation")))


def evaluation_rows(parts: Sequence[Rows], max_rows: int | None) -> Iterator[list[Document]]:
    """The rows to evaluate, of a set that has a part from each of several sources."""
    firsts = np.cumsum([0, *map(len, parts)])
    indices = evaluation_indices(int(firsts[-1]), max_rows)
    owners = firsts.searchsorted(indices, side="right") - 1
    return (parts[owner].documents(index - firsts[owner]) for index, owner in zip(indices, owners, strict=True))


def evaluation_batch_rows(batching: BatchingConfig) -> int:
    return max(EVAL_ROWS_PER_RANK, batching.max_rows or 0) * batching.nominal_ranks


def in_groups(rows: Iterable[Sequence[Any]], size: int) -> Iterator[StepRows]:
    remaining = iter(rows)
    return map(StepRows, iter(lambda: list(islice(remaining, size)), []))
