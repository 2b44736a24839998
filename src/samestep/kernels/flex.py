"""Attention over packed documents with FlexAttention, which also takes soft caps, sinks and scattered tokens.

Whatever its document, window or chunk, a query sees one stretch of places that ends at its own. So
the blocks to skip follow from each block's extremes, and no mask of tokens by tokens is built.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.kernels.compiler import for_any_length
from samestep.kernels.fake_attention import FakeAttention

_BLOCK = 128
_NEVER = 1 << 30  # later than any place
_WIDE_HEAD_SHARED_BYTES = 114_688  # the backward kernel's, at head size 256. A 4090, L4 or L40S has 101,376


def flex(query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    """One call for all documents."""
    places = torch.arange(query.shape[2], device=query.device)
    output, lse = attend_at(query, key, value, places, places, sees, scores)
    if scores.sinks is None:
        return output
    return (output * torch.sigmoid(lse - scores.sinks)[..., None]).to(output.dtype)  # the share that the sink leaves


@torch.compiler.disable  # it is compiled apart: its rounded sizes would burden the tracing of the whole block
def attend_at(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_places: Tensor,
    key_places: Tensor,
    sees: AttentionMask,
    scores: ScoreMod,
) -> tuple[Tensor, Tensor]:
    """Attention between any tokens of a pass, each given by its place in it. Sinks are left to the caller.

    Returns the output, (1, tokens, heads, dim), and the scores' log-sum-exp, (1, tokens, heads). They
    are 0 and -inf for a query that sees none of these keys.
    """
    if isinstance(query, FakeTensor):
        return FakeAttention.apply(query, key, value)
    if scores.dropout:
        raise NotImplementedError("it has no dropout")
    first, last, keys = earliest_seen(query_places, sees).int(), query_places.int(), key_places.int()
    if _has_backward(query.device):
        # Padded out here: without gradients, Inductor cannot lower a mask that reads a tensor made in its own graph.
        padded = *map(_filled, (query, key, value)), *padded_places(first, last, keys)
        output, lse = _compiled_sparse()(*padded, scores.scale, scores.softcap, _kernel_options(query))
    else:
        output, lse = _dense(query, key, value, first, last, keys, scores.scale, scores.softcap)
    return output[:, :, : query.shape[2]].transpose(1, 2), lse[:, :, : query.shape[2]].transpose(1, 2)


def earliest_seen(places: Tensor, sees: AttentionMask) -> Tensor:
    starts = sees.boundaries.long()
    first = starts[torch.bucketize(places.long(), starts, right=True) - 1]
    if sees.chunk is not None:
        first = places - (places - first) % sees.chunk
    return first if sees.window is None else torch.maximum(first, places - sees.window + 1)


def padded_places(first: Tensor, last: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With queries that see nothing, and keys that nothing sees."""
    return _filled(first, _NEVER), _filled(last, -1), _filled(keys, -1)


def block_mask(first: Tensor, last: Tensor, keys: Tensor) -> BlockMask:
    """For queries that see the places from `first` to `last`. All three come from `padded_places`."""
    lowest_key = keys.masked_fill(keys < 0, _NEVER).view(-1, _BLOCK).amin(1)
    firsts, lasts, key_blocks = (places.view(-1, _BLOCK) for places in (first, last, keys))
    some = (key_blocks.amax(1) >= firsts.amin(1)[:, None]) & (lowest_key <= lasts.amax(1)[:, None])
    full = (key_blocks.amin(1) >= firsts.amax(1)[:, None]) & (key_blocks.amax(1) <= lasts.amin(1)[:, None])
    partial = some & ~full

    def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (keys[key] >= first[query]) & (keys[key] <= last[query])

    lists = [part for blocks in (partial, full, partial.T, full.T) for part in _listed(blocks)]
    return BlockMask((first.shape[0], keys.shape[0]), *lists, (_BLOCK, _BLOCK), seen)  # type: ignore[call-arg,arg-type]


def _has_backward(device: torch.device) -> bool:
    return device.type == "cuda"


def _kernel_options(query: Tensor) -> dict[str, int] | None:
    """Smaller tiles where torch's own, for wide heads, need more shared memory than the card has."""
    if not query.is_cuda or query.shape[-1] <= 128:
        return None
    card: Any = torch.cuda.get_device_properties(query.device)
    if card.shared_memory_per_block_optin >= _WIDE_HEAD_SHARED_BYTES:
        return None
    return dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32) | {"num_stages": 1}


def _filled(tensor: Tensor, value: int = 0) -> Tensor:
    """Whole blocks of tokens, and at least two, since the compiler makes a case of its own of one."""
    tokens = tensor.shape[0 if tensor.ndim == 1 else 2]
    extra = (tokens // _BLOCK + 2) * _BLOCK - tokens
    return F.pad(tensor, (0, extra) if tensor.ndim == 1 else (0, 0, 0, extra), value=value)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are marked, and the blocks' numbers with those first."""
    marked = blocks.int().contiguous()[None, None]
    return marked.sum(-1).int(), marked.argsort(dim=-1, descending=True, stable=True).int()


def _sparse(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, last: Tensor, keys: Tensor,
    scale: float | None, softcap: float | None, kernel_options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap is not None
        return torch.tanh(score / softcap) * softcap

    output, extras = flex_attention(
        query,
        key,
        value,
        None if softcap is None else capped,
        block_mask(first, last, keys),
        scale,
        enable_gqa=True,
        kernel_options=kernel_options,
        return_aux=AuxRequest(lse=True),
    )
    assert extras.lse is not None
    return output, extras.lse


@cache
def _compiled_sparse() -> Callable[..., Any]:
    return for_any_length(_sparse)


def _dense(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, last: Tensor, keys: Tensor,
    scale: float | None, softcap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The same with all scores in memory, for devices where FlexAttention has no backward pass."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    logits = (query.to(wide) @ key.to(wide).mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    seen = (keys >= first[:, None]) & (keys <= last[:, None])
    blind = ~seen.any(dim=1, keepdim=True)
    logits = logits.masked_fill(~(seen | blind), -torch.inf)  # a row of -inf alone would give NaN gradients
    output = logits.softmax(dim=-1).to(value.dtype) @ value
    return output.masked_fill(blind, 0), logits.logsumexp(dim=-1).masked_fill(blind[:, 0], -torch.inf)
