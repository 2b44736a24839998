"""Snapshots of a rank's memory use, after chosen steps and when it runs out of memory."""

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
from samestep.callbacks.watchdog import report_progress
from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.errors import why_unwritten
from samestep.storage import Place

log = logging.getLogger(__name__)

FORMAT = 1
_MAX_TENSOR_GROUPS = 200
_HISTORY = 100_000  # allocator events


class MemorySnapshots(Callback):
    def __init__(
        self, steps: Collection[int], world: World, folder: Place, is_out_of_memory: Callable[[BaseException], bool]
    ) -> None:
        self._steps, self._world, self._folder, self._is_out_of_memory = steps, world, folder, is_out_of_memory
        self._recording = False
        self._failed_step: int | None = None

    def on_start(self, state: State) -> None:
        self._state = state
        self._record_history(self._world.device.type == "cuda" and any(step > state.step for step in self._steps))

    def on_step_end(self, state: State, requests: Requests) -> None:
        if state.step in self._steps:
            report_progress("writing a memory snapshot")
            self._write(f"step-{state.step:06d}", f"after step {state.step}")
            self.on_start(state)

    def on_error(self, state: State, error: BaseException) -> None:
        """The traceback still references the tensors that filled the memory."""
        if any(cause is not None and self._is_out_of_memory(cause) for cause in (error, error.__cause__)):
            self._state = state  # `on_start` may not have run yet.
            self.on_oom()

    def on_end(self, state: State) -> None:
        self._record_history(False)

    def on_oom(self) -> None:
        """Only a step's first failure is recorded, because retries no longer use the configured settings."""
        if (step := self._state.step + 1) != self._failed_step:
            self._failed_step = step
            self._write(f"out-of-memory-step-{step:06d}", "at the out-of-memory error")

    def _record_history(self, enabled: bool) -> None:
        if enabled != self._recording:
            self._recording = enabled
            torch.cuda.memory._record_memory_history("all" if enabled else None, stacks="python", max_entries=_HISTORY)

    def _write(self, name: str, when: str) -> None:
        device, stem = self._world.device, f"{name}-rank-{self._world.rank}"
        try:
            files = {f"{stem}.json": json.dumps(_summary(device), indent=1).encode()}
            if device.type == "cuda":
                files[f"{stem}.pickle"] = pickle.dumps(torch.cuda.memory._snapshot())
            for file, content in files.items():
                storage.create(self._folder / file, lambda stream, content=content: stream.write(content))  # type: ignore[misc]
            log.info(f"The memory snapshot {when} is in {self._folder / stem}.json")
        except (OSError, RuntimeError, MemoryError) as error:
            log.warning(f"The memory snapshot was not written: {why_unwritten(error)}")


def _summary(device: torch.device) -> dict[str, Any]:
    """Covers the tensors that Python references and their gradients, but not those that only autograd holds."""
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    seen: set[tuple[torch.device, int]] = set()
    counts: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
    sizes = counts.copy()
    # A DTensor's local shard is a plain tensor. A storage is counted once, under the shape of its largest view.
    plain = (tensor for tensor in tensors if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta)
    for tensor in sorted(plain, key=torch.numel, reverse=True):
        with suppress(RuntimeError):  # A sparse tensor has no single storage.
            memory = tensor.untyped_storage()
            if (address := (tensor.device, memory.data_ptr())) not in seen and memory.nbytes():
                seen.add(address)
                group = str(tensor.device), str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
                counts[group] += 1
                sizes[group] += memory.nbytes()
    summary = {"format": FORMAT, "device": str(device), "process_bytes": psutil.Process().memory_info().rss}
    if is_gpu(device):
        summary["allocated_bytes"] = torch.accelerator.memory_allocated(device)
        summary["reserved_bytes"] = torch.accelerator.memory_reserved(device)
    largest = [
        {"device": group[0], "dtype": group[1], "shape": group[2], "count": counts[group], "bytes": size}
        for group, size in sizes.most_common(_MAX_TENSOR_GROUPS)
    ]
    return summary | {"tensor_bytes": sizes.total(), "tensors": largest}
