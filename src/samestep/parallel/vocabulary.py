"""The embedding and the output layer, cut by token over the tensor ranks. The last rank may hold fewer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.kernels.cross_entropy import LogitRule, compiled_for_logits, rows_per_chunk
from samestep.parallel.collectives import Group
from samestep.parallel.sharding import WeightSharder


class Vocabulary:
    def __init__(self, model: Any, group: Group, cutter: WeightSharder) -> None:
        self._group = group
        self._embedding, self._head = embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._read, self._size = group.span(embedding.num_embeddings), head.out_features
        self._first, self._widest = group.span(self._size).start, -(-self._size // group.size)
        self._compiled: list[Callable[..., Any]] = []
        for weight in (embedding.weight, head.weight, head.bias):
            if weight is not None:
                cutter.cut(weight, 0, group)
        if (padding := embedding.padding_idx) is not None:
            embedding.padding_idx = padding - self._read.start if padding in self._read else None
        embedding.forward, head.forward = self._embed, self._all_logits

    def chunking(self, device: torch.device, compiled: bool) -> dict[str, Any]:
        """Arguments of `chunked_cross_entropy`, with which no rank sees another's logits."""
        if compiled and not self._compiled:
            self._compiled = [compiled_for_logits(_summary), compiled_for_logits(_gradient)]

        def score(raw: Tensor, targets: Tensor, scaled: Tensor | None, rule: LogitRule) -> tuple[Any, ...]:
            summary, gradient = self._compiled if compiled else (_summary, _gradient)
            targets = targets - self._first
            # Four numbers for each target are all that travels.
            total, wanted, top, hit = self._group.gather(summary(raw, targets, rule)[None], 0).unbind(1)
            total, hit = total.logsumexp(0), hit.gather(0, top.argmax(0, keepdim=True))[0]
            return (
                total - wanted.sum(0),
                hit > 0,
                None if scaled is None else gradient(raw, targets, total, scaled, rule),
            )

        # By the widest part, since all ranks have to make the same number of chunks.
        return {"score": score, "chunk_rows": rows_per_chunk(device.type, self._widest)}

    def _embed(self, ids: Tensor) -> Tensor:
        here = (ids >= self._read.start) & (ids < self._read.stop)
        vectors = type(self._embedding).forward(self._embedding, (ids - self._read.start) * here)
        return self._group.sum(vectors * here[..., None])

    def _all_logits(self, hidden: Tensor) -> Tensor:
        """For the plain path only."""
        logits = type(self._head).forward(self._head, hidden)
        return self._group.gather(F.pad(logits, (0, self._widest - logits.shape[-1])), -1)[..., : self._size]


def _summary(raw: Tensor, targets: Tensor, rule: LogitRule) -> Tensor:
    """Per target, of this rank's logits: their log-sum-exp, the target's or 0, the top one, and whether that is it."""
    logits = rule(raw.float())
    top, choice = logits.max(dim=1)
    inside = targets.clamp(0, raw.shape[1] - 1)
    wanted = torch.where(inside == targets, logits.gather(1, inside[:, None])[:, 0], 0.0)
    return torch.stack([logits.logsumexp(dim=1), wanted, top, (choice == targets).float()])


def _gradient(raw: Tensor, targets: Tensor, total: Tensor, scaled_weights: Tensor, rule: LogitRule) -> Tensor:
    logits = rule(raw.float())
    is_target = torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
    gradient = ((logits - total[:, None]).exp_() - is_target.float()).mul_(scaled_weights[:, None] * rule.scale)
    return (gradient if rule.cap is None else gradient * (1 - (logits / rule.cap) ** 2)).to(raw.dtype)
