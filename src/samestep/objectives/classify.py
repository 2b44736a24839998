"""Single-label classification, multi-label classification and regression, with the losses that transformers uses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.config import schema
from samestep.types import Batch, Head, Metrics, Needs, Objective


@dataclass(frozen=True)
class Classify(Objective):
    """The labels' dtype tells the problem type. See `samestep.data.labels.Labels.tensor`."""

    settings: schema.Objective
    sources: Sequence[str] = ()  # if there are several, each gets a loss of its own in the metrics

    needs = Needs(head="score")
    progress_metrics = {"accuracy": ".0%"}

    def count(self, batch: Batch) -> Tensor:
        labels = batch.per_document["label"]
        if labels.dtype == torch.long:  # a label that the model has no output for has no loss either
            return (labels >= 0).sum().float()
        return batch.target_weights.new_full((), batch.documents)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        scores, labels = head.scores(), batch.per_document["label"]
        examples, outputs = scores.new_full((), batch.documents), scores.shape[1]
        metrics: Metrics
        if labels.dtype == torch.long:
            losses = F.cross_entropy(scores, labels.clamp(min=0), reduction="none") * (labels >= 0)
            metrics = {"accuracy": ((scores.argmax(dim=1) == labels).sum(), examples)}
        elif labels.dtype == torch.bool:
            known, unknown = labels[:, :outputs], labels[:, outputs:]
            losses = F.binary_cross_entropy_with_logits(scores, known.float(), reduction="none").mean(dim=1)
            metrics = {"accuracy": ((((scores > 0) == known).all(dim=1) & ~unknown.any(dim=1)).sum(), examples)}
        else:
            losses = (scores - labels).square().mean(dim=1)
            metrics = {"mae": ((scores - labels).abs().mean(dim=1).sum(), examples)}
        for index, name in enumerate(self.sources if len(self.sources) > 1 else ()):
            from_source = batch.sources[: batch.documents] == index
            metrics[f"loss/{name}"] = (losses * from_source).sum(), from_source.sum()
        return losses.sum(), metrics
