"""Next-token prediction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.types import Batch, Head, Metrics


@dataclass(frozen=True)
class LanguageModelling:
    average: str = "token"  # or "document"

    def count(self, batch: Batch) -> Tensor:
        if self.average == "token":
            return batch.target_weights.sum()
        return (_per_document(batch) > 0).sum(dtype=torch.float32)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        weights = batch.target_weights
        if self.average == "document":
            weights = weights / _per_document(batch)[batch.target_documents]
        loss, hits = head.cross_entropy(weights)
        targets = torch.full((), len(hits), device=hits.device)
        return loss, {"accuracy": (hits.sum(), targets), "target_tokens": (targets, None)}

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(values["loss"]) if values["loss"] < 700 else math.inf}


def _per_document(batch: Batch) -> Tensor:
    weights = batch.target_weights
    return weights.new_zeros(len(batch.lengths)).index_add_(0, batch.target_documents, weights)
