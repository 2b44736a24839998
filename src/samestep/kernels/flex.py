"""Attention over packed documents with FlexAttention, which also takes soft caps, sinks and scattered tokens.

Whatever its document, window, chunk or image, a query sees one range of token indices. So each
block's smallest and largest index show which blocks to skip, and no mask of tokens by tokens is built.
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
_NEVER = 1 << 30  # larger than any token index
_WIDE_HEAD_SHARED_BYTES = 114_688  # the backward kernel's, at head size 256. A 4090, L4 or L40S has 101,376


def flex(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod) -> Tensor:
    """One call for all documents."""
    indices = torch.arange(query.shape[2], device=query.device)
    output, lse = attend_at(query, key, value, indices, indices, mask, scores)
    if scores.sinks is None:
        return output
    return (output * torch.sigmoid(lse - scores.sinks)[..., None]).to(output.dtype)  # the sink takes the rest


@torch.compiler.disable  # it is compiled separately, because its padded sizes would slow the block's tracing
def attend_at(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_indices: Tensor,
    key_indices: Tensor,
    mask: AttentionMask,
    scores: ScoreMod,
) -> tuple[Tensor, Tensor]:
    """Attention between any tokens of a micro-batch, given by their indices in it. Sinks are left to the caller.

    Returns the output, (1, tokens, heads, dim), and the scores' log-sum-exp, (1, tokens, heads). They
    are 0 and -inf for a query that sees none of these keys.
    """
    if isinstance(query, FakeTensor):  # the planner is tracing
        return FakeAttention.apply(query, key, value)
    if scores.dropout:
        raise NotImplementedError("it has no dropout")
    last = query_indices if mask.last_seen is None else mask.last_seen[query_indices]
    first, last, keys = earliest_seen(query_indices, mask).int(), last.int(), key_indices.int()
    if _has_backward(query.device):
        # Padded out here: without gradients, Inductor cannot lower a mask that reads a tensor made in its own graph.
        padded = *map(_pad, (query, key, value)), *padded_indices(first, last, keys)
        output, lse = _compiled_sparse()(*padded, scores.scale, scores.softcap, _kernel_options(query))
    else:
        output, lse = _dense(query, key, value, first, last, keys, scores)
    return output[:, :, : query.shape[2]].transpose(1, 2), lse[:, :, : query.shape[2]].transpose(1, 2)


def earliest_seen(indices: Tensor, mask: AttentionMask) -> Tensor:
    starts = mask.boundaries.long()
    first = starts[torch.bucketize(indices.long(), starts, right=True) - 1]
    if mask.chunk is not None:
        first = indices - (indices - first) % mask.chunk
    return first if mask.window is None else torch.maximum(first, indices - mask.window + 1)


def padded_indices(first: Tensor, last: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pad with queries that see no key, and with keys that no query sees."""
    return _pad(first, _NEVER), _pad(last, -1), _pad(keys, -1)


def block_mask(first: Tensor, last: Tensor, keys: Tensor) -> BlockMask:
    """For queries that see the indices from `first` to `last`. All arguments come from `padded_indices`."""
    lowest_key = keys.masked_fill(keys < 0, _NEVER).view(-1, _BLOCK).amin(1)
    firsts, lasts, key_blocks = (indices.view(-1, _BLOCK) for indices in (first, last, keys))
    nonempty = (key_blocks.amax(1) >= firsts.amin(1)[:, None]) & (lowest_key <= lasts.amax(1)[:, None])
    full = (key_blocks.amin(1) >= firsts.amax(1)[:, None]) & (key_blocks.amax(1) <= lasts.amin(1)[:, None])
    partial = nonempty & ~full

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (keys[key] >= first[query]) & (keys[key] <= last[query])

    lists = [part for blocks in (partial, full, partial.T, full.T) for part in _block_lists(blocks)]
    return BlockMask((first.shape[0], keys.shape[0]), *lists, (_BLOCK, _BLOCK), visible)  # type: ignore[call-arg,arg-type]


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


def _pad(tensor: Tensor, value: int = 0) -> Tensor:
    """Pad to whole blocks of tokens, and to at least two, because the compiler specializes on a size of one."""
    tokens = tensor.shape[0 if tensor.ndim == 1 else 2]
    extra = (tokens // _BLOCK + 2) * _BLOCK - tokens
    return F.pad(tensor, (0, extra) if tensor.ndim == 1 else (0, 0, 0, extra), value=value)


def _block_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are marked, and all block indices with the marked ones first."""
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
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, last: Tensor, keys: Tensor, scores: ScoreMod
) -> tuple[Tensor, Tensor]:
    """`_sparse` with all scores in memory, for devices where FlexAttention has no backward pass."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    dtype = torch.promote_types(query.dtype, torch.float32)
    logits = scores.logits(query.to(dtype) @ key.to(dtype).mT, query.shape[-1])
    visible = (keys >= first[:, None]) & (keys <= last[:, None])
    no_keys = ~visible.any(dim=1, keepdim=True)
    logits = logits.masked_fill(~(visible | no_keys), -torch.inf)  # a row of -inf alone would give NaN gradients
    output = logits.softmax(dim=-1).to(value.dtype) @ value
    return output.masked_fill(no_keys, 0), logits.logsumexp(dim=-1).masked_fill(no_keys[:, 0], -torch.inf)
