"""Pure functions of progress: durations as steps, intervals, the learning rate, and seeds."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from samestep.config import Duration
from samestep.config.schema import Schedule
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
class Timeline:
    """Which rows each step takes. A step never spans two epochs, so an epoch's last one may be short."""

    length: Duration
    batch_size: int
    epoch_rows: int
    rows_for_tokens: Callable[[int, int], int]  # (position, tokens) -> the position that has seen them
    origin: Progress  # where this recipe took effect: the start, unless it was changed on a resume

    @cached_property
    def total_steps(self) -> int:
        return self.steps(self.length)

    def next_rows(self, progress: Progress) -> int:
        rows = min(self.batch_size, self.epoch_rows - progress.rows % self.epoch_rows)
        if self.length.unit in ("rows", "epochs"):
            rows = min(rows, self._position(self.length, self.origin) - progress.rows)
        return rows

    def advance(self, progress: Progress, rows: int, tokens: int) -> Progress:
        position = progress.rows + rows
        return Progress(progress.step + 1, position, progress.tokens + tokens, position // self.epoch_rows)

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
        counter, size = {
            "steps": ("step", interval.amount),
            "percent": ("step", interval.amount * self.total_steps / 100),
            "rows": ("rows", interval.amount),
            "epochs": ("rows", interval.amount * self.epoch_rows),
            "tokens": ("tokens", interval.amount),
        }[interval.unit]
        return getattr(after, counter) // size > getattr(before, counter) // size

    def _position(self, duration: Duration, start: Progress) -> int:
        if duration.unit == "tokens":
            return self.rows_for_tokens(start.rows, int(duration.amount) - start.tokens)
        return math.ceil(duration.amount * (self.epoch_rows if duration.unit == "epochs" else 1))

    def _steps_between(self, start: int, end: int) -> int:
        first = min(end - start, -start % self.epoch_rows)
        epochs, last = divmod(end - start - first, self.epoch_rows)
        in_first, in_epoch, in_last = (-(-rows // self.batch_size) for rows in (first, self.epoch_rows, last))
        return in_first + epochs * in_epoch + in_last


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
