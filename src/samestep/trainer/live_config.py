"""The settings that a control file can change while a run is training."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from samestep.callbacks.base import State
from samestep.callbacks.intervals import Intervals
from samestep.config import Config, Duration
from samestep.config.live_control import steered
from samestep.errors import InputError, counted
from samestep.modalities.base import StepSampler
from samestep.trainer import optimization
from samestep.trainer.build import Setup
from samestep.types import StepData

log = logging.getLogger(__name__)

_MAX_LENGTH = 10**15  # In any unit, so that positions in the data fit in 64 bits.


class LiveConfig:
    """Everything here is derived from the config and `state.steered`, so a resumed run has the same settings."""

    def __init__(self, config: Config, sampler: StepSampler, state: State, wall_time: bool) -> None:
        self._base_config, self._base_sampler, self._state = config, sampler, state
        self.config = steered(config, state.steered)
        self.sampler = self._sampler_for(self.config) if "train.length" in state.steered else sampler
        self.timeline = self.sampler.timeline
        self.intervals = Intervals(_intervals(self.config), self.timeline, wall_time)
        self._schedule: Callable[[int], float] | None = None
        self._announced_steps, state.total_steps = state.total_steps, self.timeline.total_steps

    def lr(self, step: int) -> float:
        self._schedule = self._schedule or optimization.lr_schedule(self.config, self.timeline)
        return self._schedule(step)

    def announce_new_length(self) -> None:
        """If the run's length has changed, say what that does to the learning rate, which follows the new schedule."""
        state, before = self._state, self._announced_steps
        self._announced_steps = state.total_steps
        if 0 < state.step < state.total_steps != before:
            last = "" if state.lr is None else f" from {state.lr:.3g}"  # older checkpoints do not store it
            lr = self.lr(state.step + 1)
            log.info(
                f"The run is {'extended' if state.total_steps > before else 'shortened'} from {before} to "
                f"{state.total_steps} steps. At step {state.step + 1}, the learning rate "
                + (f"stays at {lr:.3g}" if lr == state.lr else f"goes{last} to {lr:.3g}")
            )

    def steps(self, setup: Setup) -> Generator[StepData]:
        """The run's steps. They are prefetched, so the loader restarts when the run's length changes."""
        sampler = None
        while sampler is not self.sampler:
            sampler = self.sampler
            with closing(setup.steps(sampler, self._state.progress)) as steps:
                for data in steps:
                    yield data
                    if sampler is not self.sampler:
                        break

    def prepare(self, changes: dict[str, Any]) -> Callable[[], None]:
        """Validate `changes`, and return a function that applies them."""
        state = self._state
        config = steered(self._base_config, state.steered | changes)
        lengths = getattr(config.train.length, "alternatives", ())
        if "train.length" in changes and any(length.amount > _MAX_LENGTH for length in lengths):
            raise InputError(f"train.length is more than {_MAX_LENGTH:.0e}")
        sampler = self._sampler_for(config) if "train.length" in changes else self.sampler
        timeline = sampler.timeline
        if "train.length" in changes and timeline.total_rows > _MAX_LENGTH:
            raise InputError(f"train.length is more than {_MAX_LENGTH:.0e} rows")
        if timeline.total_steps < state.step:
            raise InputError(f"train.length is {counted(timeline.total_steps, 'step')}, and {state.step} are done")
        for interval in filter(None, _intervals(config).values()):
            if interval.unit != "seconds":
                timeline.due(interval, state.progress, state.progress)
        schedule = optimization.lr_schedule(config, timeline)

        def apply() -> None:
            self.config, self.sampler, self.timeline, self._schedule = config, sampler, timeline, schedule
            state.steered, state.total_steps = state.steered | changes, timeline.total_steps
            self.intervals.change(_intervals(config), timeline)
            state.last_epoch = timeline.is_last_epoch(state.epoch - state.end_of_epoch)
            self.announce_new_length()

        return apply

    def _sampler_for(self, config: Config) -> StepSampler:
        if config.train.length == "auto":
            raise InputError("train.length = 'auto': should be a duration")
        return self._base_sampler.until(config.train.length)


def _intervals(config: Config) -> dict[str, Duration | None]:
    return {
        "log": config.log.every,
        "evaluate": config.eval.every,
        "save": config.checkpoint.every,
        "keep": config.checkpoint.keep_every,
        "snapshot": config.checkpoint.weights_every,
    }
