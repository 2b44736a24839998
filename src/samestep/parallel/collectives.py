"""Differentiable collectives, each with its exact adjoint as its backward pass.

The adjoint of an all-gather is a reduce-scatter, that of an all-reduce is an all-reduce, and that of an all-to-all is
the reverse all-to-all. So the ranks that share a micro-batch compute one function together, and any weight that
several of them hold simply needs the sum of their gradients. Backward communicates as many bytes as forward.
The operators are torch's functional collectives, which torch.compile can trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor

_OPS = torch.ops._c10d_functional
_Call = tuple[Any, ...]  # the name of one of `_OPS`, and its arguments after the tensor


@dataclass(frozen=True)
class Group:
    """A process group and this rank's place in it. The default is a group of this rank alone."""

    processes: Any = None
    name: str = ""
    size: int = 1
    rank: int = 0

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Sums in place, without a gradient."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.processes)
        return tensor

    def all_reduce_coalesced_(self, tensors: Sequence[Tensor], in_rank_order: bool = False) -> None:
        """Sums several tensors in place with a single collective.

        An all-reduce adds the ranks in an order that depends on an element's position. Two ranks have only one order.
        """
        in_rank_order = in_rank_order and self.size > 2
        if len(tensors) == 1 and not in_rank_order:
            self.all_reduce_(tensors[0])
        elif tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            sums = reduce(torch.add, self.all_gather(flat[None], 0)) if in_rank_order else self.all_reduce_(flat)
            for tensor, part in zip(tensors, sums.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def chunk_range(self, length: int) -> range:
        """Returns this rank's indices of `length` items, split as torch.chunk and DTensor split them."""
        chunk = -(-length // self.size)
        return range(min(length, self.rank * chunk), min(length, (self.rank + 1) * chunk))

    def local_chunk(self, tensor: Tensor, dim: int) -> Tensor:
        chunk = tensor.shape[dim] // self.size
        return tensor.narrow(dim, self.rank * chunk, chunk)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        call = "all_reduce", "sum", self.name
        return _Collective.apply(tensor, call, call)

    def all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        gather, scatter = self._gather_and_scatter()
        return _Collective.apply(tensor.movedim(dim, 0), gather, scatter).movedim(0, dim)

    def reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        gather, scatter = self._gather_and_scatter()
        return _Collective.apply(tensor.movedim(dim, 0), scatter, gather).movedim(0, dim)

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` are the numbers of rows for each rank."""
        there, back = ("all_to_all_single", received, sent, self.name), ("all_to_all_single", sent, received, self.name)
        return _Collective.apply(tensor, there, back)

    def reshard(self, tensor: Tensor, split: int, join: int) -> Tensor:
        """Turns a tensor that is sharded along `join` into one that is sharded along `split`, by an all-to-all."""
        ones = [1] * self.size
        return torch.cat(self.all_to_all(torch.stack(tensor.chunk(self.size, split)), ones, ones).unbind(), join)

    def _gather_and_scatter(self) -> tuple[_Call, _Call]:
        return ("all_gather_into_tensor", self.size, self.name), ("reduce_scatter_tensor", "sum", self.size, self.name)


class Transfer:
    """A batch of asynchronous sends and receives. Each pair is a tensor and the peer's rank in the group."""

    def __init__(self, group: Group, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]):
        self._ops = [
            dist.P2POp(op, tensor, group=group.processes, group_peer=peer)
            for op, pairs in ((dist.isend, sends), (dist.irecv, receives))
            for tensor, peer in pairs
        ]
        self._works = dist.batch_isend_irecv(self._ops)

    def wait(self) -> None:
        while self._works:  # Gloo hangs if a work is waited for twice
            self._works.pop().wait()
        self._ops.clear()


def _run(tensor: Tensor, operator: str, *arguments: Any) -> Tensor:
    return _OPS.wait_tensor(getattr(_OPS, operator)(tensor.contiguous(), *arguments))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, call: _Call, adjoint: _Call) -> Tensor:
        ctx.adjoint = adjoint
        return _run(tensor, *call)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _run(gradient, *ctx.adjoint), None, None
