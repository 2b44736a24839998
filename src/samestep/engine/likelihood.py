"""The log-likelihoods of given continuations under the current weights, on any layout."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from samestep.data.examples import Tokens
from samestep.data.loader import Feed
from samestep.data.steps import EVAL_ROWS_PER_RANK, in_groups
from samestep.data.token_dataset import DatasetStats, Document, TokenDataset
from samestep.engine.engine import Engine
from samestep.types import Batch, Head


def loglikelihoods(
    engine: Engine, pairs: Sequence[tuple[list[int], list[int]]], between: Callable[[], None]
) -> list[tuple[float, bool]]:
    """For each context and continuation: the summed log-probability, and whether greedy decoding would give it.

    Every rank passes the same pairs and gets all results.
    """

    def document(index: int, context: list[int], continuation: list[int]) -> Document:
        ids = np.array(context + continuation, np.int32)
        dataset = TokenDataset.of([Tokens(ids, np.arange(len(ids)) >= len(context))], [0, 0], DatasetStats())
        return Document(0, len(ids), dataset, source=index)  # so that `Batch.sources` identifies it

    def sums(batch: Batch, head: Head) -> tuple[Tensor, Tensor]:
        logprobs, hits = head.logprobs_and_hits()
        totals, misses = batch.sum_per_document(logprobs), batch.sum_per_document(~hits)
        return logprobs.new_zeros(()), torch.stack([batch.sources[: batch.documents].to(totals), totals, misses], 1)

    model, network, batching = engine.model, engine.model.network, engine.loader.batching
    longest = max([network.longest_document, *(len(context) + len(rest) for context, rest in pairs)])
    batching = replace(batching, max_tokens=max(batching.max_tokens, longest), keep_rows_together=False)
    rows = ([document(index, *pair)] for index, pair in enumerate(pairs))
    feed, results = Feed(lambda: in_groups(rows, EVAL_ROWS_PER_RANK * batching.nominal_ranks)), list[list[float]]()
    before, network.longest_document = network.longest_document, longest
    try:
        with engine.evaluating(), closing(replace(engine.loader, batching=batching).steps(feed)) as steps:
            for step in steps:
                between()
                outputs = model.forward([batch.to(engine.world.device) for batch in step.batches], sums)
                results += [row for _, rows_of_batch in filter(None, outputs) for row in rows_of_batch.tolist()]
    finally:
        network.longest_document = before
    by_rank = engine.world.all_gather(results if model.reports_metrics else [])
    by_index = {int(index): (total, not misses) for of_rank in by_rank for index, total, misses in of_rank}
    return [by_index[index] if continuation else (0.0, True) for index, (_, continuation) in enumerate(pairs)]
