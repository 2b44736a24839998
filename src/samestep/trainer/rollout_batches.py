"""Turning rollouts into documents, which the loader splits into micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from samestep.data.loader import CollateJob, Feed, collate_tokens
from samestep.data.microbatch import BatchingConfig, nominal_ranks_for
from samestep.data.prompts import Prompt
from samestep.data.steps import StepRows
from samestep.engine.engine import Engine
from samestep.modalities.base import Modality
from samestep.parallel.prefixes import SharedPrefixes
from samestep.types import Batch, Head, Rollout, StepData

# The memory of a repeat of a shared token, which only attention sees, relative to that of a computed token.
_REPEAT_COST = 0.25


@dataclass(frozen=True, eq=False)
class RolloutDocument:
    """A prompt with one of its rollouts."""

    prompt: Prompt
    rollout: Rollout
    row: Any  # the prompt's document in its dataset

    @property
    def source(self) -> int:
        return self.row.source

    @property
    def length(self) -> int:
        return len(self.prompt.request.prompt) + len(self.rollout.tokens)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        ids = self.prompt.request.prompt
        return np.array([*ids, *self.rollout.tokens]), np.append(np.zeros(len(ids)), self.rollout.weights)


@dataclass(frozen=True)
class Bundle:
    """Documents of one prompt that stay in one micro-batch. The loader places them as if they were one document."""

    documents: Sequence[RolloutDocument]

    @property
    def length(self) -> int:
        repeats = (len(self.documents) - 1) * len(self.documents[0].prompt.request.prompt)
        return sum(document.length for document in self.documents) - math.floor((1 - _REPEAT_COST) * repeats)

    @property
    def kind(self) -> int:
        """See `split_by_rows`."""
        return self.documents[0].prompt.media_kind


Groups = Sequence[Sequence[RolloutDocument]]


@dataclass(frozen=True)
class RolloutBatches:
    """Every rank makes every call, with all of the step's documents."""

    modality: Modality
    engine: Engine
    by_rows: bool  # see `split_by_rows`

    def step(self, groups: Groups, data: StepData) -> StepData:
        """`data` with this rank's micro-batches of the documents that train, and with those that only count."""
        counted = [document for group in groups for document in group if document.rollout.use == "count"]
        feed = Feed(lambda: iter(()), self.collate, self.by_rows)
        split = self.engine.loader.step(feed, StepRows([[bundle] for bundle in self._bundles(groups)]))
        return replace(
            data,
            batches=split.batches,
            documents=list(map(_documents_in, split.documents)),
            micro_batches=split.micro_batches,
            only_counted=collate_tokens(CollateJob(counted, BatchingConfig("packed", 0))) if counted else None,
            split_again=partial(self.step, groups, data),
        )

    def collate(self, job: CollateJob) -> Batch:
        documents = _documents_in(job.documents)
        batch, rollouts = collate_tokens(job._replace(documents=documents)), [d.rollout for d in documents]
        batch = self.modality.with_media_of([document.prompt for document in documents], batch, job.batching)
        if not rollouts:
            return batch
        per_document = {name: [r.per_document[name] for r in rollouts] for name in rollouts[0].per_document}
        per_target = {name: [v for r in rollouts for v in r.per_target[name]] for name in rollouts[0].per_target}
        per_target["sampler"] = [value for rollout in rollouts for value in rollout.sampler_logprobs]
        return replace(batch, per_document=_as_tensors(per_document), per_target=_as_tensors(per_target))

    def with_logprobs(self, name: str, groups: Groups, temperature: float) -> Groups:
        """Add `per_target[name]` to the documents that train: their log-probabilities under the present weights."""

        def read(batch: Batch, head: Head) -> tuple[torch.Tensor, None]:
            return head.at_temperature(temperature).logprobs(), None

        def run(is_retry: bool) -> tuple[StepData, list[Any]]:
            step = self.step(groups, StepData([]))
            with self.engine.evaluating():
                return step, model.forward([batch.to(world.device) for batch in step.batches], read)

        model, world = self.engine.model, self.engine.world
        numbers = {document: number for number, document in enumerate(d for group in groups for d in group)}
        step, results = self.engine.retrying(run)
        local: dict[int, list[float]] = {}
        for documents, result in zip(step.documents, results, strict=True) if model.reports_metrics else ():
            values = iter(result[0].tolist())
            local |= {numbers[d]: [next(values) for _ in d.rollout.sampler_logprobs] for d in documents}
        gathered = {number: values for of_rank in world.all_gather(local) for number, values in of_rank.items()}

        def added(document: RolloutDocument) -> RolloutDocument:
            if (values := gathered.get(numbers[document])) is None:
                return document
            rollout = replace(document.rollout, per_target={**document.rollout.per_target, name: values})
            return replace(document, rollout=rollout)

        return [list(map(added, group)) for group in groups]

    def _bundles(self, groups: Groups) -> Iterator[Bundle]:
        """A group stays together so that its prompt is computed once, unless it is too large or ranks would idle."""
        batching, sharding = self.engine.loader.batching, self.engine.model.network.sharding
        is_shared = (
            batching.format == "packed" and isinstance(sharding, SharedPrefixes) and sharding.sharing() != "none"
        )
        trained = ([document for document in group if document.rollout.use == "train"] for group in groups)
        groups = [group for group in trained if group]
        least_batches = batching.dp_size * batching.count_multiple
        if batching.bitwise:
            least_batches = nominal_ranks_for(sum(d.length for group in groups for d in group) / batching.max_tokens)
        least_parts = math.ceil(least_batches / max(1, len(groups)))
        for group in groups:
            for parts in range(min(least_parts, len(group)) if is_shared else len(group), len(group) + 1):
                bundles = [Bundle(group[part::parts]) for part in range(parts)]
                if all(bundle.length <= batching.max_tokens for bundle in bundles):
                    break
            yield from bundles


def _documents_in(bundles: Sequence[Bundle]) -> list[RolloutDocument]:
    return [document for bundle in bundles for document in bundle.documents]


def _as_tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(numbers, dtype=torch.float32, device="cpu") for name, numbers in values.items()}
