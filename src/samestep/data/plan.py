"""The whole run's data: position -> stage -> (source, n)."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from samestep.config import Duration
from samestep.data.mixture import taken
from samestep.data.sources import Source
from samestep.data.store import Document
from samestep.errors import InputError
from samestep.schedule import Course, Timeline
from samestep.types import Progress


@dataclass(frozen=True)
class Stage:
    members: list[int]  # of the plan's sources
    weights: list[Fraction] | None  # None: by size
    length: Duration | None = None


class Plan:
    """A source that several stages use goes on where it was left. `length` is None if the stages give it."""

    def __init__(
        self, sources: Sequence[Source], stages: Sequence[Stage], length: Duration | None, batch_size: int
    ) -> None:
        self.sources, self.stages, self._batch_size = list(sources), list(stages), batch_size
        self._starts, self._before = [0], [[0] * len(sources)]  # of each stage: its position, and the rows taken
        for number, stage in enumerate(stages[:-1]):
            end = self._end_of(stage, length, number)
            self._before.append(self.taken(end))
            self._starts.append(end)
        last = stages[-1]
        end_of_stages = None if last.length is None else self._end_of(last, length, len(stages) - 1)
        if length is None and last.length is None and len(stages) > 1:
            raise InputError("data.stages: give the last stage a length, or set train.length")
        self.length = length or Duration.parse("1 epoch" if end_of_stages is None else f"{end_of_stages} rows")
        sizes = [source.size for source in sources]
        self._course = Course(
            epoch_rows=None if None in sizes else sum(filter(None, sizes)),
            whole_epochs=len(stages) == 1 and (last.weights is None or len(sources) == 1) and None not in sizes,
            breaks=tuple(self._starts[1:]),
            position_after=self.position_after,
        )
        if length is not None and (len(stages) > 1 or end_of_stages is not None):
            self._check_stages_fill(end_of_stages)

    def timeline(self, origin: Progress) -> Timeline:
        return Timeline(self.length, self._batch_size, self._course, origin)

    def taken(self, position: int) -> list[int]:
        """How many of the first `position` rows each source gives."""
        number = bisect_right(self._starts, position) - 1
        stage, counts = self.stages[number], list(self._before[number])
        weights = stage.weights or [Fraction(self.sources[member].size or 1) for member in stage.members]
        for member, count in zip(stage.members, taken(weights, position - self._starts[number]), strict=True):
            counts[member] += count
        return counts

    def step(self, before: Progress, count: int) -> tuple[list[list[Document]], Progress]:
        """The next `count` rows, and the progress after them."""
        position = before.rows + count
        rows = [row for at, first, n in self._parts(before.rows, count) for row in self.sources[at].take(first, n, at)]
        done = [source.done(n) for source, n in zip(self.sources, self.taken(position), strict=True)]
        epoch_rows = self._course.epoch_rows
        return rows, Progress(
            step=before.step + 1,
            rows=position,
            tokens=before.tokens + sum(document.length for row in rows for document in row),
            epoch=position // epoch_rows if epoch_rows else min(epochs for epochs, _ in done),
            stage=bisect_right(self._starts, position) - 1,
            files=sum(files for _, files in done),
            cursors={key: cursor for key, source in self._by_key().items() if (cursor := source.cursor())},
        )

    def seek(self, cursors: dict[str, Any]) -> None:
        for key, source in self._by_key().items():
            if key in cursors:
                source.seek(cursors[key])

    def position_after(self, position: int, tokens: int) -> int:
        """The first position at which `tokens` more tokens have been seen. Strides grow, then shrink."""
        stride, growing = 1, True
        while tokens > 0:
            seen = sum(self.sources[at].tokens(first, n) for at, first, n in self._parts(position, stride))
            if seen < tokens or stride == 1:
                position, tokens = position + stride, tokens - seen
                stride *= 2 if growing else 1
            else:
                stride, growing = stride // 2, False
        return position

    def _by_key(self) -> dict[str, Source]:
        """A cursor means nothing in other data."""
        return {f"{at}-{source.fingerprint[:16]}": source for at, source in enumerate(self.sources)}

    def _parts(self, position: int, count: int) -> Iterator[tuple[int, int, int]]:
        """(source, its first row, rows)"""
        for at, (first, end) in enumerate(zip(self.taken(position), self.taken(position + count), strict=True)):
            if end > first:
                yield at, first, end - first

    def _end_of(self, stage: Stage, run: Duration | None, number: int) -> int:
        """Of the newest stage."""
        length, start, batch = stage.length, self._starts[-1], self._batch_size
        if length is None:
            raise InputError(f"data.stages.{number}.length is missing; only the last stage may do without")
        if length.unit == "percent":
            if run is None or run.unit == "epochs":
                raise InputError("data.stages: a share of the run needs a train.length in steps, tokens or rows")
            length = replace(run, amount=max(Fraction(1), Fraction(round(run.amount * length.amount / 100))))
        if length.unit == "tokens":
            return start + math.ceil((self.position_after(start, int(length.amount)) - start) / batch) * batch
        sizes = [self.sources[member].size for member in stage.members]
        if length.unit == "epochs" and None in sizes:
            raise InputError(f"data.stages.{number} has a stream, whose size is not known; give its length in steps")
        rows = {"steps": batch, "rows": 1, "epochs": sum(filter(None, sizes))}[length.unit]
        return start + math.ceil(length.amount * rows)

    def _check_stages_fill(self, end_of_stages: int | None) -> None:
        timeline = self.timeline(Progress())
        last_begins, end = (
            timeline.steps(Duration.parse(f"{rows} rows")) for rows in (self._starts[-1], end_of_stages or 0)
        )
        rounding = len(self.stages)  # each may end up to a step late
        if last_begins >= timeline.total_steps or (end and abs(end - timeline.total_steps) > rounding):
            raise InputError(
                f"train.length is {timeline.total_steps} steps, and data.stages "
                + (f"add up to {end}" if end else f"reach the last stage after {last_begins}")
                + "; make them agree, or leave out train.length or the last stage's length"
            )
