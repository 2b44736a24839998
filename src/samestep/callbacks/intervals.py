"""Callbacks that request logs, evaluations and checkpoints at the configured intervals."""

import time
from collections.abc import Callable, Mapping, Sequence

from samestep.callbacks.base import Callback, Requests, State
from samestep.config import Duration, schema
from samestep.schedule import Timeline


class Intervals(Callback):
    """`every` maps fields of `Requests` to intervals. Only one rank should set `wall_time`, as clocks differ."""

    def __init__(self, every: Mapping[str, Duration | None], timeline: Timeline, wall_time: bool) -> None:
        self._wall_time = wall_time
        self.extra_log: int | None = None  # this start's first step, if it is logged only for being that
        self._last_requested = dict.fromkeys(every, time.monotonic())
        self.change(every, timeline)

    def change(self, every: Mapping[str, Duration | None], timeline: Timeline) -> None:
        self._every = {request: interval for request, interval in every.items() if interval is not None}
        self._timeline = timeline

    def on_start(self, state: State) -> None:
        self._first_step, self._previous = state.step + 1, state.progress
        self._last_requested = dict.fromkeys(self._last_requested, time.monotonic())

    def on_step_end(self, state: State, requests: Requests) -> None:
        now = time.monotonic()
        for request, interval in self._every.items():
            if interval.unit == "seconds":
                due = self._wall_time and now - self._last_requested[request] >= interval.amount
            else:
                due = self._timeline.due(interval, self._previous, state.progress)
            # The first step is logged to show that the run is alive, and the last to show how it ended.
            if due or (request == "log" and (state.step == self._first_step or state.finished)):
                setattr(requests, request, True)
                self._last_requested[request] = now
                if not (due or state.finished):
                    self.extra_log = state.step
        self._previous = state.progress


class SaveByClock(Callback):
    """Requests a checkpoint when one more step would make the newest one too old. It runs on rank 0 only.

    `settings` returns the current settings, and `last_save` the time.monotonic() at which the last save began.
    """

    def __init__(self, settings: Callable[[], schema.Checkpoint], last_save: Callable[[], float]) -> None:
        self._settings, self._last_save = settings, last_save

    def on_start(self, state: State) -> None:
        self._began = time.monotonic()

    def on_step_start(self, state: State) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, state: State, requests: Requests) -> None:
        if (limit := self._settings().most_seconds_apart) is not None:
            now = time.monotonic()
            requests.save |= now + (now - self._step_began) - max(self._began, self._last_save()) >= limit


class Milestones(Callback):
    """Requests a checkpoint after each step that ends a stage, a source file or an epoch."""

    def __init__(self, after: Sequence[str]) -> None:
        self._fields = [{"file": "files"}.get(name, name) for name in after]

    def on_start(self, state: State) -> None:
        self._counters = [getattr(state, name) for name in self._fields]

    def on_step_end(self, state: State, requests: Requests) -> None:
        before = self._counters
        self.on_start(state)
        requests.save |= self._counters != before
