"""Direct preference optimization (DPO), with DPO-positive's penalty and an optional loss on the chosen answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.config import schema
from samestep.types import Batch, Head, Metrics, Needs, Objective

# The relative change of a log-probability that counts as none. At the start the model equals its reference up to
# rounding, which must not decide, differently on each layout, whether a pair is ranked correctly or is penalized.
ROUNDING = 1e-5


@dataclass(frozen=True)
class DPO(Objective):
    settings: schema.Objective
    sources: Sequence[str] = ()  # if there are several, each gets a loss of its own in the metrics

    # The model has to start equal to its reference, so there is no dropout. The learning rate is TRL's default, 1e-6.
    needs = Needs(pairs=True, reference=True, dropout=False, lr_scale=1 / 20)
    progress_metrics = {"reward_accuracy": ".0%"}

    def count(self, batch: Batch) -> Tensor:
        return batch.target_weights.new_full((), batch.documents // 2)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        settings, reference = self.settings, batch.per_document["reference"]
        beta, rejected_beta = settings.beta, settings.rejected_beta or settings.beta
        token_logprobs, hits = head.logprobs_and_hits()
        logprobs = batch.sum_per_document(token_logprobs * batch.target_weights)
        log_ratios, noise = logprobs - reference, ROUNDING * reference.abs()
        chosen, rejected = beta * log_ratios[0::2], rejected_beta * log_ratios[1::2]
        margins, chosen_sizes = chosen - rejected, batch.sum_per_document(batch.target_weights)[0::2]
        penalties = settings.positive_penalty * chosen * (log_ratios < -noise)[0::2]
        losses = -F.logsigmoid(margins + penalties) - settings.sft_weight * logprobs[0::2] / chosen_sizes

        pairs, in_chosen = self.count(batch), batch.target_documents % 2 == 0
        is_correct = margins > beta * noise[0::2] + rejected_beta * noise[1::2]
        metrics: Metrics = {
            "reward_chosen": (chosen.sum(), pairs),
            "reward_rejected": (rejected.sum(), pairs),
            "reward_margin": (margins.sum(), pairs),
            "reward_accuracy": (is_correct.sum(), pairs),
            "chosen_loss": (-logprobs[0::2].sum(), chosen_sizes.sum()),
            "accuracy": ((hits & in_chosen).sum(), in_chosen.sum()),
            "target_tokens": (torch.full((), len(hits), device=hits.device), None),
        }
        for index, name in enumerate(self.sources if len(self.sources) > 1 else ()):
            from_source = batch.sources[: batch.documents : 2] == index
            metrics[f"loss/{name}"] = (losses * from_source).sum(), from_source.sum()
        return losses.sum().float(), metrics
