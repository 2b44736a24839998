"""Measures the memory of trial micro-batches, on the real model with its real parallelism.

CUDA's allocator keeps the count. On other devices a dispatch mode counts the storages that operators allocate.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samestep.devices import is_gpu
from samestep.engine.engine import Engine
from samestep.types import Batch, Head, Metrics


def peak_bytes(engine: Engine, batch: Batch, count: int) -> int:
    """The peak allocation while `batch` runs `count` times, above what was allocated before."""
    with _meter(engine) as meter:
        _run(engine, [batch.to(engine.world.device)] * count)
        return meter.peak


def saved_per_token(engine: Engine, short: Batch, long: Batch, count: int) -> float:
    """The bytes that a forward pass saves for its backward pass, per token.

    Taking the difference between two sizes leaves out gathered weights and the output layer's gradient.
    """
    marks: list[int] = []
    saved = []
    with (
        _meter(engine) as meter,
        engine.model.network.register_forward_pre_hook(lambda *_: marks.append(meter.live)),
        engine.model.network.register_forward_hook(lambda *_: marks.append(meter.live), prepend=True),
    ):
        for batch in (short, long):
            _run(engine, [batch.to(engine.world.device)] * count)
            saved.append(marks[-1] - marks[-2])
    return max(0, saved[1] - saved[0]) / max(1, long.input_ids.numel() - short.input_ids.numel())


def _run(engine: Engine, batches: Sequence[Batch]) -> None:
    def loss(batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        weights = batch.target_weights
        return (head.divergence(weights, divergence) if divergence else head.cross_entropy(weights))[0], {}

    divergence, factor = engine.teacher and engine.teacher.divergence, torch.ones((), device=engine.world.device)
    try:
        engine.model.forward_backward(engine.with_teacher(batches), loss, factor)
    finally:
        engine.model.zero_grad()


def _meter(engine: Engine) -> Any:
    return _AllocatorMeter() if is_gpu(engine.world.device) else _StorageMeter()


class _AllocatorMeter:
    def __enter__(self) -> "_AllocatorMeter":
        torch.accelerator.reset_peak_memory_stats()
        self._before = torch.accelerator.memory_allocated()
        return self

    def __exit__(self, *_: object) -> None:
        torch.accelerator.reset_peak_memory_stats()  # a run reports the peak of its steps, not of its trials

    @property
    def live(self) -> int:
        return torch.accelerator.memory_allocated() - self._before

    @property
    def peak(self) -> int:
        return torch.accelerator.max_memory_allocated() - self._before


class _StorageMeter(TorchDispatchMode):
    """Counts the live storages that operators have allocated, for devices whose allocator keeps no statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes()).atexit = False
        return result

    def _count(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> set[Any]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if type(leaf) in (Tensor, torch.nn.Parameter)}
