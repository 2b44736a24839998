"""Generating from the model that is being trained, on any layout.

There is no KV cache. Each round runs a request's tokens so far, followed by its draft if it has one. It keeps as much
of the draft as the model would have chosen itself, and one more token. With a good draft, that takes about one round
for each of the draft's mistakes, and without a draft it takes one round for each token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.microbatch import split_by_tokens
from samestep.engine.parallel_model import ParallelModel
from samestep.schedule import derive_seed
from samestep.types import Batch, GenerationRequest

_CHUNK_TARGETS = 256
_LOOKAHEAD = 8  # the draft tokens in which to search for the place to go on from after a mistake


@dataclass(frozen=True)
class Sampling:
    stops: set[int]
    temperature: float
    seed: int


class Continuation:
    """The state of one request."""

    def __init__(self, request: GenerationRequest) -> None:
        self.prompt, self.draft, self.limit = request.prompt, request.draft, request.max_new_tokens
        self.tokens: list[int] = []

    @property
    def to_predict(self) -> int:
        """The number of tokens that the next round predicts."""
        return min(len(self.draft) + 1, self.limit - len(self.tokens))

    def document(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.array([*self.prompt, *self.tokens, *self.draft[: self.to_predict - 1], 0])
        return ids, np.arange(len(ids)) >= len(ids) - self.to_predict

    def accept(self, predicted: Sequence[int], stops: set[int]) -> None:
        for token in predicted:
            if token in stops:
                self.limit = len(self.tokens)
                return
            self.tokens.append(token)
            ahead = self.draft[:_LOOKAHEAD]
            self.draft = self.draft[ahead.index(token) + 1 if token in ahead else 0 :]
            if ahead[:1] != [token]:
                return


class _Sequence(NamedTuple):
    number: int
    length: int


def generate(
    model: ParallelModel,
    loader: Loader,
    requests: Sequence[GenerationRequest],
    sampling: Sampling,
    add_inputs: Callable[[Batch, list[int]], Batch],
    between: Callable[[], None],
) -> list[list[int]]:
    """Each request's new tokens, on every rank. `between` is called before each round.

    Request n always runs on data-parallel rank n % dp_size. `add_inputs` gets a micro-batch and its requests' numbers.
    """
    states, batching, network = list(map(Continuation, requests)), loader.batching, model.network
    longest = network.longest_document
    network.longest_document = max([longest, *(len(state.prompt) + state.limit for state in states)])
    try:
        while active := [number for number, state in enumerate(states) if state.to_predict > 0]:
            between()
            ends = list(accumulate(state.to_predict for state in states))
            spans = [range(end - state.to_predict, end) for end, state in zip(ends, states, strict=True)]
            documents = {n: states[n].document() for n in active if n % batching.dp_size == batching.dp_rank}
            groups = _micro_batches(loader, {number: len(ids) for number, (ids, _) in documents.items()})
            batches = []
            for group in groups:
                batch = loader.finish(add_inputs(loader.collate([documents[number] for number in group]), group))
                batches.append(batch.to(model.world.device))
            seeds = {
                id(batch): [
                    derive_seed(sampling.seed, n, len(states[n].prompt) + len(states[n].tokens) + offset)
                    for n in group
                    for offset in range(states[n].to_predict * bool(sampling.temperature))
                ]
                for batch, group in zip(batches, groups, strict=True)
            }
            results = model.forward(batches, lambda batch, head: _choose(batch, head, sampling, seeds[id(batch)]))  # noqa: B023
            predicted = np.full(ends[-1], -1)
            for group, batch, result in zip(groups, batches, results, strict=True):
                if result is not None:  # only the last stage has logits, and a context-parallel rank only some of them
                    places = np.array([place for number in group for place in spans[number]], np.int64)
                    predicted[places[batch.part.targets.cpu().numpy()] if batch.part else places] = result[1].tolist()
            agreed = model.world.all_reduce_max(predicted.tolist())
            for number in active:
                states[number].accept(agreed[spans[number].start : spans[number].stop], sampling.stops)
    finally:
        network.longest_document = longest
    return [state.tokens for state in states]


def _micro_batches(loader: Loader, lengths: dict[int, int]) -> list[list[int]]:
    """The numbers of this rank's requests, in as many micro-batches as every other rank has."""
    capacity = max([loader.batching.max_tokens, *lengths.values()])
    rows = [[_Sequence(number, length)] for number, length in lengths.items()]
    (groups,) = split_by_tokens(rows, replace(loader.batching, dp_size=1, max_tokens=capacity))
    (count,) = loader.world.all_reduce_max([len(groups)])
    return [[sequence.number for sequence in group] for group in groups] + [[]] * (count - len(groups))


def _choose(batch: Batch, head: Any, sampling: Sampling, seeds: list[int]) -> tuple[Tensor, Tensor]:
    """The chosen token at each target of this rank. `seeds` has one for each target of the full micro-batch."""
    head, chosen = getattr(head, "own", head), []
    if seeds and batch.part:
        seeds = [seeds[target] for target in batch.part.targets.tolist()]
    for number, positions in enumerate(head.batch.target_positions.split(_CHUNK_TARGETS)):
        logits = head.logits_at(F.pad(positions, (0, 1)))[:-1]  # tensor-parallel ranks cannot gather an empty tensor
        if sampling.temperature:  # the argmax with Gumbel noise is a draw from the softmax
            logits = logits.cpu() / sampling.temperature
            for row, seed in zip(logits, seeds[number * _CHUNK_TARGETS :], strict=False):
                row -= torch.empty_like(row).exponential_(generator=torch.Generator().manual_seed(seed)).log()
        chosen.append(logits.argmax(dim=1))
    return torch.zeros((), device=batch.input_ids.device), torch.cat(chosen)
