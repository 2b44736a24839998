"""Group relative policy optimization (GRPO).

A sample's advantage is its reward less the mean reward of its group, which is all samples of one prompt. The loss is
PPO's clipped surrogate, averaged over all sampled tokens of the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev

import torch
from torch import Tensor

from samestep.config import schema
from samestep.types import Batch, Head, Metrics, Needs, Objective, Record, Rollout, Sampling, ToolUse

_STD_FLOOR = 1e-4  # added to a group's standard deviation, as in TRL


@dataclass(frozen=True)
class GRPO(Objective):
    settings: schema.Objective
    sources: Sequence[str] = ()
    temperature: float = 1.0
    corrects_sampler: bool = False

    progress_metrics = {"reward": ".3f", "kl": ".3g"}

    @cached_property
    def needs(self) -> Needs:  # type: ignore[override]
        """The trainer has to give the sampler's probabilities, so there is no dropout. The learning rate is TRL's."""
        settings = self.settings
        tools = ToolUse(tuple(settings.tools), settings.max_turns, settings.max_tool_tokens)
        return Needs(
            tools=tools if settings.tools else None,
            samples=settings.group_size,
            rewards=True,
            steps_per_round=settings.steps_per_round,
            iterations=settings.iterations,
            reference_policy=settings.kl_weight > 0,
            dropout=False,
            lr_scale=1 / 20,
        )

    def with_sampling(self, sampling: Sampling, precision: str) -> "GRPO":
        correction = self.settings.sampler_correction
        corrects = precision != "fp32" if correction == "auto" else correction
        return replace(self, temperature=sampling.temperature, corrects_sampler=corrects)

    def prepare_rollouts(self, groups: Sequence[Sequence[Rollout]]) -> tuple[list[list[Rollout]], Record]:
        by_group = [advantages([rollout.reward for rollout in group], self.settings.scale_by_std) for group in groups]
        prepared = [
            [self._with_advantage(rollout, value, any(values)) for rollout, value in zip(group, values, strict=True)]
            for group, values in zip(groups, by_group, strict=True)
        ]
        return prepared, {"no_signal": fmean(not any(values) for values in by_group)}

    def count(self, batch: Batch) -> Tensor:
        return batch.target_weights.sum()

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        settings, weights, head = self.settings, batch.target_weights, head.at_temperature(self.temperature)
        if not batch.documents:  # a dummy micro-batch has no values of samples
            batch = _with_empty_values(batch)
        advantage = batch.per_document["advantage"][batch.target_documents]
        if "old" in batch.per_target or settings.kl_weight or self.corrects_sampler:
            loss, old, per_token = self._surrogate(batch, head.logprobs(), advantage)
        else:
            # Every ratio is 1, so the gradient is that of a weighted cross-entropy, which saves a matrix product.
            weighted, losses, _ = head.cross_entropy(advantage * weights)
            loss = weighted - weighted.detach() - (advantage * weights).sum()
            old, per_token = -losses, {"clipped": torch.zeros_like(weights)}
        per_token["sampler_gap"] = (old - batch.per_target["sampler"]).abs()
        tokens, targets = self.count(batch), torch.full((), len(weights), device=weights.device)
        metrics: Metrics = {name: ((values.detach() * weights).sum(), tokens) for name, values in per_token.items()}
        return loss, metrics | {"target_tokens": (targets, None)}

    def _surrogate(self, batch: Batch, logprobs: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The summed loss, the log-probabilities under the weights that sampled, and metrics for each token."""
        settings, weights = self.settings, batch.target_weights
        old = batch.per_target.get("old", logprobs.detach())
        log_ratios = token_log_ratios = logprobs - old
        if settings.ratio == "sequence":
            means = batch.sum_per_document(log_ratios * weights) / batch.sum_per_document(weights)
            log_ratios = means.float()[batch.target_documents]
        ratios = log_ratios.exp()
        low, high = 1 - settings.clip_low, 1 + (settings.clip_high or settings.clip_low)
        is_clipped = torch.where(advantage > 0, ratios > high, (ratios < low) & (advantage < 0))
        losses = -advantage * torch.where(is_clipped, ratios.detach().clamp(low, high), ratios)
        if self.corrects_sampler:  # truncated importance sampling
            losses = losses * (old - batch.per_target["sampler"]).exp().clamp(max=settings.correction_cap)
        per_token = {"clipped": is_clipped}
        if settings.kl_weight:
            # Schulman's k3 estimator. The ratio makes its gradient that of the KL divergence from the reference.
            differences = batch.per_target["reference"] - logprobs
            per_token["kl"] = (differences.expm1() - differences) * token_log_ratios.exp()
            losses = losses + settings.kl_weight * per_token["kl"]
        return (losses * weights).sum(), old, per_token

    def _with_advantage(self, rollout: Rollout, advantage: float, group_has_signal: bool) -> Rollout:
        settings = self.settings
        rollout = replace(rollout, per_document={"advantage": advantage})
        if (settings.drop_cut_off and not rollout.stopped) or (settings.drop_no_signal and not group_has_signal):
            return replace(rollout, use="none")
        return rollout if advantage or settings.kl_weight else replace(rollout, use="count")


def advantages(rewards: Sequence[float | None], scale_by_std: bool) -> list[float]:
    """Of one group. A sample without a reward is left out of the baseline, and has an advantage of 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:  # the mean of equal numbers may differ from them by rounding
        return [0.0] * len(rewards)
    mean, scale = fmean(known), stdev(known) + _STD_FLOOR if scale_by_std else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def _with_empty_values(batch: Batch) -> Batch:
    empty = batch.target_weights
    return replace(batch, per_document={"advantage": empty}, per_target={"sampler": empty, "reference": empty})
