"""A plugin that adds a pairwise objective: a hinge loss on preference pairs, as in SLiC.

samestep train examples/preferences.yaml plugins=examples/hinge_loss.py objective.kind=hinge objective.margin=0.5
"""

import torch

import samestep
from samestep.types import Batch, Head, Metrics, Needs, Objective


class Hinge(Objective):
    """The chosen answer's mean log-probability should exceed the rejected one's by `margin`."""

    needs = Needs(pairs=True)

    def __init__(self, margin: float) -> None:
        self.margin = margin

    def count(self, batch: Batch) -> torch.Tensor:
        return batch.target_weights.new_full((), batch.documents // 2)

    def __call__(self, batch: Batch, head: Head) -> tuple[torch.Tensor, Metrics]:
        weights = batch.target_weights
        means = batch.sum_per_document(head.logprobs() * weights) / batch.sum_per_document(weights)
        gaps = means[0::2] - means[1::2]  # each chosen document is followed by its rejected one
        loss = (self.margin - gaps).clamp(min=0).sum().float()
        return loss, {"pair_accuracy": ((gaps > 0).sum(), self.count(batch))}


samestep.register.objective("hinge", Hinge, options={"margin": 1.0})
