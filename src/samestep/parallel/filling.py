"""Filling the ranks' parts of a model with tensors that only one rank has to draw or read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.distributed import World, local_part

_MESSAGE_BYTES = 1 << 26  # bounds the device memory that this takes


@dataclass(frozen=True)
class Task:
    numbers: int  # roughly how many it makes
    make: Callable[[], dict[str, Tensor]]  # whole tensors on the CPU, by name


def slices_of(target: Tensor) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole tensor."""
    if not isinstance(target, DTensor):
        return tuple(slice(0, size) for size in target.shape)
    (chunk,) = target.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


@torch.no_grad()
def fill_together(targets: Mapping[str, Tensor], tasks: Sequence[Task], world: World) -> set[str]:
    """Every rank passes the same tasks, and each task runs on one of them. Returns the names of all that was made.

    In a round, each rank runs one task and then broadcasts the result, from which the others keep their parts.
    The broadcast uses the devices' network, since the hosts' may be slower than drawing the numbers again.
    """
    largest_first = sorted(tasks, key=lambda task: -task.numbers)  # so that the tasks of a round take equally long
    names = set()
    for first in range(0, len(tasks), world.size):
        own = largest_first[first + world.rank].make if first + world.rank < len(tasks) else dict
        made = world.on_all_ranks(own)
        listed = world.all_gather([(name, tensor.shape, tensor.dtype) for name, tensor in made.items()])
        for sender, entries in enumerate(listed):
            for name, shape, dtype in entries:
                whole = made.pop(name) if sender == world.rank else torch.empty(shape, dtype=dtype, device="meta")
                if world.size > 1:
                    _broadcast_into(targets.get(name), whole, sender, world)
                elif name in targets:
                    local_part(targets[name]).copy_(whole)
                names.add(name)
    return names


def _broadcast_into(target: Tensor | None, whole: Tensor, sender: int, world: World) -> None:
    """A few rows at a time. Only the sender's `whole` has values."""
    place = slices_of(target) if target is not None and target.ndim else (slice(0, 1),)
    part = None if target is None else torch.atleast_1d(local_part(target))
    whole = torch.atleast_1d(whole)
    step = max(1, _MESSAGE_BYTES // max(1, math.prod(whole.shape[1:]) * whole.itemsize))
    for start in range(0, len(whole) if whole.numel() else 0, step):
        rows = whole[start : start + step]
        message = torch.empty(rows.shape, dtype=rows.dtype, device=world.device)
        if sender == world.rank:
            message.copy_(rows)
        dist.broadcast(message.view(-1).view(torch.uint8), sender, world.group)  # not every backend has every type
        low, high = max(start, place[0].start), min(start + step, place[0].stop)
        if part is not None and part.numel() and low < high:
            part[low - place[0].start : high - place[0].start].copy_(
                message[(slice(low - start, high - start), *place[1:])]
            )
