"""Next-token prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.config import schema
from samestep.metrics import perplexity, widest_float
from samestep.types import Batch, Head, Metrics, Needs, Objective


@dataclass(frozen=True)
class LanguageModeling(Objective):
    settings: schema.Objective
    sources: Sequence[str] = ()  # if there are several, each gets a loss of its own in the metrics

    def count(self, batch: Batch) -> Tensor:
        sizes = self._sizes(batch)
        return (sizes if self.settings.average == "token" else (sizes > 0).float()).sum()

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        sizes = self._sizes(batch)
        loss, losses, hits = head.cross_entropy(self._weights(batch, sizes))
        return loss, self._metrics(batch, sizes, loss, losses, hits)

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(values["loss"])}

    def _weights(self, batch: Batch, sizes: Tensor) -> Tensor:
        """Each target's weight in the summed loss."""
        weights = batch.target_weights
        return weights if self.settings.average == "token" else weights / sizes[batch.target_documents]

    def _metrics(self, batch: Batch, sizes: Tensor, loss: Tensor, losses: Tensor, hits: Tensor) -> Metrics:
        weights, by_token = batch.target_weights, self.settings.average == "token"
        # All metrics have one dtype, so that stacking them is a single kernel.
        targets, has_targets = sizes.new_full((), len(hits)), sizes > 0
        totals = _sum_by_group(losses * weights, batch.target_documents, len(batch.lengths))
        means = totals / torch.where(has_targets, sizes, 1.0)
        metrics: Metrics = {
            "accuracy": (hits.sum(dtype=sizes.dtype), targets),
            "target_tokens": (targets, None),
            "loss_per_token": (loss.detach() if by_token else totals.sum(), sizes.sum()),
            "loss_per_document": (means.sum() if by_token else loss.detach(), has_targets.sum(dtype=sizes.dtype)),
        }
        if len(self.sources) > 1:
            per_document = (totals, sizes) if by_token else (means, has_targets)
            sums, counts = (_sum_by_group(values, batch.sources, len(self.sources)) for values in per_document)
            metrics |= {f"loss/{name}": (sums[index], counts[index]) for index, name in enumerate(self.sources)}
        return metrics

    def _sizes(self, batch: Batch) -> Tensor:
        """For each document, the number that its weighted loss would be divided by if it stood alone."""
        weights = batch.target_weights if self.settings.normalize == "sum" else torch.ones_like(batch.target_weights)
        return _sum_by_group(weights, batch.target_documents, len(batch.lengths))


class BestRQ(LanguageModeling):
    """Pretraining on audio without transcripts. The speech modality supplies the codes as targets."""

    needs = Needs(labels="audio_codes")


def _sum_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Accumulates in fp64, because `index_add_` adds one value at a time and would lose digits."""
    wide = values.to(widest_float(values.device))
    return wide.new_zeros(count).index_add_(0, groups, wide).float()
