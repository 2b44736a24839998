"""Initializes sharded weights from full tensors that only one rank has to draw or read.

In each round, every rank produces one task's tensors and broadcasts them, and each rank keeps its shards. So the model
is produced once and crosses the network once. The devices' network is used, since the hosts' may be much slower.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.distributed import World, local_part, slices_of

_MESSAGE_BYTES = 1 << 26  # bounds the device memory that a broadcast needs


@dataclass(frozen=True)
class LoadTask:
    numel: int  # the approximate number of elements that it produces
    make: Callable[[], dict[str, Tensor]]  # returns full tensors on the CPU, by name


@torch.no_grad()
def fill_together(targets: Mapping[str, Tensor], tasks: Sequence[LoadTask], world: World) -> set[str]:
    """Every rank passes the same tasks, and each task runs on one rank. Returns the names of all produced tensors."""
    largest_first = sorted(tasks, key=lambda task: -task.numel)  # so that the tasks of a round take equally long
    names = set()
    for first in range(0, len(tasks), world.size):
        make = largest_first[first + world.rank].make if first + world.rank < len(tasks) else dict
        produced = world.on_all_ranks(make)
        # The receivers need each tensor's shape and dtype to allocate room for it.
        metadata = world.all_gather([(name, tensor.shape, tensor.dtype) for name, tensor in produced.items()])
        for sender, entries in enumerate(metadata):
            for name, shape, dtype in entries:
                full = produced.pop(name) if sender == world.rank else torch.empty(shape, dtype=dtype, device="meta")
                if world.size > 1:
                    _broadcast_into(targets.get(name), full, sender, world)
                elif name in targets:
                    local_part(targets[name]).copy_(full)
                names.add(name)
    return names


@torch.no_grad()
def fill_from_rank0(targets: Mapping[str, Tensor], values: Mapping[str, Tensor], world: World) -> None:
    """Every rank has `values` of the same shapes, and gets its shards of rank 0's."""
    for name, target in targets.items():
        _broadcast_into(target, values[name], 0, world)


def _broadcast_into(target: Tensor | None, full: Tensor, sender: int, world: World) -> None:
    """Broadcasts a few rows at a time. Only the sender's `full` has values."""
    index = slices_of(target) if target is not None and target.ndim else (slice(0, 1),)
    shard = None if target is None else torch.atleast_1d(local_part(target))
    full = torch.atleast_1d(full)
    step = max(1, _MESSAGE_BYTES // max(1, math.prod(full.shape[1:]) * full.itemsize))
    for start in range(0, len(full) if full.numel() else 0, step):
        rows = full[start : start + step]
        message = torch.empty(rows.shape, dtype=rows.dtype, device=world.device)
        if sender == world.rank:
            message.copy_(rows)
        dist.broadcast(message.view(-1).view(torch.uint8), sender, world.group)  # some backends lack some dtypes
        low, high = max(start, index[0].start), min(start + step, index[0].stop)
        if shard is not None and shard.numel() and low < high:
            overlap = message[(slice(low - start, high - start), *index[1:])]
            shard[low - index[0].start : high - index[0].start].copy_(overlap)
