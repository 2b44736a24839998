"""The whole run's data: position -> stage -> (source, n)."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from samestep.config import Duration
from samestep.config.schema.training import BatchRamp
from samestep.data.mixture import taken
from samestep.data.sources import Source
from samestep.data.token_dataset import Document
from samestep.errors import InputError
from samestep.schedule import EpochInfo, Ramp, Timeline
from samestep.types import Progress

_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Stage:
    members: list[int]  # of the plan's sources
    weights: list[Fraction] | None  # None: by size
    length: Duration | None = None


@dataclass(frozen=True)
class _Leg:
    """A stage, or what was left of it when the recipe changed."""

    stage: int
    start: int
    stage_began: int
    taken: list[int]  # of each source, at the start


class Sampler:
    """A source that several stages use goes on where it was left. `length` is None if the stages give it."""

    def __init__(
        self,
        sources: Sequence[Source],
        stages: Sequence[Stage],
        length: Duration | None,
        batch_size: int,
        ramp: BatchRamp | None = None,
    ) -> None:
        self.sources, self.stages, self._batch_size = list(sources), list(stages), batch_size
        if length is None and stages[-1].length is None and len(stages) > 1:
            raise InputError("data.stages: give the last stage a length, or set train.length")
        self._asked_length, self._from_the_start = length, self
        self._ramp = None if ramp is None else self._resolve(ramp)
        end_of_stages = self._lay_out(Progress())
        if length is not None and (len(stages) > 1 or end_of_stages is not None):
            self._check_stages_fill(end_of_stages)

    def taking_effect_at(self, origin: Progress) -> "Sampler":
        """After a change of recipe, each source goes on from its own row and the run from its stage."""
        plan = copy.copy(self)
        plan._lay_out(origin)
        return plan

    def until(self, length: Duration) -> "Sampler":
        """Only the end moves: the stages and the ramp stay where they are."""
        plan = copy.copy(self)
        plan.length = length
        return plan

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.length, self._batch_size, self._course, self._origin, self._ramp)

    def taken(self, position: int) -> list[int]:
        """How many of the first `position` rows each source gives."""
        leg = self._leg_at(position)
        stage, counts = self.stages[leg.stage], list(leg.taken)
        weights = stage.weights or [Fraction(self.sources[member].size or 1) for member in stage.members]
        then, now = (taken(weights, at - leg.stage_began) for at in (leg.start, position))
        for member, before, after in zip(stage.members, then, now, strict=True):
            counts[member] += after - before
        return counts

    def step(self, before: Progress, count: int) -> tuple[list[list[Document]], Progress]:
        """The next `count` rows, and the progress after them."""
        rows = [row for at, first, n in self._parts(before.rows, count) for row in self.sources[at].take(first, n, at)]
        now = (before.step + 1, before.rows + count, before.tokens + sum(d.length for row in rows for d in row))
        counts, stage, epoch_rows = self.taken(now[1]), self._leg_at(now[1]).stage, self._course.epoch_rows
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
        """Each row that the run reads, once. No source is a stream."""
        for at, (source, count) in enumerate(zip(self.sources, self.taken(self.timeline.total_rows), strict=True)):
            count = min(count, len(source.rows))
            for first in range(0, count, _ROWS_AT_ONCE):
                yield from source.take(first, min(_ROWS_AT_ONCE, count - first), at)

    def seek(self, progress: Progress) -> None:
        cursors = progress.places.get("cursors", {})
        for key, source in self._by_key().items():
            if key in cursors:
                source.seek(cursors[key])

    def position_after(self, position: int, tokens: int) -> int:
        """The first position at which `tokens` more tokens have been seen. Strides grow, then shrink."""
        if position < self._origin.rows:  # for a duration that had passed before the recipe changed
            return self._from_the_start.position_after(position, tokens)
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
        """A place means nothing in other data."""
        return {f"{at}-{source.fingerprint[:16]}": source for at, source in enumerate(self.sources)}

    def _parts(self, position: int, count: int) -> Iterator[tuple[int, int, int]]:
        """(source, its first row, rows)"""
        for at, (first, end) in enumerate(zip(self.taken(position), self.taken(position + count), strict=True)):
            if end > first:
                yield at, first, end - first

    def _leg_at(self, position: int) -> _Leg:
        return self._legs[bisect_right(self._legs, position, key=lambda leg: leg.start) - 1]

    def _resolve(self, ramp: BatchRamp) -> Ramp:
        """Tokens are counted in the first stage's mixture, since where the stages end may depend on the ramp."""
        amount, unit = ramp.length.amount, ramp.length.unit
        if unit == "percent":
            if self._asked_length is None and self.stages[-1].length is not None:
                raise InputError("train.batch_ramp.length: a share of the run needs a train.length")
            run = self._asked_length or Duration.parse("1 epoch")
            amount, unit = run.amount * amount / 100, run.unit
        if unit == "epochs":
            if None in (sizes := [source.size for source in self.sources]):
                raise InputError(
                    "a stream's size is not known, so give train.batch_ramp.length in steps, rows or tokens"
                )
            amount *= sum(filter(None, sizes))
        if unit == "tokens":
            self._origin, self._legs = Progress(), [_Leg(0, 0, 0, [0] * len(self.sources))]
            return Ramp(ramp.start, self.position_after(0, math.ceil(amount)), in_steps=False)
        return Ramp(ramp.start, math.ceil(amount), in_steps=unit == "steps")

    def _lay_out(self, origin: Progress) -> int | None:
        """Returns where the last stage ends, if it has a length."""
        self._origin, last = origin, self.stages[-1]
        began, counts = origin.places.get("stage_began", [0, 0, 0]), origin.places.get("taken", {})
        spent = {"steps": origin.step - began[0], "rows": origin.rows - began[1], "tokens": origin.tokens - began[2]}
        first = min(origin.stage, len(self.stages) - 1)
        self._legs = [_Leg(first, origin.rows, began[1], [counts.get(key, 0) for key in self._by_key()])]
        for number in range(first + 1, len(self.stages)):
            end, spent = self._end_of_last_leg(spent), {}
            self._legs.append(_Leg(number, end, end, self.taken(end)))
        end_of_stages = None if last.length is None else self._end_of_last_leg(spent)
        own_length = Duration.parse("1 epoch" if end_of_stages is None else f"{end_of_stages} rows")
        self.length, sizes = self._asked_length or own_length, [source.size for source in self.sources]
        self._course = EpochInfo(
            epoch_rows=None if None in sizes else sum(filter(None, sizes)),
            whole_epochs=len(self.stages) == 1 and (last.weights is None or len(sizes) == 1) and None not in sizes,
            breaks=tuple(leg.start for leg in self._legs[1:]),
            position_after=self.position_after,
        )
        return end_of_stages

    def _end_of_last_leg(self, spent: dict[str, int]) -> int:
        number, start, batch, run = self._legs[-1].stage, self._legs[-1].start, self._batch_size, self._asked_length
        length = self.stages[number].length
        if length is None:
            raise InputError(f"data.stages.{number}.length is missing; only the last stage may do without")
        amount, unit = length.amount, length.unit
        if unit == "percent":
            if run is None or run.unit == "epochs":
                raise InputError("data.stages: a share of the run needs a train.length in steps, tokens or rows")
            amount, unit = Fraction(max(1, round(run.amount * amount / 100))), run.unit
        if unit == "epochs":
            sizes = [self.sources[member].size for member in self.stages[number].members]
            if None in sizes:
                raise InputError(f"data.stages.{number} has a stream, of unknown size; give its length in steps")
            amount, unit = amount * sum(filter(None, sizes)), "rows"
        left = max(0, math.ceil(amount) - spent.get(unit, 0))
        if unit == "rows":
            return start + left
        course = EpochInfo(None, self.position_after, whole_epochs=False, breaks=tuple(leg.start for leg in self._legs))
        so_far = Timeline(length, batch, course, self._origin, self._ramp)
        last = so_far.step_at(self.position_after(start, left)) if unit == "tokens" else so_far.step_at(start) + left
        return so_far.rows_after(last)

    def _check_stages_fill(self, end_of_stages: int | None) -> None:
        timeline = self.timeline
        last_begins, end = (
            timeline.steps(Duration.parse(f"{rows} rows")) for rows in (self._legs[-1].start, end_of_stages or 0)
        )
        rounding = len(self.stages)  # each may end up to a step late
        if last_begins >= timeline.total_steps or (end and abs(end - timeline.total_steps) > rounding):
            raise InputError(
                f"train.length is {timeline.total_steps} steps, and data.stages "
                + (f"add up to {end}" if end else f"reach the last stage after {last_begins}")
                + "; make them agree, or leave out train.length or the last stage's length"
            )
