"""The output layer and its loss, a chunk of targets at a time, so that full logits never exist.

A chunk's gradients are made while its logits are at hand. That takes three matrix products, as
many as the plain way, where recomputing the logits in the backward pass would take four.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samestep.kernels.compiler import for_any_length
from samestep.null_gpu import read_or_assume

# Logits per chunk. A GPU needs long chunks to hide the pass over the weight's gradient that each costs.
_CHUNK_LOGITS = {"cuda": 1 << 28}
_CHUNK_LOGITS_ELSEWHERE = 1 << 25
_ROW_MULTIPLE = 128  # the side of a matrix product's tiles


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its output layer's result: `cap * tanh(scale * x / cap)`, or `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def logits_per_chunk(device_type: str) -> int:
    return _CHUNK_LOGITS.get(device_type, _CHUNK_LOGITS_ELSEWHERE)


def rows_per_chunk(device_type: str, vocabulary: int) -> int:
    room = logits_per_chunk(device_type) // vocabulary
    return room // _ROW_MULTIPLE * _ROW_MULTIPLE or max(1, room)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    rule: LogitRule,
    *,
    expected_gradient: Tensor | None = None,
    compiled: bool = False,
    chunk_rows: int | None = None,
    score: Callable[..., Any] | None = None,
    add_product: Callable[..., None] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of the losses in fp32; and for each target its loss, and whether it was the top choice.

    `expected_gradient` is the number that the caller will multiply the sum by. Any value gives the
    same gradients in exact arithmetic; the right one lets loss scaling protect them in fp16.
    `score` stands in for `_score` where `weight` is only a part of the vocabulary.
    The planner replaces it and `add_product` with fake kernels.
    """
    rows = chunk_rows or rows_per_chunk(hidden.device.type, len(weight))
    scale = weights.new_ones(()) if expected_gradient is None else expected_gradient
    score = score or (_compiled_score() if compiled else _score)
    add_product = add_product or _add_product
    learning = torch.is_grad_enabled()  # inside the function it never is
    return _Chunked.apply(hidden, weight, bias, targets, weights, scale, rule, score, add_product, rows, learning)


def _score(
    raw: Tensor, targets: Tensor, scaled_weights: Tensor | None, rule: LogitRule
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A chunk's losses, hits and gradient with respect to `raw`. Eager, it works in place on `raw`."""
    logits = rule(raw.float())
    slope = None if rule.cap is None else 1 - (logits / rule.cap) ** 2
    wanted, fused = logits.gather(1, targets[:, None]), torch.compiler.is_compiling()
    if fused:  # Inductor knows this form as a softmax, and finds the maximum and the sum in one online pass
        top, choice = logits.amax(dim=1, keepdim=True), logits.argmax(dim=1, keepdim=True)
        odds = (logits - top).exp()
    else:
        top, choice = logits.max(dim=1, keepdim=True)
        odds = logits.sub_(top).exp_()
    total = odds.sum(dim=1, keepdim=True)
    losses, hits = (total.log() + (top - wanted)).squeeze(1), choice.squeeze(1) == targets
    if scaled_weights is None:
        return losses, hits, None
    factor = scaled_weights[:, None] * rule.scale
    if fused:  # a comparison joins the kernel, and a scatter would not
        gradient = odds * (factor / total) - factor * (
            torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
        )
    else:
        gradient = odds.mul_(factor / total).scatter_add_(1, targets[:, None], -factor)
    return losses, hits, (gradient if slope is None else gradient.mul_(slope)).to(raw.dtype)


def compiled_for_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function(logits, ...)` for any number of rows and one vocabulary."""
    compiled = for_any_length(function)

    def run(raw: Tensor, *rest: Any) -> Any:
        if len(raw) < 2:  # it would be compiled again, for nothing
            return function(raw, *rest)
        # With a symbolic width the rows' alignment is unknown, and each logit would be loaded by itself.
        torch._dynamo.mark_static(raw, 1)
        return compiled(raw, *rest)

    return run


@cache
def _compiled_score() -> Callable[..., Any]:
    return compiled_for_logits(_score)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        scale: Tensor,
        rule: LogitRule,
        score: Callable[..., Any],
        add_product: Callable[..., None],
        rows: int,
        learning: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wanted = [learning and needed for needed in ctx.needs_input_grad[:3]]
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        allocate = torch.empty_like if len(targets) else torch.zeros_like  # the first chunk overwrites it
        d_weight = allocate(weight, dtype=torch.float32) if wanted[1] else None
        d_bias = weights.new_zeros(len(weight)) if wanted[2] else None
        losses, hits = torch.empty_like(weights), torch.empty_like(weights, dtype=torch.bool)
        for start in range(0, len(targets), rows):
            part = slice(start, start + rows)
            raw = torch.nn.functional.linear(hidden[part], weight, bias)
            scaled = weights[part] * scale if any(wanted) else None
            losses[part], hits[part], gradient = score(raw, targets[part].clone(), scaled, rule)
            if d_hidden is not None:
                torch.mm(gradient, weight, out=d_hidden[part])
            if d_weight is not None:
                add_product(d_weight, gradient.T, hidden[part], first=not start)
            if d_bias is not None:
                d_bias += gradient.sum(dim=0, dtype=torch.float32)
            del raw, gradient  # before the next chunk's are made
        ctx.gradients, ctx.scale, ctx.dtype = (d_hidden, d_weight, d_bias), scale, hidden.dtype
        ctx.mark_non_differentiable(losses, hits)
        return (losses * weights).sum(), losses, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sum: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # handed over, so that autograd need not copy them
        correction = d_sum / ctx.scale

        def corrected(gradient: Tensor) -> Tensor:
            """And cast in the same pass."""
            out = gradient if gradient.dtype == ctx.dtype else torch.empty_like(gradient, dtype=ctx.dtype)
            return torch.mul(gradient, correction, out=out)

        return *(None if gradient is None else corrected(gradient) for gradient in gradients), *[None] * 8


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total += left @ right`, or `=` if it is the first. `total` is in fp32."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif left.is_cuda and _adds_in_fp32(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right


@cache
def _adds_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a half-precision product can go straight into an fp32 sum, which saves a pass over it."""
    ones = torch.ones(16, 16, device=device, dtype=dtype)
    total = torch.full((16, 16), torch.nan, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(total, ones.T, ones, out_dtype=total.dtype, beta=beta, out=total)
    except (RuntimeError, TypeError):
        return False
    return read_or_assume(bool((total == 32).all()), True)
