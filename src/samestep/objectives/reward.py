"""A reward model, trained on preference pairs with the Bradley-Terry loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from samestep.config import schema
from samestep.types import Batch, Head, Metrics, Needs, Objective

# A smaller difference between two rewards is a tie, so that rounding does not rank a pair whose sides are the same.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Reward(Objective):
    settings: schema.Objective
    sources: Sequence[str] = ()  # if there are several, each gets a loss of its own in the metrics

    # Dropout would give the two sides of a pair different noise. TRL turns it off too.
    needs = Needs(head="score", pairs=True, dropout=False)
    progress_metrics = {"reward_accuracy": ".0%"}

    def count(self, batch: Batch) -> Tensor:
        return batch.target_weights.new_full((), batch.documents // 2)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        chosen, rejected = head.scores().view(-1, 2).unbind(dim=1)
        margins = batch.per_document["margin"][0::2].nan_to_num(self.settings.margin)
        differences, pairs = chosen - rejected, self.count(batch)
        losses = -F.logsigmoid(differences - margins)
        metrics: Metrics = {
            "reward_chosen": (chosen.sum(), pairs),
            "reward_rejected": (rejected.sum(), pairs),
            "reward_margin": (differences.sum(), pairs),
            "reward_accuracy": ((differences > _ROUNDING * chosen.abs().clamp(min=1)).sum(), pairs),
        }
        for index, name in enumerate(self.sources if len(self.sources) > 1 else ()):
            from_source = batch.sources[: batch.documents : 2] == index
            metrics[f"loss/{name}"] = (losses * from_source).sum(), from_source.sum()
        return losses.sum(), metrics
