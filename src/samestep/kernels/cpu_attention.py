"""Causal attention over packed documents on a CPU, as one operator that the compiler does not trace into.

torch's CPU kernel takes keys 512 at a time, so in a short document it computes all scores and masks
half of them. Here it gets a document's queries in blocks, each with only the keys that it can see.
That also keeps the cost of a sliding window linear in the document's length.

All tensors are (1, tokens, heads, dim). Keys and values may have fewer heads.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from samestep.kernels.cpu_threads import run_all

aten = torch.ops.aten

_BLOCK_QUERIES = 128
# In a longer document, adding masks would cost more than the kernel wastes.
_LONGEST_IN_BLOCKS = 2048


@torch.library.custom_op("samestep::cpu_varlen_attn", mutates_args=())  # selective checkpointing saves "varlen_attn"
def attend(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor,
    window: int | None, chunk: int | None, scale: float | None, unused: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the scores' log-sum-exp as (1, tokens, heads).

    For the first `unused` queries of each document, these and the gradient may be left uninitialized.
    """
    query, key, value = _contiguous_heads(query, key, value)
    output, lse = _empty_results(query)

    def document(start: int, stop: int, skipped: int) -> None:
        for rows, columns, masking in _blocks(start, stop, skipped, window, chunk, query.dtype):
            inputs = _heads_first(query[:, rows], key[:, columns], value[:, columns])
            results = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, **masking, scale=scale)
            output[:, rows], lse[:, rows] = _heads_first(*results)

    _for_each_document(document, boundaries, unused)
    return output, lse


@torch.library.custom_op("samestep::cpu_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, boundaries: Tensor,
    window: int | None, chunk: int | None, scale: float | None, unused: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    gradient, query, key, value = _contiguous_heads(gradient, query, key, value)
    d_query = query.new_empty(query.shape)
    d_key, d_value = lse.new_zeros(key.shape), lse.new_zeros(value.shape)  # in fp32 at least, since blocks add up

    def document(start: int, stop: int, skipped: int) -> None:
        for rows, columns, masking in _blocks(start, stop, skipped, window, chunk, query.dtype):
            inputs = gradient[:, rows], query[:, rows], key[:, columns], value[:, columns]
            results = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_heads_first(*inputs, output[:, rows], lse[:, rows]), 0.0, **masking, scale=scale
            )
            d_query[:, rows], d_key_block, d_value_block = _heads_first(*results)
            d_key[:, columns].add_(d_key_block)
            d_value[:, columns].add_(d_value_block)

    _for_each_document(document, boundaries, unused)
    return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


def _for_each_document(work: Callable[..., None], boundaries: Tensor, unused: Sequence[int] | None) -> None:
    """In a bitwise run, where an operator has one thread, the documents run side by side."""
    documents = zip(pairwise(boundaries.tolist()), unused or repeat(0), strict=False)
    run_all([partial(work, start, stop, skipped) for (start, stop), skipped in documents])


def _blocks(
    start: int, stop: int, skipped: int, window: int | None, chunk: int | None, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """The queries and keys of each call for one document, and the arguments that say which keys a query sees."""
    for first in range(start, stop, chunk or max(1, stop - start)):  # a chunk attends like a document
        length = min(chunk or stop, stop - first)
        span = min(window or length, length)
        is_one_block = span == length > _LONGEST_IN_BLOCKS
        size, begin = (length, 0) if is_one_block else (_BLOCK_QUERIES, max(0, start + skipped - first))
        for low in range(begin, length, size):
            high, earliest = min(low + size, length), max(0, low - span + 1)
            mask = None if low == 0 and high <= span else _band(high - low, high - earliest, span, dtype)
            masking = {"is_causal": mask is None, "attn_mask": mask}
            yield slice(first + low, first + high), slice(first + earliest, first + high), masking


def _band(queries: int, keys: int, span: int, dtype: torch.dtype) -> Tensor:
    """An additive mask, where the last query is the last key and each sees `span` keys up to its own."""
    masked = torch.full((queries, keys), -torch.inf, dtype=dtype, device="cpu")
    later = masked.triu(keys - queries + 1)
    return later if keys <= span else later + masked.tril(keys - queries - span)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """Swap the token and head dimensions. This is its own inverse."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _contiguous_heads(*tensors: Tensor) -> list[Tensor]:
    """The kernel assumes that the last dimension is contiguous, and does not check it."""
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=dtype)


def _empty_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, boundaries, *ctx.options = inputs
    ctx.save_for_backward(query, key, value, *output, boundaries)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


attend.register_fake(_empty_results)
_attend_backward.register_fake(_empty_gradients)
attend.register_autograd(_backward, setup_context=_save)
