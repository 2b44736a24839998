"""Attention between some of a pass's queries and some of its keys, in plain operations on any device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.kernels.attention import AttentionMask, ScoreMod

_UNSEEN = -1e30  # finite, so that a query with no key has a gradient of 0 and not NaN


def attend_at(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_places: np.ndarray,
    key_places: np.ndarray,
    sees: AttentionMask,
    scores: ScoreMod,
) -> tuple[Tensor, Tensor]:
    """The output (1, tokens, heads, dim), and the scores' log-sum-exp by which it is merged with others.

    Places are the tokens' indices in the whole pass, in rising order. Sinks are left to the caller.
    """
    bounds = sees.host_boundaries.numpy()
    query_counts, key_counts = (np.diff(places.searchsorted(bounds)).tolist() for places in (query_places, key_places))
    scale = query.shape[-1] ** -0.5 if scores.scale is None else scores.scale
    grouped = query[0].unflatten(0, (key.shape[1], -1))  # (key heads, queries for each, tokens, dim)
    documents = zip(
        grouped.split(query_counts, dim=2),
        key[0, :, None].split(key_counts, dim=2),
        value[0, :, None].split(key_counts, dim=2),
        _positions(query_places, bounds, query.device).split(query_counts),
        _positions(key_places, bounds, query.device).split(key_counts),
        strict=True,
    )
    outputs, totals = [], []
    for q, k, v, queries, keys in documents:
        logits = (q @ k.mT).float() * scale
        if scores.softcap is not None:
            logits = torch.tanh(logits / scores.softcap) * scores.softcap
        logits = logits.masked_fill(~sees.allows(queries, keys), _UNSEEN)
        totals.append(F.pad(logits, (0, 1), value=_UNSEEN).logsumexp(dim=-1))
        outputs.append(F.dropout(logits.softmax(dim=-1).to(v.dtype), scores.dropout) @ v)
    output, total = (torch.cat(parts, dim=2).flatten(0, 1).transpose(0, 1)[None] for parts in (outputs, totals))
    return output.contiguous(), total


def _positions(places: np.ndarray, bounds: np.ndarray, device: torch.device) -> Tensor:
    positions = torch.from_numpy(places - bounds[bounds.searchsorted(places, side="right") - 1])
    return positions.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else positions.to(device)
