"""Weights that a micro-batch may leave unused under FSDP, such as a vision tower's when it has no image.

FSDP reduces only the gradients that exist, so ranks that used different weights would exchange messages of different
sizes. Here each backward pass starts such weights at a gradient of zero. After the step, a weight that no rank has
used loses its gradient again, so that the optimizer skips it as it does on one device.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from samestep.distributed import World


class UnusedWeights:
    def __init__(self, model: nn.Module, names_by_group: Mapping[nn.Module, Sequence[str]], world: World) -> None:
        """`names_by_group` has, for FSDP's modules, the names in `model` of their trainable weights that may idle."""
        self._model, self._world = model, world
        self._names = [name for names in names_by_group.values() for name in names]
        self._gathered: dict[str, Tensor] = {}
        self._used: set[str] = set()
        for group, names in names_by_group.items():  # before FSDP's own hook, which puts the shards back
            group.register_forward_hook(partial(self._after_forward, names), prepend=True)

    def drop_gradients(self, shards: Mapping[str, nn.Parameter]) -> None:
        """Every rank calls it after the step's last backward pass. The ranks agree on the host."""
        used = self._world.all_reduce_max([name in self._used for name in self._names])
        self.reset()
        for name, on_any_rank in zip(self._names, used, strict=True):
            if not on_any_rank:
                shards[name].grad = None

    def reset(self) -> None:
        self._used.clear()

    def _after_forward(self, names: Sequence[str], module: nn.Module, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        for name in names:
            if self._gathered.get(name) is not (weight := self._model.get_parameter(name)):
                self._gathered[name] = weight
                weight.register_hook(partial(self._mark_used, name))
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(partial(self._start_at_zero, names))

    def _mark_used(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used.add(name)

    def _start_at_zero(self, names: Sequence[str], _: Tensor) -> None:
        for weight in map(self._gathered.__getitem__, names):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
