"""Splits a rank's wall time into named phases, such as data, forward and checkpoint.

On a GPU, each change of phase records an event, so timing never waits for the device until the events are read.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, TypeVar

import torch

from samestep.devices import is_gpu

T = TypeVar("T")

IN_THE_MODEL = ("forward", "backward", "optimizer")
PHASES = ("data", "sampling", "scoring", *IN_THE_MODEL, "waiting", "callbacks", "evaluation", "checkpoint", "other")
_WITHOUT_SUBPHASES = ("sampling", "scoring", "evaluation", "checkpoint")


class Timestamp:
    """The time at which the device reached this point. A GPU reaches it later than the host does."""

    def __init__(self, device: torch.device) -> None:
        self._event: Any = None
        if is_gpu(device):
            self._event = torch.Event(device, enable_timing=True)
            self._event.record()
        self._time = time.perf_counter()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


#: A span of time, as timestamps with the phase that began at each.
Span = list[tuple[Timestamp, str]]


class Timers:
    def __init__(self, device: torch.device) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)  # totals of the spans read so far
        self._labels: list[ExitStack] | None = None  # open profiler labels; None unless profiling
        self._device = device
        self._span: Span = [(Timestamp(device), "other")]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the module's `phase` report to these timers, in this thread. Earlier time is discarded."""
        self.end_span()
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._span[-1][1]
        if outer == name or outer in _WITHOUT_SUBPHASES:
            yield
            return
        self._span.append((Timestamp(self._device), name))
        try:
            with nullcontext() if self._labels is None else _label(name, self._labels):
                yield
        finally:
            self._span.append((Timestamp(self._device), outer))

    def start_labels(self) -> None:
        self._labels = []

    def stop_labels(self) -> None:
        """Close all labels before the profiler stops. One that outlives its profiler writes to freed memory."""
        labels, self._labels = self._labels or [], None
        for label in reversed(labels):
            label.close()

    def end_span(self) -> Span:
        """End the current span, and return it."""
        now = Timestamp(self._device), self._span[-1][1]
        span, self._span = [*self._span, now], [now]
        return span

    def read_span(self, span: Span) -> dict[str, float]:
        """Return a span's seconds per phase and add them to the totals. This waits for the device."""
        spent = dict.fromkeys(PHASES, 0.0)
        for (start, name), (end, _) in pairwise(span):
            spent[name] += end.seconds_since(start)
        for name, seconds in spent.items():
            self.seconds[name] += seconds
        return spent


@contextmanager
def _label(name: str, open_labels: list[ExitStack]) -> Iterator[None]:
    with ExitStack() as label:
        label.enter_context(torch.profiler.record_function(name))
        open_labels.append(label)
        try:
            yield
        finally:
            open_labels.pop()


_CURRENT: ContextVar[Timers | None] = ContextVar("timers", default=None)


def phase(name: str) -> AbstractContextManager[None]:
    """Count the block's time as phase `name`, not as the enclosing phase. Does nothing outside the training loop."""
    timers = _CURRENT.get()
    return nullcontext() if timers is None else timers.phase(name)


def timed(name: str, items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and count the wait for each one as phase `name`."""
    source = iter(items)
    while True:
        with phase(name):
            try:
                item = next(source)
            except StopIteration:
                return
        yield item
