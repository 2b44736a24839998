"""Collects garbage at fixed steps. With automatic collection, a different rank would delay the job at each step."""

import gc

from samestep.callbacks.base import Callback, Requests, State

_YOUNG_PER_FULL = 100  # one collection in this many covers the oldest generation too


class GarbageCollection(Callback):
    def __init__(self, every_steps: int) -> None:
        self._every_steps, self._was_enabled = every_steps, False

    def on_start(self, state: State) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_step_end(self, state: State, requests: Requests) -> None:
        if state.step % self._every_steps == 0:
            gc.collect(1 if state.step % (self._every_steps * _YOUNG_PER_FULL) else 2)

    def on_end(self, state: State) -> None:
        if self._was_enabled:
            gc.enable()
