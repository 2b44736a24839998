"""Snapshots of what fills a rank's memory: after chosen steps, and when it runs out."""

import gc
import json
import logging
import pickle
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import psutil
import torch

from samestep import storage
from samestep.callbacks.base import Callback, Requests, State
from samestep.callbacks.watchdog import still_working
from samestep.distributed import World
from samestep.errors import why_unwritten
from samestep.storage import Place

log = logging.getLogger(__name__)

FORMAT = 1
_MOST_KINDS = 200
_MOST_EVENTS = 100_000  # of the allocator's history


class MemorySnapshots(Callback):
    def __init__(
        self, steps: Collection[int], world: World, folder: Place, is_out_of_memory: Callable[[BaseException], bool]
    ) -> None:
        self._steps, self._world, self._folder, self._is_out_of_memory = steps, world, folder, is_out_of_memory
        self._recording = False
        self._failed_step: int | None = None

    def on_start(self, state: State) -> None:
        self._state = state
        self._record(self._world.device.type == "cuda" and any(step > state.step for step in self._steps))

    def on_step_end(self, state: State, requests: Requests) -> None:
        if state.step in self._steps:
            still_working("writing a memory snapshot")
            self._write(f"step-{state.step:06d}", f"after step {state.step}")
            self.on_start(state)

    def on_error(self, state: State, error: BaseException) -> None:
        """The traceback still holds what filled the memory."""
        if any(each is not None and self._is_out_of_memory(each) for each in (error, error.__cause__)):
            self._state = state  # which it may not have been told yet
            self.ran_out()

    def on_end(self, state: State) -> None:
        self._record(False)

    def ran_out(self) -> None:
        """Of a step that is tried several times, the first attempt is the one that the settings asked for."""
        if (step := self._state.step + 1) != self._failed_step:
            self._failed_step = step
            self._write(f"out-of-memory-step-{step:06d}", "when it ran out")

    def _record(self, on: bool) -> None:
        if on != self._recording:
            self._recording = on
            torch.cuda.memory._record_memory_history("all" if on else None, stacks="python", max_entries=_MOST_EVENTS)

    def _write(self, name: str, when: str) -> None:
        device, stem = self._world.device, f"{name}-rank-{self._world.rank}"
        try:
            files = {f"{stem}.json": json.dumps(_summary(device), indent=1).encode()}
            if device.type == "cuda":
                files[f"{stem}.pickle"] = pickle.dumps(torch.cuda.memory._snapshot())
            for file, content in files.items():
                storage.create(self._folder / file, lambda stream, content=content: stream.write(content))  # type: ignore[misc]
            log.info(f"What filled the memory {when} is in {self._folder / stem}.json")
        except (OSError, RuntimeError, MemoryError) as error:
            log.warning(f"The memory snapshot was not written: {why_unwritten(error)}")


def _summary(device: torch.device) -> dict[str, Any]:
    """The tensors that Python knows, and their gradients. Those that only autograd holds are not among them."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    seen: set[tuple[torch.device, int]] = set()
    counts: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
    sizes = counts.copy()
    # A DTensor's part is among the plain ones. Of the views of one storage, the largest describes it.
    plain = (tensor for tensor in tensors if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta)
    for tensor in sorted(plain, key=torch.numel, reverse=True):
        with suppress(RuntimeError):  # a sparse tensor has no one storage
            memory = tensor.untyped_storage()
            if (place := (tensor.device, memory.data_ptr())) not in seen and memory.nbytes():
                seen.add(place)
                kind = str(tensor.device), str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
                counts[kind] += 1
                sizes[kind] += memory.nbytes()
    summary = {"format": FORMAT, "device": str(device), "process_bytes": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        summary["allocated_bytes"] = torch.cuda.memory_allocated(device)
        summary["reserved_bytes"] = torch.cuda.memory_reserved(device)
    largest = [
        {"device": kind[0], "dtype": kind[1], "shape": kind[2], "count": counts[kind], "bytes": size}
        for kind, size in sizes.most_common(_MOST_KINDS)
    ]
    return summary | {"tensor_bytes": sizes.total(), "tensors": largest}
