"""Pure functions of progress: durations as steps, intervals, the learning rate, and seeds."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from samestep.config import Duration
from samestep.config.schema import Schedule
from samestep.errors import InputError
from samestep.types import Progress

_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda p: 1.0,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "linear": lambda p: 1 - p,
    "sqrt": lambda p: 1 - math.sqrt(p),
}


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on nothing but `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


@dataclass(frozen=True)
class Course:
    """What a timeline needs to know of the data."""

    epoch_rows: int | None  # None for a stream
    position_after: Callable[[int, int], int]  # (position, tokens) -> the position that has seen that many more
    whole_epochs: bool = True  # no step spans two epochs, so an epoch's last one may be short
    breaks: tuple[int, ...] = ()  # otherwise, the positions that no step spans


@dataclass(frozen=True)
class Timeline:
    """Which rows each step takes."""

    length: Duration
    batch_size: int
    course: Course
    origin: Progress  # where this recipe took effect: the start, unless it was changed on a resume

    @cached_property
    def total_steps(self) -> int:
        return self.steps(self.length)

    @property
    def total_rows(self) -> int:
        if self.length.unit in ("rows", "epochs"):
            return self._position(self.length, self.origin)
        start, steps = self.origin.rows, self.total_steps - self.origin.step
        within = range(start, start + steps * self.batch_size + 1)
        return within[bisect_right(within, steps, key=lambda end: self._steps_between(start, end)) - 1]

    @property
    def epoch_rows(self) -> int:
        if self.course.epoch_rows is None:
            raise InputError("a stream's size is not known, so give train.length in steps, rows or tokens, not epochs")
        return self.course.epoch_rows

    def next_rows(self, progress: Progress) -> int:
        ends = [progress.rows + self.batch_size, *(at for at in self.course.breaks if at > progress.rows)]
        if self.course.whole_epochs:
            ends.append((progress.rows // self.epoch_rows + 1) * self.epoch_rows)
        if self.length.unit in ("rows", "epochs"):
            ends.append(self.total_rows)
        return min(ends) - progress.rows

    def steps(self, duration: Duration) -> int:
        """The first step at whose end `duration` has passed since the run began."""
        if duration.unit == "steps":
            return int(duration.amount)
        if duration.unit == "percent":
            return math.ceil(duration.amount * self.total_steps / 100)
        position = self._position(duration, self.origin)
        if position <= self.origin.rows:
            return min(self.origin.step, self._steps_between(0, self._position(duration, Progress())))
        return self.origin.step + self._steps_between(self.origin.rows, position)

    def due(self, interval: Duration, before: Progress, after: Progress) -> bool:
        """Whether a multiple of `interval` was passed in the step from `before` to `after`."""
        counter, size = interval.unit.replace("steps", "step"), interval.amount
        if interval.unit == "percent":
            counter, size = "step", size * self.total_steps / 100
        elif interval.unit == "epochs":
            counter, size = ("epoch", size) if size.denominator == 1 else ("rows", size * self.epoch_rows)
        return getattr(after, counter) // size > getattr(before, counter) // size

    def _position(self, duration: Duration, start: Progress) -> int:
        if duration.unit == "tokens":
            return self.course.position_after(start.rows, int(duration.amount) - start.tokens)
        return math.ceil(duration.amount * (self.epoch_rows if duration.unit == "epochs" else 1))

    def _steps_between(self, start: int, end: int) -> int:
        def steps(rows: int) -> int:
            return -(-rows // self.batch_size)

        if not self.course.whole_epochs:
            stops = [start, *(at for at in self.course.breaks if start < at < end), end]
            return sum(steps(b - a) for a, b in pairwise(stops))
        first = min(end - start, -start % self.epoch_rows)
        epochs, last = divmod(end - start - first, self.epoch_rows)
        return steps(first) + epochs * steps(self.epoch_rows) + steps(last)


def learning_rate(peak: float, schedule: Schedule, timeline: Timeline) -> Callable[[int], float]:
    """The rate of each step, counted from 1.

    The decay is read at the start of a step, so the first step after the warm-up has the full
    rate and the last one still learns.
    """
    warmup, total = timeline.steps(schedule.warmup), timeline.total_steps

    def rate(step: int) -> float:
        if step <= warmup:
            return peak * step / warmup
        share = _DECAYS[schedule.kind]((step - 1 - warmup) / (total - warmup))
        return peak * (schedule.floor + (1 - schedule.floor) * share)

    return rate
