"""The implementations of `samestep.types.Head`, which turn a model's output into losses and log-probabilities."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.kernels.cross_entropy import LogitRule, chunked_cross_entropy, chunked_logprobs
from samestep.kernels.divergence import chunked_divergence, full_divergence
from samestep.kernels.gather import gather_rows
from samestep.types import Batch, Divergence, Head


@dataclass(frozen=True)
class ChunkedHead(Head):
    """Applies the output layer itself, in chunks, and only at the positions that predict a target."""

    batch: Batch
    hidden: Tensor
    layer: nn.Linear
    rule: LogitRule
    expected_gradient: Tensor | None
    compiled: bool
    chunking: dict[str, Any]

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        options = {"expected_gradient": self.expected_gradient, "compiled": self.compiled, **self.chunking}
        return chunked_cross_entropy(*self.operands(), weights, self.rule, **options)

    def logprobs_and_hits(self) -> tuple[Tensor, Tensor]:
        return chunked_logprobs(*self.operands(), self.rule, compiled=self.compiled, **self.chunking)

    def divergence(self, weights: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        assert self.batch.teacher is not None
        options = {"expected_gradient": self.expected_gradient, "compiled": self.compiled, **self.chunking}
        return chunked_divergence(*self.operands(), weights, self.rule, self.batch.teacher, divergence, **options)

    def at_temperature(self, temperature: float) -> Head:
        cap = None if self.rule.cap is None else self.rule.cap / temperature
        return replace(self, rule=LogitRule(self.rule.scale / temperature, cap))

    def logits_at(self, positions: Tensor) -> Tensor:
        return self.rule(self.layer(self.hidden.flatten(0, -2)[positions]).float())

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The hidden states that predict a target, the output layer's weight and bias, and the targets."""
        hidden = gather_rows(self.hidden.flatten(0, -2), self.batch.target_positions)
        return hidden, self.layer.weight, self.layer.bias, self.batch.target_ids


@dataclass(frozen=True)
class FullHead(Head):
    """Reads the logits that the model computed. It serves models with an unusual output layer, and as the reference."""

    batch: Batch
    logits: Tensor

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, hits = self.logprobs_and_hits()
        return -(logprobs * weights).sum(), -logprobs.detach(), hits

    def logprobs_and_hits(self) -> tuple[Tensor, Tensor]:
        logits, targets = gather_rows(self.logits.flatten(0, -2), self.batch.target_positions), self.batch.target_ids
        return -F.cross_entropy(logits.float(), targets, reduction="none"), logits.argmax(dim=1) == targets

    def at_temperature(self, temperature: float) -> Head:
        return self if temperature == 1 else replace(self, logits=self.logits.float() / temperature)

    def divergence(self, weights: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        assert self.batch.teacher is not None
        hidden, weight, bias, rule = self.batch.teacher
        raw = hidden if weight is None else F.linear(hidden.to(weight.device, non_blocking=True), weight, bias)
        divergences = full_divergence(self.logits_at(self.batch.target_positions), rule(raw.float()), divergence)
        logprobs, hits = self.logprobs_and_hits()
        loss = (divergence.loss(divergences, -logprobs) * weights).sum()
        return loss, divergences.detach(), -logprobs.detach(), hits

    def logits_at(self, positions: Tensor) -> Tensor:
        return self.logits.flatten(0, -2)[positions].float()


@dataclass(frozen=True)
class ScoreHead(Head):
    """A classifier's outputs. In its micro-batches each document has one target, at its last token."""

    values: Tensor  # (targets, outputs)

    def scores(self) -> Tensor:
        return self.values

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss as if no label applied. It serves the trial micro-batches, which have no labels."""
        losses = F.softplus(self.values).mean(dim=1)
        return (losses * weights).sum(), losses.detach(), torch.zeros_like(losses, dtype=torch.bool)


@dataclass(frozen=True)
class ZeroHead(Head):
    """Answers with zeros, so that a pipeline stage without the output layer learns which metrics there are."""

    batch: Batch
    outputs: int = 0  # of a score head

    def scores(self) -> Tensor:
        return self.batch.target_weights.new_zeros(self.batch.documents, self.outputs)

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return weights.new_zeros(()), *self.logprobs_and_hits()

    def divergence(self, weights: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return weights.new_zeros(()), torch.zeros_like(weights), *self.logprobs_and_hits()

    def logprobs_and_hits(self) -> tuple[Tensor, Tensor]:
        weights = self.batch.target_weights
        return torch.zeros_like(weights), torch.zeros_like(weights, dtype=torch.bool)

    def at_temperature(self, temperature: float) -> Head:
        return self
