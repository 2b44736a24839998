"""All that a traced step does differently from a real one.

It runs on fake CPU tensors, so what reads values gets shapes instead, and so do the kernels that
only a GPU or the compiler has. Each stand-in keeps for the backward pass what its original keeps.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionInterface, AttentionMaskInterface

from samestep.engine import parallelize
from samestep.kernels import cross_entropy, flex, norm_rope
from samestep.models import layers, packed
from samestep.parallel import deferred, experts, vocabulary
from samestep.parallel.mesh import ParallelMesh

ATTENTION = "shapes"  # a name for `Kernels.attention`


@contextmanager
def standing_in(on_gpus: bool, compiled: bool) -> Iterator[None]:
    changes: list[tuple[Any, str, Any]] = [
        (parallelize, "Axes", _real_axes),
        (flex, "attend_at", lambda query, key, value, *_: _Attention.apply(query, key, value)),
        (experts, "_traffic", _balanced),
        (deferred, "_put_off", deferred.note_debt),
        (deferred, "_address", lambda weight: id(weight.untyped_storage())),
        (layers, "_liger", lambda: layers._Library(norm_rope._RMSNorm.apply, norm_rope.rope, _Gate.apply)),
    ]
    if on_gpus:
        changes += [
            (norm_rope, "rms_norm", norm_rope._RMSNorm.apply),
            (cross_entropy, "_add_product", lambda *_, first: None),  # straight into the sum
            (cross_entropy, "_CHUNK_LOGITS_ELSEWHERE", cross_entropy.logits_per_chunk("cuda")),
        ]
    if compiled:  # the logits are never written out in fp32
        changes += [
            (cross_entropy, "_score", _score),
            (vocabulary, "_summary", lambda raw, *_: raw.new_empty(4, len(raw), dtype=torch.float32)),
            (vocabulary, "_gradient", lambda raw, *_: torch.empty_like(raw)),
        ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


def _real_axes(*arguments: Any) -> ParallelMesh:
    with _disable_current_modes():
        return ParallelMesh(*arguments)


def _balanced(leaving: Tensor, arriving: Tensor, ranks: int, tokens: int) -> list[list[int]]:
    even = [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]
    return [even, even]


def _score(raw: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *(raw.new_empty(len(raw), dtype=kind) for kind in (torch.float32, torch.bool)), torch.empty_like(raw)


@torch.library.custom_op("samestep::varlen_attn_shapes", mutates_args=())  # recomputation knows attention by name
def _attended(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("it is for fake tensors")


@_attended.register_fake
def _(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    _, heads, tokens, _ = query.shape
    return query.new_empty(1, tokens, heads, value.shape[-1]), query.new_empty(1, tokens, heads, dtype=torch.float32)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, total = _attended(query, value)
        ctx.save_for_backward(query, key, value, output, total)
        return output, total

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


class _Gate(torch.autograd.Function):
    """A fused gate keeps its inputs, and not the activation between them."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gate * up

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return _Attention.apply(query, key, value)[0]


AttentionInterface.register(packed.registered_as(ATTENTION), packed._adapted(_attend))
AttentionMaskInterface.register(packed.registered_as(ATTENTION), packed._visibility)
