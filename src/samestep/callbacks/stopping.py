"""Callbacks that stop a run before its end: at a step, at a time limit, on a signal, or when it has diverged."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from samestep.callbacks.base import Callback, Requests, State
from samestep.errors import RunError
from samestep.types import Record

#: The signals that save and stop a run. Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Pause(Callback):
    """`deadline` is a time.monotonic() value. Time for two saves is reserved, since one may be in progress."""

    def __init__(self, step: int | None, deadline: float | None, save_seconds: Callable[[], float]) -> None:
        self._step, self._deadline, self._save_seconds = step, deadline, save_seconds

    def is_out_of_time(self, seconds: float = 0.0) -> bool:
        """Whether work that takes `seconds` would leave too little time to save."""
        return self._deadline is not None and time.monotonic() + seconds + 2 * self._save_seconds() >= self._deadline

    def on_start(self, state: State) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, state: State, requests: Requests) -> None:
        now = time.monotonic()
        seconds, self._step_began = now - self._step_began, now
        requests.stop |= state.step == self._step or self.is_out_of_time(seconds)

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        self._step_began = time.monotonic()


class Signals(Callback):
    """SIGTERM, SIGUSR1 and Ctrl-C finish the step, save and stop. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous_handlers: dict[int, Any] = {}

    def on_start(self, state: State) -> None:
        if threading.current_thread() is threading.main_thread():  # Only the main thread can set handlers.
            self._previous_handlers = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS}

    def on_step_end(self, state: State, requests: Requests) -> None:
        requests.stop |= bool(self.received)

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        self.on_step_end(state, requests)

    def on_end(self, state: State) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # This is recorded before printing, because another signal can interrupt the handler.
        earlier, self.received = self.received, self.received or number
        if earlier and number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit at once.\n")


class Divergence(Callback):
    def __init__(self, limit: int | None, scaled: bool) -> None:
        self._limit, self._scaled, self.in_a_row = limit, scaled, 0

    def on_metrics(self, state: State, record: Record) -> None:
        if record["kind"] == "train":
            self.in_a_row = self.in_a_row + 1 if record.get("skipped") else 0
            # fp16 skips steps while it searches for its loss scale, but those steps have a finite loss.
            ends_diverged = (
                record["step"] == state.total_steps
                and self.in_a_row >= min(2, state.total_steps)
                and (not self._scaled or record["loss"] is None)
                and not record.get("spike")
            )
            if self._limit is not None and (self.in_a_row >= self._limit or ends_diverged):
                raise RunError(
                    f"the run has diverged: up to step {record['step']}, {self.in_a_row} steps in a row had a "
                    "gradient that is not finite, or a spike (train.max_skipped_steps); try a lower optimizer.lr"
                )

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self.in_a_row}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.in_a_row = saved["in_a_row"]
