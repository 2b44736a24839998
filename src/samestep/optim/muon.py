"""Muon: Nesterov momentum, made nearly orthogonal by five Newton-Schulz steps.

It matches torch.optim.Muon with adjust_lr_fn="match_rms_adamw", so it shares a learning rate with AdamW. That class
supports neither stacked experts nor a step that is skipped on the device.

The iteration needs full matrices. Each round all-gathers one matrix per rank of the mesh, and each rank orthogonalizes
one of them and broadcasts the result. So the computation is divided, and each matrix is communicated twice per step.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.distributed import local_part
from samestep.optim.shards import axes_splitting, placed_like
from samestep.optim.update import ParamGroup, StepArgs

_A, _B, _C = 3.4445, -4.7750, 2.0315  # Jordan et al., 2024


def orthogonalize(matrices: Tensor) -> Tensor:
    """Runs the Newton-Schulz iteration over the last two dimensions."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if tall else x
    # Take the norms of the rows first, because a CPU's norm of many numbers loses digits.
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32).norm(dim=1, keepdim=True)
    x = x / norms.clamp(min=1e-7).to(x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if tall else x).reshape(matrices.shape).contiguous()


def _one_by_one(matrices: Tensor) -> Tensor:
    """A batched product's rounding depends on the size of the batch, and so on how a stack of experts is sharded."""
    if matrices.ndim == 2 or not matrices.numel():
        return orthogonalize(matrices)
    return torch.stack([_one_by_one(matrix.clone()) for matrix in matrices])  # each clone is aligned alike


def _gathered_over(weight: Tensor) -> Any:
    """Returns the weight's mesh, or None if each rank holds full matrices, as with sharded stacks of experts."""
    if not isinstance(weight, DTensor):
        return None
    only_stack_is_sharded = axes_splitting(weight, range(weight.ndim - 2)) and not axes_splitting(weight, [-2, -1])
    return None if only_stack_is_sharded else weight.device_mesh


class Muon:
    def __init__(self, group: ParamGroup) -> None:
        self._weights, self._decay = group.weights, group.weight_decay
        self._momentum = group.settings.momentum_in_use
        self._orthogonalize = _one_by_one if group.bitwise else orthogonalize
        self._dtype = torch.bfloat16 if group.dtype == torch.bfloat16 else torch.float32
        self.state = {f"{name}/muon_momentum": torch.zeros_like(weight) for name, weight in group.weights.items()}

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        active = (~step.skip).float()
        lr, blend = active * step.lr, active * (1 - self._momentum)

        def direction(name: str) -> Tensor:
            gradient, buffer = step.scaled(gradients[name]), local_part(self.state[f"{name}/muon_momentum"])
            return gradient.lerp_(buffer.lerp_(gradient, blend), self._momentum).to(self._dtype)

        by_mesh: dict[Any, list[str]] = {}
        for name, weight in self._weights.items():
            if name in gradients:
                by_mesh.setdefault(_gathered_over(weight), []).append(name)
        for mesh, names in by_mesh.items():
            names.sort(key=lambda name: self._weights[name].shape)  # so that a round's matrices take equally long
            ranks = 1 if mesh is None else mesh.size()
            for first in range(0, len(names), ranks):
                for name, update in self._round({n: direction(n) for n in names[first : first + ranks]}, mesh):
                    weight = self._weights[name]
                    size = 0.2 * max(weight.shape[-2:]) ** 0.5
                    local_part(weight.detach()).mul_(1 - lr * self._decay).addcmul_(update, lr, value=-size)

    def _round(self, shards: dict[str, Tensor], mesh: Any) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's shard of each orthogonalized matrix."""
        if mesh is None:
            yield from ((name, self._orthogonalize(shard)) for name, shard in shards.items())
            return
        owners = {name: [int(at) for at in np.unravel_index(n, mesh.shape)] for n, name in enumerate(shards)}
        coordinate, assigned = list(mesh.get_coordinate()), None
        for name, shard in shards.items():
            weight: Any = self._weights[name]
            split = DTensor.from_local(shard, mesh, weight.placements, shape=weight.shape, stride=weight.stride())
            full = split.full_tensor()
            assigned = full if owners[name] == coordinate else assigned
        assigned = None if assigned is None else self._orthogonalize(assigned)
        for name, owner in owners.items():
            weight = self._weights[name]
            if assigned is not None and owner == coordinate:
                full = assigned
            else:
                full = torch.empty(weight.shape, dtype=self._dtype, device=mesh.device_type)
            for axis in range(mesh.ndim):  # broadcast along each axis in turn, from the ranks that have it so far
                if mesh.size(axis) > 1 and coordinate[axis + 1 :] == owner[axis + 1 :]:
                    dist.broadcast(full, group=mesh.get_group(axis), group_src=owner[axis])
            yield name, local_part(placed_like(full, weight, range(weight.ndim)))
