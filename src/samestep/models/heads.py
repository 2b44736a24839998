"""The two ways to get from a pass to its losses. See `samestep.types.Head`."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from samestep.kernels.cross_entropy import LogitRule, chunked_cross_entropy
from samestep.kernels.gather import gather_rows
from samestep.types import Batch


@dataclass(frozen=True)
class ChunkedHead:
    """Applies the output layer itself, to the targets only."""

    batch: Batch
    hidden: Tensor
    layer: nn.Linear
    rule: LogitRule
    expected_gradient: Tensor | None
    compiled: bool
    chunking: dict[str, Any]

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return chunked_cross_entropy(
            gather_rows(self.hidden.flatten(0, -2), self.batch.target_positions),
            self.layer.weight,
            self.layer.bias,
            self.batch.target_ids,
            weights,
            self.rule,
            expected_gradient=self.expected_gradient,
            compiled=self.compiled,
            **self.chunking,
        )


@dataclass(frozen=True)
class FullHead:
    """Reads the logits that the model made. The plain path, and that of a model with an unusual output layer."""

    batch: Batch
    logits: Tensor

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = gather_rows(self.logits.flatten(0, -2), self.batch.target_positions).float()
        losses = F.cross_entropy(logits, self.batch.target_ids, reduction="none")
        return (losses * weights).sum(), losses.detach(), logits.argmax(dim=1) == self.batch.target_ids
