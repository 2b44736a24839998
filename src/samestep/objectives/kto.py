"""Kahneman-Tversky optimization (KTO), which learns from single answers that are labeled as good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.config import schema
from samestep.types import Batch, Head, Metrics, Needs, Objective


@dataclass(frozen=True)
class KTO(Objective):
    settings: schema.Objective
    sources: Sequence[str] = ()  # if there are several, each gets a loss of its own in the metrics

    # The model has to start equal to its reference, so there is no dropout. The learning rate is TRL's default, 1e-6.
    needs = Needs(feedback=True, reference=True, dropout=False, lr_scale=1 / 20)
    progress_metrics = {"reward_chosen": ".2f", "reward_rejected": ".2f"}

    def count(self, batch: Batch) -> Tensor:
        return batch.target_weights.new_full((), batch.documents)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        settings, values = self.settings, batch.per_document
        desirable, kl = values["label"], values["kl"]
        token_logprobs, hits = head.logprobs_and_hits()
        logprobs = batch.sum_per_document(token_logprobs * batch.target_weights)
        rewards = settings.beta * (logprobs - values["reference"])
        gains = rewards - settings.beta * kl
        losses = torch.where(
            desirable, settings.desirable_weight * (-gains).sigmoid(), settings.undesirable_weight * gains.sigmoid()
        )

        sizes, in_desirable = batch.sum_per_document(batch.target_weights), desirable[batch.target_documents]
        metrics: Metrics = {
            "reward_chosen": ((rewards * desirable).sum(), desirable.sum()),
            "reward_rejected": ((rewards * ~desirable).sum(), (~desirable).sum()),
            "kl": (kl.sum(), self.count(batch)),
            "chosen_loss": (-(logprobs * desirable).sum(), (sizes * desirable).sum()),
            "accuracy": ((hits & in_desirable).sum(), in_desirable.sum()),
            "target_tokens": (torch.full((), len(hits), device=hits.device), None),
        }
        for index, name in enumerate(self.sources if len(self.sources) > 1 else ()):
            from_source = batch.sources[: batch.documents] == index
            metrics[f"loss/{name}"] = (losses * from_source).sum(), from_source.sum()
        return losses.sum().float(), metrics

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return {"reward_margin": values["reward_chosen"] - values["reward_rejected"]}
