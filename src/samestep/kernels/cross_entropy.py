"""The output layer fused with its loss, computed for a chunk of targets at a time so that full logits never exist.

`chunked_cross_entropy` computes a chunk's gradients while its logits are at hand. That takes three matrix products, as
many as the unfused loss. `chunked_logprobs` cannot know its gradient that early, so its backward pass computes the
logits again, which makes four.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samestep.devices import planned_as
from samestep.kernels.compiler import for_any_length
from samestep.null_gpu import read_or_assume

# Logits per chunk. Each chunk reads and writes the weight's entire gradient, and a GPU needs large chunks to hide that.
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


def logits_per_chunk(device_type: str, weight_trains: bool = True) -> int:
    """Each chunk reads and writes all of the weight's gradient. Without that cost, smaller chunks suffice."""
    if (kind := planned_as(device_type)) not in _CHUNK_LOGITS:
        return _CHUNK_LOGITS_ELSEWHERE
    return _CHUNK_LOGITS[kind] // (1 if weight_trains else 4)


def rows_per_chunk(device_type: str, vocabulary: int, weight_trains: bool = True) -> int:
    room = logits_per_chunk(device_type, weight_trains) // vocabulary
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
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of the losses in fp32; then each target's loss, and whether it was the most likely token.

    `expected_gradient` is the number that the caller will multiply the sum by. Any value gives the same gradients in
    exact arithmetic, but only the right one lets loss scaling protect them in fp16.
    See `Chunks.of` for the `options`.
    """
    chunks = Chunks.of(hidden, weight, targets, rule, **options)
    return chunks.weighted_sum(hidden, weight, bias, weights, expected_gradient)


def chunked_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule, **options: Any
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability in fp32, with a gradient, and whether it was the most likely token."""
    return _Logprobs.apply(hidden, weight, bias, Chunks.of(hidden, weight, targets, rule, **options))


def _score(
    raw: Tensor, targets: Tensor, scaled_weights: Tensor | None, rule: LogitRule
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A chunk's losses, top-1 hits, and gradient with respect to `raw`. In eager mode it overwrites `raw`."""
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
    if fused:  # Inductor fuses a comparison into the kernel, and would not fuse a scatter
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
        if len(raw) < 2:  # the compiler specializes on sizes 0 and 1, and would compile again
            return function(raw, *rest)
        # With a symbolic width the rows' alignment is unknown, and each logit would be loaded by itself.
        for logits in (value for value in (raw, *rest) if isinstance(value, Tensor) and value.ndim == 2):
            torch._dynamo.mark_static(logits, 1)
        return compiled(raw, *rest)

    return run


@cache
def _compiled_score() -> Callable[..., Any]:
    return compiled_for_logits(_score)


@dataclass(frozen=True)
class Chunks:
    """The loop over the chunks of a micro-batch's targets."""

    targets: Tensor
    rule: LogitRule
    score: Callable[..., Any]
    add_product: Callable[..., None]
    rows: int
    #: With a sharded vocabulary, the token id of this rank's first logit, and the all-gather over the shards.
    first_id: int = 0
    all_gather: Callable[[Tensor, int], Tensor] | None = None

    @classmethod
    def of(
        cls,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        rule: LogitRule,
        compiled: bool = False,
        chunk_rows: int | None = None,
        score: Callable[..., Any] | None = None,
        add_product: Callable[..., None] | None = None,
        **shard: Any,
    ) -> "Chunks":
        """A sharded vocabulary replaces `score`. The planner replaces it and `add_product` with fake kernels."""
        rows = chunk_rows or rows_per_chunk(hidden.device.type, len(weight), weight.requires_grad)
        score = score or (_compiled_score() if compiled else _score)
        return cls(targets, rule, score, add_product or _add_product, rows, **shard)

    def weighted_sum(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor, expected_gradient: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See `chunked_cross_entropy`."""
        scale = weights.new_ones(()) if expected_gradient is None else expected_gradient
        training = torch.is_grad_enabled()  # inside an autograd function it never is
        return _CrossEntropy.apply(hidden, weight, bias, weights, scale, self, training)

    def score_chunk(self, raw: Tensor, part: slice, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `_score` returns, for this `part` of the targets. Another loss overrides it."""
        # The compiler would guard on the base of a view, so the targets are cloned.
        return self.score(raw, self.targets[part].clone(), weights, self.rule)

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, weights: Any, scale: Any, wanted: Sequence[bool]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The losses, the hits, and the `wanted` gradients of `scale * sum(weights * losses)` for the three inputs."""
        targets = self.targets
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        allocate = torch.empty_like if len(targets) else torch.zeros_like  # the first chunk overwrites it
        d_weight = allocate(weight, dtype=torch.float32) if wanted[1] else None
        d_bias = hidden.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
        losses, hits = torch.empty_like(targets, dtype=torch.float32), torch.empty_like(targets, dtype=torch.bool)
        for start in range(0, len(targets), self.rows):
            part = slice(start, start + self.rows)
            raw = torch.nn.functional.linear(hidden[part], weight, bias)
            chunk_weights = weights[part] * scale if any(wanted) else None
            gradient: Any
            losses[part], hits[part], gradient = self.score_chunk(raw, part, chunk_weights)
            if d_hidden is not None:
                torch.mm(gradient, weight, out=d_hidden[part])
            if d_weight is not None:
                self.add_product(d_weight, gradient.T, hidden[part], first=not start)
            if d_bias is not None:
                d_bias += gradient.sum(dim=0, dtype=torch.float32)
            del raw, gradient  # before the next chunk's are allocated
        return losses, hits, [d_hidden, d_weight, d_bias]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weights: Tensor,
        scale: Tensor,
        chunks: Chunks,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        losses, hits, ctx.gradients = chunks.run(hidden, weight, bias, weights, scale, wanted)
        ctx.scale, ctx.dtype = scale, hidden.dtype
        ctx.mark_non_differentiable(losses, hits)
        return (losses * weights).sum(), losses, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sum: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # with no other reference left, autograd need not copy them
        correction = d_sum / ctx.scale

        def corrected(gradient: Tensor) -> Tensor:
            """Multiply and cast in one kernel."""
            out = gradient if gradient.dtype == ctx.dtype else torch.empty_like(gradient, dtype=ctx.dtype)
            return torch.mul(gradient, correction, out=out)

        return *(None if gradient is None else corrected(gradient) for gradient in gradients), *[None] * 4


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks) -> Any:
        losses, hits, _ = chunks.run(hidden, weight, bias, None, None, [False] * 3)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.chunks = chunks
        ctx.mark_non_differentiable(hits)
        return -losses, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        *_losses, gradients = ctx.chunks.run(hidden, weight, bias, d_logprobs, -1, ctx.needs_input_grad[:3])
        return *(None if gradient is None else gradient.to(hidden.dtype) for gradient in gradients), None


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total += left @ right`, or `total = left @ right` for the `first` chunk. `total` is in fp32."""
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
    """Whether a half-precision product can go straight into an fp32 sum, which saves reading that sum again."""
    ones = torch.ones(16, 16, device=device, dtype=dtype)
    total = torch.full((16, 16), torch.nan, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(total, ones.T, ones, out_dtype=total.dtype, beta=beta, out=total)
    except (RuntimeError, TypeError):
        return False
    return read_or_assume(bool((total == 32).all()), True)
