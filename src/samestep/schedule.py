"""Step boundaries, intervals, the learning rate and seeds. A position is the number of rows consumed so far."""

import hashlib
import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

from samestep.config import Duration, Length
from samestep.config.registry import REGISTERED
from samestep.config.schema import Schedule
from samestep.errors import InputError
from samestep.types import Progress

log = logging.getLogger(__name__)

#: For each `schedule.kind`, the learning rate's factor as a function of the completed fraction of the decay.
DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda p: 1.0,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "linear": lambda p: 1 - p,
    "sqrt": lambda p: 1 - math.sqrt(p),
}


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on nothing but `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


@dataclass(frozen=True)
class EpochInfo:
    """The properties of a dataset that decide where steps begin and end."""

    epoch_rows: int | None  # None for a stream
    position_after: Callable[[int, int], int]  # (position, n) -> the first position that is n tokens further on
    whole_epochs: bool = True  # no step spans two epochs, so an epoch's last one may be short
    breaks: tuple[int, ...] = ()  # without whole_epochs, the positions at which a step must end
    dropped_rows: int = 0  # that `train.drop_last` leaves out of each epoch. No position or `epoch_rows` counts them

    def without_short_step(self, batch_size: int) -> "EpochInfo":
        if not self.whole_epochs or self.epoch_rows is None:
            raise InputError(
                "train.drop_last does not apply to weighted mixtures, stages or data of unknown size, "
                "whose steps run on into the next epoch; leave it out"
            )
        if self.epoch_rows < batch_size:
            raise InputError(
                f"train.drop_last leaves no step: an epoch has {self.epoch_rows} rows, and a step {batch_size}"
            )
        dropped = self.epoch_rows % batch_size
        return replace(self, epoch_rows=self.epoch_rows - dropped, dropped_rows=dropped)


@dataclass(frozen=True)
class Ramp:
    """The batch size grows linearly from `start` rows, over the run's first `length` steps or rows."""

    start: int
    length: int
    in_steps: bool


@dataclass(frozen=True)
class Timeline:
    """Converts between steps, positions and durations."""

    length: Duration
    batch_size: int
    epoch_info: EpochInfo
    origin: Progress  # step 0, or the progress at which a resume changed the recipe
    ramp: Ramp | None = None

    @classmethod
    def of(cls, length: Length, batch_size: int, epochs: EpochInfo, origin: Progress, ramp: Ramp | None) -> "Timeline":
        """Of several lengths, it has the one that ends first."""
        timelines = [cls(duration, batch_size, epochs, origin, ramp) for duration in length.alternatives]
        if len(timelines) == 1:  # whose end may be unknown, or slow to find
            return timelines[0]
        return min(timelines, key=lambda timeline: (timeline.total_steps, timeline.total_rows))

    @cached_property
    def total_steps(self) -> int:
        return self.steps(self.length)

    @property
    def total_rows(self) -> int:
        if self.length.unit in ("rows", "epochs"):
            return self._position(self.length, self.origin)
        return self.rows_after(self.total_steps)

    @property
    def epoch_rows(self) -> int:
        if self.epoch_info.epoch_rows is None:
            raise InputError("a stream's size is not known, so give train.length in steps, rows or tokens, not epochs")
        return self.epoch_info.epoch_rows

    def is_last_epoch(self, epoch: int) -> bool:
        """Whether no step begins after this epoch, which counts from 0. False if the data's size is unknown."""
        rows = self.epoch_info.epoch_rows
        return rows is not None and self.step_at((epoch + 1) * rows) >= self.total_steps

    def next_rows(self, progress: Progress) -> int:
        end = self._next_step_end(progress.step, progress.rows)
        return (min(end, self.total_rows) if self.length.unit in ("rows", "epochs") else end) - progress.rows

    def step_at(self, position: int) -> int:
        """The first step that ends at or after `position`."""
        if position < self.origin.rows:
            return min(self.origin.step, self._from_step_zero.step_at(position))
        ends = self._ramp_ends(lambda ends: ends[-1] >= position)
        if position <= ends[-1]:
            return self.origin.step + bisect_left(ends, position)
        return self.origin.step + len(ends) - 1 + self._steps_between(ends[-1], position)

    def rows_after(self, step: int) -> int:
        """The position at the end of `step`. For a step before the origin, the origin's position."""
        steps = max(0, step - self.origin.step)
        ends = self._ramp_ends(lambda ends: len(ends) > steps)
        if steps < len(ends):
            return ends[steps]
        start, steps = ends[-1], steps - len(ends) + 1
        within = range(start, start + steps * self.batch_size + 1)
        return within[bisect_right(within, steps, key=lambda end: self._steps_between(start, end)) - 1]

    def steps(self, duration: Duration) -> int:
        """The first step at whose end `duration` has passed since the run began."""
        if duration.unit == "steps":
            return int(duration.amount)
        if duration.unit == "percent":
            return math.ceil(duration.amount * self.total_steps / 100)
        position = self._position(duration, self.origin)
        if position <= self.origin.rows:
            return min(self.origin.step, self._from_step_zero.step_at(self._position(duration, Progress())))
        return self.step_at(position)

    def steps_before_last(self, duration: Duration, last_step: int) -> int:
        """How many steps come before the `duration` that ends with `last_step`. Negative if it is longer than that."""
        if duration.unit in ("steps", "percent"):
            return last_step - self.steps(duration)
        if last_step == self.total_steps:
            end = self.total_rows
        else:
            end = (self if last_step >= self.origin.step else self._from_step_zero).rows_after(last_step)
        if duration.unit == "tokens":
            tokens = int(duration.amount)
            begin = bisect_right(range(end), end, key=lambda at: self.epoch_info.position_after(at, tokens)) - 1
        else:
            begin = end - self._position(duration, self.origin)
        return -1 if begin < 0 else self.step_at(begin + 1) - 1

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
            return self.epoch_info.position_after(start.rows, int(duration.amount) - start.tokens)
        return math.ceil(duration.amount * (self.epoch_rows if duration.unit == "epochs" else 1))

    def _batch_after(self, step: int, position: int) -> int:
        if (ramp := self.ramp) is None:
            return self.batch_size
        done = min(ramp.length, step if ramp.in_steps else position)
        return ramp.start + (self.batch_size - ramp.start) * done // ramp.length

    def _next_step_end(self, step: int, position: int) -> int:
        ends = [position + self._batch_after(step, position), *(at for at in self.epoch_info.breaks if at > position)]
        if self.epoch_info.whole_epochs:
            ends.append((position // self.epoch_rows + 1) * self.epoch_rows)
        return min(ends)

    @cached_property
    def _from_step_zero(self) -> "Timeline":
        return replace(self, origin=Progress())

    @cached_property
    def _known_ramp_ends(self) -> list[int]:
        return [self.origin.rows]

    def _ramp_ends(self, enough: Callable[[list[int]], bool]) -> list[int]:
        """The origin's position, then the end of each step of the ramp. There is no closed form, so they are cached."""
        ends = self._known_ramp_ends
        while (
            not enough(ends) and self._batch_after(step := self.origin.step + len(ends) - 1, ends[-1]) < self.batch_size
        ):
            ends.append(self._next_step_end(step, ends[-1]))
        return ends

    def _steps_between(self, start: int, end: int) -> int:
        """The number of steps between two positions, at the full batch size."""

        def steps(rows: int) -> int:
            return -(-rows // self.batch_size)

        if not self.epoch_info.whole_epochs:
            stops = [start, *(at for at in self.epoch_info.breaks if start < at < end), end]
            return sum(steps(b - a) for a, b in pairwise(stops))
        first = min(end - start, -start % self.epoch_rows)
        epochs, last = divmod(end - start - first, self.epoch_rows)
        return steps(first) + epochs * steps(self.epoch_rows) + steps(last)


def learning_rate(peak: float, schedule: Schedule, timeline: Timeline) -> Callable[[int], float]:
    """The learning rate as a function of the step, which counts from 1.

    The decay is evaluated at the start of a step. The first step after the warm-up therefore has the peak learning
    rate, and the decay's last step has one above the floor.
    """
    warmup = timeline.steps(schedule.warmup)
    total = timeline.total_steps if schedule.decay_end is None else timeline.steps(schedule.decay_end)
    if schedule.decay_end and total <= warmup:
        log.warning("schedule.decay_end is not after the warm-up, so the learning rate falls to its floor in one step")
    if max(total, warmup) < timeline.total_steps and not schedule.floor:
        log.warning(
            f"schedule.floor is 0, so with schedule.decay_end the steps after {max(total, warmup)} learn nothing"
        )
    stable_until = warmup if schedule.decay is None else timeline.steps_before_last(schedule.decay, total)
    if stable_until < warmup:
        span = "the time from the warm-up to schedule.decay_end" if schedule.decay_end else "the run after its warm-up"
        log.warning(f"schedule.decay is longer than {span}, and is cut to that")
        stable_until = warmup
    curve = DECAY_CURVES.get(schedule.kind) or REGISTERED["schedule"][schedule.kind]
    cycle_of = _cycles(schedule.restart_every, timeline, total)
    if schedule.restart_every and cycle_of(total)[0] <= stable_until:
        log.warning("No multiple of schedule.restart_every falls within the decay, so the learning rate never restarts")

    def rate(step: int) -> float:
        if step <= warmup:
            return peak * step / warmup
        if step <= stable_until:
            return peak
        if step > total:
            return peak * schedule.floor
        begin, end = cycle_of(step)
        begin, end = max(begin, stable_until), min(end, total)
        factor = curve((step - 1 - begin) / (end - begin))
        return peak * (schedule.floor + (1 - schedule.floor) * factor)

    return rate


def _cycles(every: Duration | None, timeline: Timeline, last_step: int) -> Callable[[int], tuple[int, int]]:
    """A function from a step to its restart cycle: the last step before the cycle, and the cycle's last step."""
    if every is None:
        return lambda step: (0, last_step)

    @lru_cache(maxsize=256)
    def end_of(cycle: int) -> int:
        return timeline.steps(replace(every, amount=every.amount * cycle))

    def cycle_of(step: int) -> tuple[int, int]:
        beyond = 1
        while end_of(beyond) < step:
            beyond *= 2
        cycle = bisect_left(range(beyond + 1), step, key=end_of)
        return end_of(cycle - 1), end_of(cycle)

    return cycle_of
