"""Collects garbage at fixed steps. With automatic collection, a different rank would delay the job at each step."""

import gc

from samestep.callbacks.base import Callback, Requests, State

_YOUNG_EVERY_STEPS = 10
_ALL_EVERY_STEPS = 1000


class GarbageCollection(Callback):
    _was_enabled = False

    def on_start(self, state: State) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_step_end(self, state: State, requests: Requests) -> None:
        if state.step % _YOUNG_EVERY_STEPS == 0:
            gc.collect(1 if state.step % _ALL_EVERY_STEPS else 2)

    def on_end(self, state: State) -> None:
        if self._was_enabled:
            gc.enable()
