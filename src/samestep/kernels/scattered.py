"""Attention between a subset of a micro-batch's queries and a subset of its keys, in eager code on any device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.devices import is_gpu
from samestep.kernels.attention import AttentionMask, ScoreMod

_MASKED = -1e30  # finite, so that a query with no key has a gradient of 0 and not NaN


def attend_at(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_indices: np.ndarray,
    key_indices: np.ndarray,
    mask: AttentionMask,
    scores: ScoreMod,
) -> tuple[Tensor, Tensor]:
    """The output (1, tokens, heads, dim), and the scores' log-sum-exp by which it is merged with others.

    The indices are the tokens' in the full micro-batch, in ascending order. Sinks are left to the caller.
    """
    bounds = mask.host_boundaries.numpy()
    query_counts, key_counts = (
        np.diff(indices.searchsorted(bounds)).tolist() for indices in (query_indices, key_indices)
    )
    grouped = query[0].unflatten(0, (key.shape[1], -1))  # (key heads, query heads per key head, tokens, dim)
    documents = zip(
        grouped.split(query_counts, dim=2),
        key[0, :, None].split(key_counts, dim=2),
        value[0, :, None].split(key_counts, dim=2),
        _positions(query_indices, bounds, query.device).split(query_counts),
        _positions(key_indices, bounds, query.device).split(key_counts),
        strict=True,
    )
    outputs, lses = [], []
    for q, k, v, queries, keys in documents:
        logits = scores.logits((q @ k.mT).float(), query.shape[-1])
        logits = logits.masked_fill(~mask.allows(queries, keys), _MASKED)
        lses.append(F.pad(logits, (0, 1), value=_MASKED).logsumexp(dim=-1))
        outputs.append(F.dropout(logits.softmax(dim=-1).to(v.dtype), scores.dropout) @ v)
    output, lse = (torch.cat(parts, dim=2).flatten(0, 1).transpose(0, 1)[None] for parts in (outputs, lses))
    return output.contiguous(), lse


def _positions(indices: np.ndarray, bounds: np.ndarray, device: torch.device) -> Tensor:
    positions = torch.from_numpy(indices - bounds[bounds.searchsorted(indices, side="right") - 1])
    return positions.pin_memory().to(device, non_blocking=True) if is_gpu(device) else positions.to(device)
