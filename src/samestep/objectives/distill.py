"""Distillation: the student learns a frozen teacher's distribution over the next token."""

from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from samestep.metrics import AVERAGES, perplexity
from samestep.objectives.lm import LanguageModeling
from samestep.types import Batch, Divergence, Head, Metrics, Needs


class Distillation(LanguageModeling):
    """Its targets are those of next-token prediction, or with `on_policy` the tokens that the student has sampled."""

    @cached_property
    def needs(self) -> Needs:  # type: ignore[override]
        return Needs(divergence=self._divergence, samples=int(self.settings.on_policy))

    @property
    def _divergence(self) -> Divergence:
        return Divergence(self.settings.divergence, self.settings.temperature, self.settings.lm_share)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        divergence, sizes = self._divergence, self._sizes(batch)
        weights, count = self._weights(batch, sizes), self.count(batch)
        loss, divergences, lm_losses, hits = head.divergence(weights, divergence)
        metrics = self._metrics(batch, sizes, loss, divergence.loss(divergences, lm_losses), hits)
        terms: Metrics = {
            "divergence": ((divergences * weights).sum(), count),
            "lm_loss": ((lm_losses * weights).sum(), count),
        }
        # A run would report the exponential of `loss_per_token` as its perplexity.
        return loss, terms | {name: value for name, value in metrics.items() if name not in AVERAGES}

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(values["lm_loss"])}
