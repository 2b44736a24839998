"""Differentiable collectives, each with its exact adjoint as its backward pass.

The adjoint of an all-gather is a reduce-scatter, that of an all-reduce is an all-reduce, and that of an all-to-all is
the reverse all-to-all. So the ranks that share a micro-batch compute one function together, and any weight that
several of them hold simply needs the sum of their gradients. Backward communicates as many bytes as forward.
The operators are torch's functional collectives, which torch.compile can trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor

_OPS = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    """A process group and this rank's place in it. The default is a group of this rank alone."""

    processes: Any = None
    name: str = ""
    size: int = 1
    rank: int = 0

    def all_reduce_(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduces in place, without a gradient."""
        if self.size > 1:
            dist.all_reduce(tensor, op, self.processes)
        return tensor

    def all_reduce_coalesced_(self, tensors: Sequence[Tensor]) -> None:
        """Sums several tensors in place with a single all-reduce."""
        if len(tensors) == 1:
            self.all_reduce_(tensors[0])
        elif tensors:
            sums = self.all_reduce_(torch.cat([tensor.flatten() for tensor in tensors]))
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
        return _AllReduce.apply(tensor, self.name)

    def all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        return _AllGather.apply(tensor.movedim(dim, 0), self.size, self.name).movedim(0, dim)

    def reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        return _ReduceScatter.apply(tensor.movedim(dim, 0), self.size, self.name).movedim(0, dim)

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` are the numbers of rows for each rank."""
        return _AllToAll.apply(tensor, sent, received, self.name)

    def reshard(self, tensor: Tensor, split: int, join: int) -> Tensor:
        """Turns a tensor that is sharded along `join` into one that is sharded along `split`, by an all-to-all."""
        ones = [1] * self.size
        return torch.cat(self.all_to_all(torch.stack(tensor.chunk(self.size, split)), ones, ones).unbind(), join)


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


def _all_gather(tensor: Tensor, size: int, name: str) -> Tensor:
    return _OPS.wait_tensor(_OPS.all_gather_into_tensor(tensor.contiguous(), size, name))


def _reduce_scatter(tensor: Tensor, size: int, name: str) -> Tensor:
    return _OPS.wait_tensor(_OPS.reduce_scatter_tensor(tensor.contiguous(), "sum", size, name))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str) -> Tensor:
        ctx.group = name
        return _OPS.wait_tensor(_OPS.all_reduce(tensor.contiguous(), "sum", name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _OPS.wait_tensor(_OPS.all_reduce(gradient.contiguous(), "sum", ctx.group)), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, size: int, name: str) -> Tensor:
        ctx.size, ctx.group = size, name
        return _all_gather(tensor, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduce_scatter(gradient, ctx.size, ctx.group), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, size: int, name: str) -> Tensor:
        ctx.size, ctx.group = size, name
        return _reduce_scatter(tensor, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_gather(gradient, ctx.size, ctx.group), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], name: str) -> Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, name
        return _OPS.wait_tensor(_OPS.all_to_all_single(tensor.contiguous(), received, sent, name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        returned = _OPS.all_to_all_single(gradient.contiguous(), ctx.sent, ctx.received, ctx.group)
        return _OPS.wait_tensor(returned), None, None, None
