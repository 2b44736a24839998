"""A step's estimate of the KL divergence from the reference. See `Needs.feedback`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.data.loader import Feed
from samestep.data.steps import StepRows
from samestep.data.token_dataset import Document
from samestep.engine.engine import Engine
from samestep.metrics import widest_float
from samestep.timers import phase
from samestep.types import Batch, Head


def kl_baseline(engine: Engine, documents: Sequence[Document], reference_sum: float) -> Tensor:
    """The mean log-ratio of the mismatched `documents` of all ranks, or 0 if that is negative.

    Every rank passes the same documents and gets the same result. Nothing in here waits for the device.
    """

    def logprobs(batch: Batch, head: Head) -> tuple[Tensor, None]:
        return batch.sum_per_document(head.logprobs() * batch.target_weights), None

    # With a place of its own for each document, the order of the sum does not depend on the layout.
    rows = StepRows([[document._replace(source=place)] for place, document in enumerate(documents)])
    device, step = engine.world.device, engine.loader.step(Feed(lambda: iter(())), rows)
    batches = [batch.to(device) for batch in step.batches]
    scores = torch.zeros(len(documents), dtype=widest_float(device), device=device)
    with phase("forward"), engine.evaluating():
        for batch, result in zip(batches, engine.model.forward(batches, logprobs), strict=True):
            if engine.model.reports_metrics:
                scores.index_copy_(0, batch.sources[: batch.documents], result[0])
    return ((engine.world.all_reduce_sum(scores).sum() - reference_sum) / len(documents)).clamp(min=0)
