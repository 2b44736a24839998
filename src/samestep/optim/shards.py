"""Reductions over a weight that may be sharded along any dimension. Each costs an all-reduce per sharded mesh axis."""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from samestep.distributed import local_part


def axes_splitting(weight: Tensor, dims: Collection[int]) -> list[int]:
    """Returns the mesh axes that shard one of `dims`, which may be negative."""
    if not isinstance(weight, DTensor):
        return []
    positive_dims = {dim % weight.ndim for dim in dims}
    placements: Any = weight.placements
    sharding = (axis for axis, placement in enumerate(placements) if not placement.is_replicate())
    splitting = (axis for axis in sharding if placements[axis].dim % weight.ndim in positive_dims)
    return [axis for axis in splitting if weight.device_mesh.size(axis) > 1]


def all_reduce_shards(partial: Tensor, weight: Any, dims: Collection[int], op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Completes a reduction along `dims` that each rank has computed over its own shard of `weight`."""
    if not (axes := axes_splitting(weight, dims)):
        return partial
    buffer = partial.to(weight.device_mesh.device_type).contiguous()  # the weights may be offloaded
    if buffer.numel():  # an empty result is empty on all of these ranks
        for axis in axes:
            dist.all_reduce(buffer, op, group=weight.device_mesh.get_group(axis))
    return buffer.to(partial.device)


def placed_like(full: Tensor, weight: Tensor, dims: Collection[int]) -> Tensor:
    """Shards `full`, which every rank has, like `weight` along `dims`, and replicates it along the others."""
    if isinstance(weight, DTensor):
        axes = axes_splitting(weight, dims)
        placements = [placement if axis in axes else Replicate() for axis, placement in enumerate(weight.placements)]
        full = distribute_tensor(full, weight.device_mesh, placements, src_data_rank=None)
    return full.to(local_part(weight.detach()).device)


def reduced_zeros(weight: Tensor, dim: int, size: int = 1) -> Tensor:
    """Returns zeros shaped and sharded like `weight`, except that `dim` has `size` and is not sharded."""
    shape = list(weight.shape)
    shape[dim] = size
    return placed_like(torch.zeros(shape), weight, [d for d in range(weight.ndim) if d != dim % weight.ndim])
