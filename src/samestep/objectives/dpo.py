"""Direct preference optimization (DPO), and the losses on preference pairs that followed it: IPO, SimPO and ORPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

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

    progress_metrics = {"reward_accuracy": ".0%"}

    @cached_property
    def needs(self) -> Needs:  # type: ignore[override]
        # A model has to start equal to its reference, and both sides of a pair need the same network, so there is no
        # dropout. The learning rate is TRL's default of 1e-6, or the ORPO paper's 8e-6.
        loss = self.settings.loss
        lr_scale = 8 / 20 if loss == "orpo" else 1 / 20
        return Needs(pairs=True, reference=loss in ("sigmoid", "ipo"), dropout=False, lr_scale=lr_scale)

    def count(self, batch: Batch) -> Tensor:
        return batch.target_weights.new_full((), batch.documents // 2)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        settings = self.settings
        beta, rejected_beta = settings.beta, settings.rejected_beta or settings.beta
        token_logprobs, hits = head.logprobs_and_hits()
        logprobs = batch.sum_per_document(token_logprobs * batch.target_weights)
        sizes = batch.sum_per_document(batch.target_weights)
        if self.needs.reference:
            reference = batch.per_document["reference"]
            scores, noise = logprobs - reference, ROUNDING * reference.abs()
        else:
            scores, noise = logprobs, ROUNDING * logprobs.detach().abs()
        if settings.loss != "sigmoid":
            scores, noise = scores / sizes, noise / sizes
        chosen, rejected = beta * scores[0::2], rejected_beta * scores[1::2]
        margins = chosen - rejected

        if settings.loss == "sigmoid":
            penalties = settings.positive_penalty * chosen * (scores < -noise)[0::2]
            losses = -F.logsigmoid(margins + penalties)
        elif settings.loss == "ipo":
            losses = ((margins - 0.5) / beta).square()
        elif settings.loss == "simpo":
            losses = -F.logsigmoid(margins - settings.margin)
        else:
            log_odds = _log_odds(scores)
            losses = -scores[0::2] - beta * F.logsigmoid(log_odds[0::2] - log_odds[1::2])
        losses = losses - settings.sft_weight * logprobs[0::2] / sizes[0::2]

        pairs, in_chosen = self.count(batch), batch.target_documents % 2 == 0
        is_correct = margins > beta * noise[0::2] + rejected_beta * noise[1::2]
        metrics: Metrics = {
            "reward_chosen": (chosen.sum(), pairs),
            "reward_rejected": (rejected.sum(), pairs),
            "reward_margin": (margins.sum(), pairs),
            "reward_accuracy": (is_correct.sum(), pairs),
            "chosen_loss": (-logprobs[0::2].sum(), sizes[0::2].sum()),
            "accuracy": ((hits & in_chosen).sum(), in_chosen.sum()),
            "target_tokens": (torch.full((), len(hits), device=hits.device), None),
        }
        for index, name in enumerate(self.sources if len(self.sources) > 1 else ()):
            from_source = batch.sources[: batch.documents : 2] == index
            metrics[f"loss/{name}"] = (losses * from_source).sum(), from_source.sum()
        return losses.sum().float(), metrics


def _log_odds(logprobs: Tensor) -> Tensor:
    """log(p / (1 - p)). It stays finite for an answer whose probability has been rounded to 1."""
    return logprobs - torch.log(-torch.expm1(logprobs.clamp(max=-torch.finfo(torch.float32).eps)))
