"""Gathers rows with repeats, with a backward pass that is accurate in half precision.

The backward pass of `index_select` adds a row's gradients one at a time in the tensor's own type. In
bf16 such a sum stops growing after about 256 equal terms. Here it is a segment sum in fp32 that is
rounded once. It uses no atomic additions, so it is deterministic, and it never waits for the device.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class RowGather:
    """`source.index_select(0, index)` for any source with the given number of rows."""

    index: Tensor
    order: Tensor  # the result's rows, sorted by the source row that each is a copy of
    offsets: Tensor  # for each source row, where its copies begin in `order`

    @classmethod
    def of(cls, index: Tensor, rows: int) -> "RowGather":
        ascending, order = index.sort(stable=True)
        return cls(index, order, torch.searchsorted(ascending, torch.arange(rows, device=index.device)))

    def __call__(self, source: Tensor) -> Tensor:
        return _Gather.apply(source, self.index, self.order, self.offsets)


def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    if source.dtype == torch.float32 or not source.requires_grad or not len(index):
        return source.index_select(0, index)
    return RowGather.of(index, len(source))(source)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(order, offsets)
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        order, offsets = ctx.saved_tensors
        sums = F.embedding_bag(order, gradient.flatten(1).contiguous(), offsets, mode="sum")
        return sums.unflatten(1, gradient.shape[1:]), None, None, None
