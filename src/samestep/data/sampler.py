"""The sampler, which maps a position (the number of rows consumed) to a stage, and to rows of each source."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from samestep.config import Duration, Length
from samestep.config.schema.training import BatchRamp
from samestep.data.mixture import taken
from samestep.data.sources import Source
from samestep.data.token_dataset import Document
from samestep.errors import InputError, counted
from samestep.schedule import EpochInfo, Ramp, Timeline
from samestep.types import Progress

_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Stage:
    members: list[int]  # indices of the sampler's sources
    weights: list[Fraction] | None  # None: in proportion to the sources' sizes
    length: Duration | None = None


@dataclass(frozen=True)
class _Segment:
    """A stage, or the rest of it after a resume changed the recipe."""

    stage: int
    start: int
    stage_began: int
    taken: list[int]  # the rows consumed from each source before `start`


def _total_rows(sources: Sequence[Source]) -> int | None:
    sizes = [source.size for source in sources]
    return None if None in sizes else sum(filter(None, sizes))  # a stream has no size


class Sampler:
    """Chooses each step's rows. A source continues across stages. If `length` is None, the stages determine it."""

    def __init__(
        self,
        sources: Sequence[Source],
        stages: Sequence[Stage],
        length: Length | None,
        batch_size: int,
        ramp: BatchRamp | None = None,
        drop_last: bool = False,
    ) -> None:
        self.sources, self.stages, self._batch_size = list(sources), list(stages), batch_size
        if length is None and stages[-1].length is None and len(stages) > 1:
            raise InputError("data.stages: give the last stage a length, or set train.length")
        self._requested_length, self._original, self._drop_last = length, self, drop_last
        self._epoch_info = EpochInfo(None, self.position_after, False)  # until the stages are planned
        self._ramp = None if ramp is None else self._resolve_ramp(ramp)
        end_of_stages = self._plan_stages(Progress())
        if length is not None and (len(stages) > 1 or end_of_stages is not None):
            self._check_stage_lengths(end_of_stages)

    def resumed_at(self, origin: Progress) -> "Sampler":
        """A copy for a resume with a changed recipe. The stage and each source continue from `origin`."""
        sampler = copy.copy(self)
        sampler._plan_stages(origin)
        return sampler

    def until(self, length: Length) -> "Sampler":
        """A copy with another run length. The stage boundaries and the batch ramp do not move."""
        sampler = copy.copy(self)
        sampler.length = length
        return sampler

    @property
    def timeline(self) -> Timeline:
        return Timeline.of(self.length, self._batch_size, self._epoch_info, self._origin, self._ramp)

    def taken(self, position: int) -> list[int]:
        """How many rows each source has given at `position`, with those that `drop_last` has left out."""
        return self._taken(self._segment_at(position), self._with_dropped(position))

    def _taken(self, segment: _Segment, rows: int) -> list[int]:
        stage, counts = self.stages[segment.stage], list(segment.taken)
        weights = stage.weights or [Fraction(self.sources[member].size or 1) for member in stage.members]
        then, now = (taken(weights, row - segment.stage_began) for row in (self._with_dropped(segment.start), rows))
        for member, before, after in zip(stage.members, then, now, strict=True):
            counts[member] += after - before
        return counts

    def step(self, before: Progress, count: int) -> tuple[list[list[Document]], Progress]:
        """The next `count` rows, and the progress after them."""
        ranges = self._row_ranges(before.rows, count)
        rows = [row for index, first, n in ranges for row in self.sources[index].take(first, n, index)]
        now = (before.step + 1, before.rows + count, before.tokens + sum(d.length for row in rows for d in row))
        counts, stage, epoch_rows = self.taken(now[1]), self._segment_at(now[1]).stage, self._epoch_info.epoch_rows
        done = [source.done(n) for source, n in zip(self.sources, counts, strict=True)]
        return rows, Progress(
            *now,
            epoch=now[1] // epoch_rows if epoch_rows else min(epochs for epochs, _ in done),
            stage=stage,
            files=sum(files for _, files in done),
            places={
                "stage_began": before.places.get("stage_began", [0, 0, 0]) if stage == before.stage else list(now),
                "taken": dict(zip(self._by_key(), counts, strict=True)),
                "cursors": {key: cursor for key, source in self._by_key().items() if (cursor := source.cursor())},
            },
        )

    def rows_used(self) -> Iterator[list[Document]]:
        """Yield each row that the run will read, once. No source may be a stream."""
        for index, (source, count) in enumerate(zip(self.sources, self.taken(self.timeline.total_rows), strict=True)):
            count = min(count, len(source.rows))
            for first in range(0, count, _ROWS_AT_ONCE):
                yield from source.take(first, min(_ROWS_AT_ONCE, count - first), index)

    def seek(self, progress: Progress) -> None:
        cursors = progress.places.get("cursors", {})
        for key, source in self._by_key().items():
            if key in cursors:
                source.seek(cursors[key])

    def position_after(self, position: int, tokens: int) -> int:
        """The first position that is `tokens` tokens further on, found by exponential search."""
        if position < self._origin.rows:  # for a duration that had passed before the recipe changed
            return self._original.position_after(position, tokens)
        stride, growing = 1, True
        while tokens > 0:
            seen = sum(self.sources[index].tokens(first, n) for index, first, n in self._row_ranges(position, stride))
            if seen < tokens or stride == 1:
                position, tokens = position + stride, tokens - seen
                stride *= 2 if growing else 1
            else:
                stride, growing = stride // 2, False
        return position

    def _by_key(self) -> dict[str, Source]:
        """The keys include the fingerprint, so that a saved position is never applied to other data."""
        return {f"{index}-{source.fingerprint[:16]}": source for index, source in enumerate(self.sources)}

    def _row_ranges(self, position: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Yield (source index, first row, row count) for the `count` rows from `position` on."""
        epochs, stop = self._epoch_info, position + count
        while position < stop:
            rows = stop - position
            if epochs.dropped_rows and epochs.epoch_rows:  # a range must not include the end of an epoch
                rows = min(rows, epochs.epoch_rows - position % epochs.epoch_rows)
            ends = self._taken(self._segment_at(position + rows), self._with_dropped(position) + rows)
            for index, (first, end) in enumerate(zip(self.taken(position), ends, strict=True)):
                if end > first:
                    yield index, first, end - first
            position += rows

    def _with_dropped(self, position: int) -> int:
        return position + position // (self._epoch_info.epoch_rows or 1) * self._epoch_info.dropped_rows

    def _segment_at(self, position: int) -> _Segment:
        return self._segments[bisect_right(self._segments, position, key=lambda segment: segment.start) - 1]

    def _resolve_ramp(self, ramp: BatchRamp) -> Ramp:
        """Convert the ramp's length. Tokens are counted in the first stage's mixture: stages may depend on the ramp."""
        amount, unit = ramp.length.amount, ramp.length.unit
        if unit == "percent":
            if self._requested_length is None and self.stages[-1].length is not None:
                raise InputError("train.batch_ramp.length: a percentage of the run needs a train.length")
            (run,) = (self._requested_length or Duration.parse("1 epoch")).alternatives
            amount, unit = run.amount * amount / 100, run.unit
        if unit == "epochs":
            if (rows := _total_rows(self.sources)) is None:
                raise InputError("a stream's size is unknown, so give train.batch_ramp.length in steps, rows or tokens")
            amount *= rows
        if unit == "tokens":
            self._origin, self._segments = Progress(), [_Segment(0, 0, 0, [0] * len(self.sources))]
            return Ramp(ramp.start, self.position_after(0, math.ceil(amount)), in_steps=False)
        return Ramp(ramp.start, math.ceil(amount), in_steps=unit == "steps")

    def _plan_stages(self, origin: Progress) -> int | None:
        """Compute where each stage begins. Returns the position at which the last one ends, if it has a length."""
        self._origin, last = origin, self.stages[-1]
        began, counts = origin.places.get("stage_began", [0, 0, 0]), origin.places.get("taken", {})
        spent = {"steps": origin.step - began[0], "rows": origin.rows - began[1], "tokens": origin.tokens - began[2]}
        first = min(origin.stage, len(self.stages) - 1)
        self._segments = [_Segment(first, origin.rows, began[1], [counts.get(key, 0) for key in self._by_key()])]
        for number in range(first + 1, len(self.stages)):
            end, spent = self._last_segment_end(spent), {}
            self._segments.append(_Segment(number, end, end, self.taken(end)))
        end_of_stages = None if last.length is None else self._last_segment_end(spent)
        default_length = Duration.parse("1 epoch" if end_of_stages is None else f"{end_of_stages} rows")
        self.length: Length = self._requested_length or default_length
        rows = _total_rows(self.sources)
        is_by_size = last.weights is None or len(self.sources) == 1
        self._epoch_info = EpochInfo(
            epoch_rows=rows,
            whole_epochs=len(self.stages) == 1 and is_by_size and rows is not None,
            breaks=tuple(segment.start for segment in self._segments[1:]),
            position_after=self.position_after,
        )
        if self._drop_last:
            if last.length is not None:
                raise InputError("train.drop_last does not apply to data.stages with lengths; leave it out")
            self._epoch_info = self._epoch_info.without_short_step(self._batch_size)
        return end_of_stages

    def _last_segment_end(self, spent: dict[str, int]) -> int:
        number, start, run = self._segments[-1].stage, self._segments[-1].start, self._requested_length
        length = self.stages[number].length
        if length is None:
            raise InputError(f"data.stages.{number}.length is missing; only the last stage may omit it")
        amount, unit = length.amount, length.unit
        if unit == "percent":
            if not isinstance(run, Duration) or run.unit == "epochs":
                raise InputError("data.stages: a percentage of the run needs a train.length in steps, tokens or rows")
            amount, unit = Fraction(max(1, round(run.amount * amount / 100))), run.unit
        if unit == "epochs":
            if (rows := _total_rows([self.sources[member] for member in self.stages[number].members])) is None:
                raise InputError(f"data.stages.{number} has a stream, of unknown size; give its length in steps")
            amount, unit = amount * rows, "rows"
        left = max(0, math.ceil(amount) - spent.get(unit, 0))
        if unit == "rows":
            return start + left
        epoch_info = EpochInfo(None, self.position_after, False, tuple(segment.start for segment in self._segments))
        timeline = Timeline(length, self._batch_size, epoch_info, self._origin, self._ramp)
        if unit == "tokens":
            return timeline.rows_after(timeline.step_at(self.position_after(start, left)))
        return timeline.rows_after(timeline.step_at(start) + left)

    def _check_stage_lengths(self, end_of_stages: int | None) -> None:
        timeline = self.timeline
        last_begins, end = (
            timeline.steps(Duration.parse(f"{rows} rows")) for rows in (self._segments[-1].start, end_of_stages or 0)
        )
        rounding = len(self.stages)  # each stage may end up to one step late
        if last_begins >= timeline.total_steps or (end and abs(end - timeline.total_steps) > rounding):
            raise InputError(
                f"train.length is {counted(timeline.total_steps, 'step')}, and data.stages "
                + (f"add up to {end}" if end else f"reach the last stage after {last_begins}")
                + "; make them agree, or leave out train.length or the last stage's length"
            )
