"""Next-token prediction."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.types import Batch, Head, Metrics


@dataclass(frozen=True)
class LanguageModelling:
    average: str = "token"  # or "document"
    normalize: str = "sum"  # of the weights, or their "count"
    sources: Sequence[str] = ()  # if there are several, each gets a loss of its own

    def count(self, batch: Batch) -> Tensor:
        return self._counts(batch).sum()

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        weights, documents = batch.target_weights, len(batch.lengths)
        if self.average == "document":
            weights = weights / self._sizes(batch)[batch.target_documents]
        loss, losses, hits = head.cross_entropy(weights)
        targets = torch.full((), len(hits), device=hits.device)
        metrics: Metrics = {"accuracy": (hits.sum(), targets), "target_tokens": (targets, None)}
        if len(self.sources) > 1:
            per_document = _sums(losses * weights, batch.target_documents, documents), self._counts(batch)
            above, below = (_sums(values, batch.sources, len(self.sources)) for values in per_document)
            metrics |= {f"loss/{name}": (above[at], below[at]) for at, name in enumerate(self.sources)}
        return loss, metrics

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(values["loss"]) if values["loss"] < 700 else math.inf}

    def _sizes(self, batch: Batch) -> Tensor:
        """Per document, what its weighted loss would be divided by if it stood alone."""
        shares = batch.target_weights if self.normalize == "sum" else torch.ones_like(batch.target_weights)
        return _sums(shares, batch.target_documents, len(batch.lengths))

    def _counts(self, batch: Batch) -> Tensor:
        """Per document, its part of the step's count."""
        return self._sizes(batch) if self.average == "token" else (self._sizes(batch) > 0).float()


def _sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """In fp64 where there is one, because index_add_ adds one value at a time."""
    wide = values.to(torch.float32 if values.device.type == "mps" else torch.float64)
    return wide.new_zeros(count).index_add_(0, groups, wide).float()
