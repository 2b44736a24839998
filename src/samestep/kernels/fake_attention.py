"""Fused attention for fake tensors, with which the planner traces a step.

It computes nothing, but allocates and saves for the backward pass the same tensors as a GPU's kernel.
"""

from typing import Any

import torch
from torch import Tensor


# A custom operator with "varlen_attn" in its name, so that per-operation activation checkpointing saves its result.
@torch.library.custom_op("samestep::fake_varlen_attn", mutates_args=())
def _attend(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("this operator takes only fake tensors")


@_attend.register_fake
def _(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    _, heads, tokens, _ = query.shape
    return query.new_empty(1, tokens, heads, value.shape[-1]), query.new_empty(1, tokens, heads, dtype=torch.float32)


class FakeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = _attend(query, value)
        ctx.save_for_backward(query, key, value, output, lse)
        return output, lse

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))
