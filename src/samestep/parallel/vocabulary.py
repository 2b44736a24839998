"""Vocabulary parallelism: the embedding and the output layer, sharded by token id over the tensor ranks.

The embedding costs an all-reduce of the hidden state. The loss never gathers logits: it all-gathers four numbers per
target, from which every rank computes the cross-entropy and the gradient of its own logits.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.kernels.cross_entropy import LogitRule, compiled_for_logits, rows_per_chunk
from samestep.parallel.collectives import Group
from samestep.parallel.sharding import WeightSharder


class VocabParallel:
    def __init__(self, model: Any, group: Group, sharder: WeightSharder, shards_head: bool = True) -> None:
        """A score head has too few outputs to shard, so every rank holds and computes all of it."""
        self._group = group
        self._embedding, self._head = embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._local_ids, self._size = group.chunk_range(embedding.num_embeddings), head.out_features
        self._first, self._max_shard = group.chunk_range(self._size).start, -(-self._size // group.size)
        self._compiled: list[Callable[..., Any]] = []
        for weight in (embedding.weight, *(head.parameters() if shards_head else ())):
            sharder.shard(weight, 0, group)
        if (padding := embedding.padding_idx) is not None:
            embedding.padding_idx = padding - self._local_ids.start if padding in self._local_ids else None
        embedding.forward = self._embed
        if shards_head:
            head.forward = self._all_logits

    def chunking(self, device: torch.device, compiled: bool) -> dict[str, Any]:
        """Returns the arguments that make `chunked_cross_entropy` work on this rank's logits alone."""
        if compiled and not self._compiled:
            self._compiled = [compiled_for_logits(_summary), compiled_for_logits(_gradient)]

        def score(raw: Tensor, targets: Tensor, scaled: Tensor | None, rule: LogitRule) -> tuple[Any, ...]:
            summary, gradient = self._compiled if compiled else (_summary, _gradient)
            targets = targets - self._first
            lse, target_logit, top, hit = self._group.all_gather(summary(raw, targets, rule)[None], 0).unbind(1)
            lse, hit = lse.logsumexp(0), hit.gather(0, top.argmax(0, keepdim=True))[0]
            raw_gradient = None if scaled is None else gradient(raw, targets, lse, scaled, rule)
            return lse - target_logit.sum(0), hit > 0, raw_gradient

        # The last shard may be smaller, but all ranks must run the same number of chunks.
        rows = rows_per_chunk(device.type, self._max_shard)
        return {"score": score, "chunk_rows": rows, "first_id": self._first, "all_gather": self._group.all_gather}

    def _embed(self, ids: Tensor) -> Tensor:
        is_local = (ids >= self._local_ids.start) & (ids < self._local_ids.stop)
        vectors = type(self._embedding).forward(self._embedding, (ids - self._local_ids.start) * is_local)
        return self._group.all_reduce(vectors * is_local[..., None])  # each id is found on exactly one rank

    def _all_logits(self, hidden: Tensor) -> Tensor:
        """Gathers the full logits. Only the reference path, without the chunked loss, calls this."""
        logits = type(self._head).forward(self._head, hidden)
        return self._group.all_gather(F.pad(logits, (0, self._max_shard - logits.shape[-1])), -1)[..., : self._size]


def _summary(raw: Tensor, targets: Tensor, rule: LogitRule) -> Tensor:
    """Per target: the local log-sum-exp, the target's logit or 0, the top logit, and whether that is the target's."""
    logits = rule(raw.float())
    top, choice = logits.max(dim=1)
    clamped = targets.clamp(0, raw.shape[1] - 1)
    target_logit = torch.where(clamped == targets, logits.gather(1, clamped[:, None])[:, 0], 0.0)
    return torch.stack([logits.logsumexp(dim=1), target_logit, top, (choice == targets).float()])


def _gradient(raw: Tensor, targets: Tensor, lse: Tensor, scaled_weights: Tensor, rule: LogitRule) -> Tensor:
    logits = rule(raw.float())
    is_target = torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
    gradient = ((logits - lse[:, None]).exp_() - is_target.float()).mul_(scaled_weights[:, None] * rule.scale)
    return (gradient if rule.cap is None else gradient * (1 - (logits / rule.cap) ** 2)).to(raw.dtype)
