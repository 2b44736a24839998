"""Collectives whose backward pass is their exact adjoint.

With these, the ranks that share a pass compute one function together, and each holds a part of
every gradient. So a weight that several of them hold needs the sum of their gradients, wherever in
the model it stands: no weight is a special case. The ops are torch's functional ones, which compile.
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
    """By default, this rank alone."""

    processes: Any = None
    name: str = ""
    size: int = 1
    rank: int = 0

    def reduce_(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, and with no gradient."""
        if self.size > 1:
            dist.all_reduce(tensor, op, self.processes)
        return tensor

    def add_up_(self, tensors: Sequence[Tensor]) -> None:
        """Many sums in one message."""
        if len(tensors) == 1:
            self.reduce_(tensors[0])
        elif tensors:
            sums = self.reduce_(torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, part in zip(tensors, sums.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def span(self, length: int) -> range:
        """This rank's part of `length` things, as torch.chunk and DTensor cut them."""
        each = -(-length // self.size)
        return range(min(length, self.rank * each), min(length, (self.rank + 1) * each))

    def own(self, tensor: Tensor, dim: int) -> Tensor:
        each = tensor.shape[dim] // self.size
        return tensor.narrow(dim, self.rank * each, each)

    def sum(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor, self.name)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        return _Gather.apply(tensor.movedim(dim, 0), self.size, self.name).movedim(0, dim)

    def reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        return _SumAndScatter.apply(tensor.movedim(dim, 0), self.size, self.name).movedim(0, dim)

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """All to all. The lists count rows, for each rank."""
        return _Trade.apply(tensor, sent, received, self.name)

    def transpose(self, tensor: Tensor, split: int, join: int) -> Tensor:
        """From a tensor that is spread along `join` to one that is spread along `split`."""
        ones = [1] * self.size
        return torch.cat(self.all_to_all(torch.stack(tensor.chunk(self.size, split)), ones, ones).unbind(), join)


class Transfer:
    """Sends and receives that start together. Each pair is (tensor, the peer's rank in the group)."""

    def __init__(self, group: Group, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]):
        self._ops = [
            dist.P2POp(op, tensor, group=group.processes, group_peer=peer)
            for op, pairs in ((dist.isend, sends), (dist.irecv, receives))
            for tensor, peer in pairs
        ]
        self._works = dist.batch_isend_irecv(self._ops)

    def wait(self) -> None:
        while self._works:  # Gloo would wait for ever the second time
            self._works.pop().wait()
        self._ops.clear()


def _gather(tensor: Tensor, size: int, name: str) -> Tensor:
    return _OPS.wait_tensor(_OPS.all_gather_into_tensor(tensor.contiguous(), size, name))


def _sum_and_scatter(tensor: Tensor, size: int, name: str) -> Tensor:
    return _OPS.wait_tensor(_OPS.reduce_scatter_tensor(tensor.contiguous(), "sum", size, name))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str) -> Tensor:
        ctx.group = name
        return _OPS.wait_tensor(_OPS.all_reduce(tensor.contiguous(), "sum", name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _OPS.wait_tensor(_OPS.all_reduce(gradient.contiguous(), "sum", ctx.group)), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, size: int, name: str) -> Tensor:
        ctx.size, ctx.group = size, name
        return _gather(tensor, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_and_scatter(gradient, ctx.size, ctx.group), None, None


class _SumAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, size: int, name: str) -> Tensor:
        ctx.size, ctx.group = size, name
        return _sum_and_scatter(tensor, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.size, ctx.group), None, None


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], name: str) -> Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, name
        return _OPS.wait_tensor(_OPS.all_to_all_single(tensor.contiguous(), received, sent, name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        back = _OPS.all_to_all_single(gradient.contiguous(), ctx.sent, ctx.received, ctx.group)
        return _OPS.wait_tensor(back), None, None, None
