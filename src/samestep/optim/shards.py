"""Reductions over a weight that may be split along any of its dimensions, using only its own mesh."""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from samestep.distributed import local_part


def axes_splitting(weight: Tensor, dims: Collection[int]) -> list[int]:
    """The mesh axes that split one of `dims`, which may count from the end."""
    if not isinstance(weight, DTensor):
        return []
    wanted = {dim % weight.ndim for dim in dims}
    placements: Any = weight.placements
    return [
        axis
        for axis, placement in enumerate(placements)
        if not placement.is_replicate() and placement.dim % weight.ndim in wanted and weight.device_mesh.size(axis) > 1
    ]


def combine(partial: Tensor, weight: Any, dims: Collection[int], op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Finish a reduction along `dims` that each rank made over its own part of `weight`."""
    if not (axes := axes_splitting(weight, dims)):
        return partial
    travelling = partial.to(weight.device_mesh.device_type).contiguous()  # the weights may be offloaded
    if travelling.numel():  # if not, it is empty on all of these ranks
        for axis in axes:
            dist.all_reduce(travelling, op, group=weight.device_mesh.get_group(axis))
    return travelling.to(partial.device)


def placed_like(whole: Tensor, weight: Tensor, dims: Collection[int]) -> Tensor:
    """`whole`, which every rank has, split as `weight` is along `dims` and replicated otherwise."""
    if isinstance(weight, DTensor):
        kept = axes_splitting(weight, dims)
        placements = [placement if axis in kept else Replicate() for axis, placement in enumerate(weight.placements)]
        whole = distribute_tensor(whole, weight.device_mesh, placements, src_data_rank=None)
    return whole.to(local_part(weight.detach()).device)


def reduced_zeros(weight: Tensor, dim: int, size: int = 1) -> Tensor:
    """State for a statistic along `dim`: `weight`'s shape and split, except that `dim` has `size` and is whole."""
    shape = list(weight.shape)
    shape[dim] = size
    return placed_like(torch.zeros(shape), weight, [d for d in range(weight.ndim) if d != dim % weight.ndim])
