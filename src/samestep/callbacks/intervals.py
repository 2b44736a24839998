"""Asking for logs, evaluations and checkpoints at the configured intervals."""

import time
from collections.abc import Callable, Mapping, Sequence

from samestep.callbacks.base import Callback, Requests, State
from samestep.config import Duration, schema
from samestep.schedule import Timeline


class Intervals(Callback):
    """`every` maps a field of `Requests` to its interval. Only one rank should keep `wall_time`."""

    def __init__(self, every: Mapping[str, Duration | None], timeline: Timeline, wall_time: bool) -> None:
        self._wall_time = wall_time
        self._last = dict.fromkeys(every, time.monotonic())
        self.change(every, timeline)

    def change(self, every: Mapping[str, Duration | None], timeline: Timeline) -> None:
        self._every = {request: interval for request, interval in every.items() if interval is not None}
        self._timeline = timeline

    def on_start(self, state: State) -> None:
        self._first, self._before = state.step + 1, state.progress
        self._last = dict.fromkeys(self._last, time.monotonic())

    def on_step_end(self, state: State, requests: Requests) -> None:
        now = time.monotonic()
        for request, interval in self._every.items():
            if interval.unit == "seconds":
                due = self._wall_time and now - self._last[request] >= interval.amount
            else:
                due = self._timeline.due(interval, self._before, state.progress)
            # The first and the last step are logged too: one shows that the run lives, one how it ended.
            if due or (request == "log" and (state.step == self._first or state.finished)):
                setattr(requests, request, True)
                self._last[request] = now
        self._before = state.progress


class SaveByClock(Callback):
    """Asks for a checkpoint when another step would make the newest one too old. Only rank 0 has one.

    `settings` are the current ones, and `last_save` is when that save began, on the clock of time.monotonic().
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
    """A checkpoint after each step that ends a stage, a source file or an epoch."""

    def __init__(self, after: Sequence[str]) -> None:
        self._fields = [{"file": "files"}.get(name, name) for name in after]

    def on_start(self, state: State) -> None:
        self._reached = [getattr(state, name) for name in self._fields]

    def on_step_end(self, state: State, requests: Requests) -> None:
        before = self._reached
        self.on_start(state)
        requests.save |= self._reached != before
