"""Preparing steps ahead of time, on a background thread or in worker processes."""

import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from samestep.devices import is_gpu

T = TypeVar("T")


def in_thread(values: Iterator[T], device: torch.device, depth: int) -> Generator[T]:
    """Advance `values` on a background thread."""

    def set_up() -> None:
        torch.get_num_threads()  # A new thread's BLAS ignores `torch.set_num_threads` until torch has been asked there.
        if is_gpu(device):  # otherwise, pinning memory would open a context on GPU 0 from every rank
            torch.accelerator.set_device_index(device)

    thread = ThreadPoolExecutor(1, "samestep-loader", set_up)
    try:
        coming = deque(thread.submit(next, values, None) for _ in range(depth))
        while (value := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, values, None))
            yield value
    finally:
        thread.shutdown(cancel_futures=True)


def in_one_worker(make_values: Callable[[], Iterator[T]], depth: int) -> Generator[T]:
    """Run an iterator in one forked process."""
    return _load(_Iterable(make_values), None, 1, depth)


def in_workers(function: Callable[[Any], T], arguments: Iterator[Any], workers: int, depth: int) -> Generator[T]:
    """Map `function` over `arguments` in worker processes, and keep their order."""
    return _load(_Mapped(function), arguments, workers, depth)


@dataclass(frozen=True)
class _Mapped:
    function: Callable[[Any], Any]

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


class _Iterable(IterableDataset[Any]):
    def __init__(self, make_values: Callable[[], Iterator[Any]]) -> None:
        self._make_values = make_values

    def __iter__(self) -> Iterator[Any]:
        return self._make_values()


def _load(dataset: Any, sampler: Iterator[Any] | None, workers: int, depth: int) -> Generator[Any]:
    forks = sys.platform == "linux" or sampler is None
    options: dict[str, Any] = {"collate_fn": _identity, "worker_init_fn": _ignore_stop_signals}
    options["multiprocessing_context"] = "fork" if forks else None
    loaded: Any = iter(
        DataLoader(dataset, None, sampler=sampler, num_workers=workers, prefetch_factor=depth, **options)
    )
    try:
        yield from loaded
    finally:
        # A traceback keeps the loader alive until Python exits, which then waits for workers that ignore its SIGTERM.
        try:
            loaded._shutdown_workers()
        finally:
            for worker in loaded._workers:
                worker.kill()
                worker.join()


def _ignore_stop_signals(worker: int) -> None:
    """A scheduler signals every process, and a worker that died of it would fail the run before it has saved."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def _identity(value: T) -> T:
    return value
