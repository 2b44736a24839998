"""Generating from the model that is being trained, on any layout. Each token runs its entire sequence again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.microbatch import split_by_tokens
from samestep.engine.parallel_model import ParallelModel
from samestep.kernels.sampling import draw
from samestep.schedule import derive_seed
from samestep.types import Batch, Completion, GenerationRequest, Sampling


@dataclass
class _Sample:
    request: GenerationRequest
    key: int
    limit: int
    inputs: Mapping[str, Tensor] | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False

    def document(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.array([*self.request.prompt, *self.tokens, 0])
        return ids, np.arange(len(ids)) == len(ids) - 1


class _Sequence(NamedTuple):
    number: int
    length: int


def generate(
    model: ParallelModel,
    loader: Loader,
    requests: Sequence[GenerationRequest],
    sampling: Sampling,
    seed: int,
    between: Callable[[], None],
) -> list[list[Completion]]:
    """See `samestep.types.Generator`."""
    batching, network = loader.batching, model.network
    groups = [
        [
            _Sample(
                request,
                derive_seed(seed, "sample", sampling.step, request.row, request.first_sample + number),
                sampling.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens,
            )
            for number in range(request.samples)
        ]
        for request in requests
    ]
    states, longest = [state for group in groups for state in group], network.longest_document
    network.longest_document = max([longest, *(len(state.request.prompt) + state.limit for state in states)])
    try:
        while active := [n for n, state in enumerate(states) if not state.stopped and len(state.tokens) < state.limit]:
            between()
            documents = {n: states[n].document() for n in active if n % batching.dp_size == batching.dp_rank}
            numbers = _micro_batches(loader, {number: len(ids) for number, (ids, _) in documents.items()})
            batches, members = [], {}
            for group in numbers:
                batch = _with_inputs(loader.collate([documents[n] for n in group]), [states[n] for n in group])
                batches.append(loader.finish(batch).to(model.world.device))
                members[id(batches[-1])] = group
            results = model.forward(batches, partial(_choose, members, states, sampling))
            drawn = {n: pair for result in filter(None, results) for n, pair in result[1].items()}
            drawn = {n: pair for part in model.world.all_gather(drawn) for n, pair in part.items()}
            for number, (token, logprob) in drawn.items():
                state = states[number]
                state.tokens.append(token)
                state.logprobs.append(logprob)
                text = sampling.decode(state.tokens) if sampling.stop_strings and sampling.decode else ""
                state.stopped = token in sampling.stop_tokens or any(stop in text for stop in sampling.stop_strings)
    finally:
        network.longest_document = longest
    return [[Completion(state.tokens, state.logprobs, state.stopped) for state in group] for group in groups]


def _with_inputs(batch: Batch, states: list[_Sample]) -> Batch:
    (rows, tokens), added = batch.input_ids.shape, {}
    starts = batch.boundaries.tolist() if rows == 1 else range(0, rows * tokens, tokens)
    for start, state in zip(starts, states, strict=False):
        if state.inputs is None:
            state.inputs = state.request.inputs() if state.request.inputs else {}
        for name, (values,) in state.inputs.items():
            if name not in added:
                added[name] = values.new_zeros(rows, tokens, *values.shape[1:])
            added[name].flatten(0, 1)[start : start + len(values)] = values
    return replace(batch, per_token=added)


def _micro_batches(loader: Loader, lengths: dict[int, int]) -> list[list[int]]:
    """The numbers of this rank's requests, in as many micro-batches as every other rank has."""
    capacity = max([loader.batching.max_tokens, *lengths.values()])
    rows = [[_Sequence(number, length)] for number, length in lengths.items()]
    (groups,) = split_by_tokens(rows, replace(loader.batching, dp_size=1, max_tokens=capacity))
    (count,) = loader.world.all_reduce_max([len(groups)])
    return [[sequence.number for sequence in group] for group in groups] + [[]] * (count - len(groups))


def _choose(
    members: dict[int, list[int]], states: list[_Sample], sampling: Sampling, batch: Batch, head: Any
) -> tuple[Tensor, dict[int, tuple[int, float]]]:
    head, numbers = getattr(head, "own", head), members[id(batch)]
    if batch.part:
        numbers = [numbers[target] for target in batch.part.targets.tolist()]
    # Tensor-parallel ranks cannot gather an empty tensor.
    logits = head.logits_at(F.pad(head.batch.target_positions, (0, 1)))[:-1]
    if not numbers:
        return logits.new_zeros(()), {}
    places = [(states[n].key, len(states[n].request.prompt) + len(states[n].tokens)) for n in numbers]
    keys, positions = torch.tensor(places, device=logits.device).T
    tokens, logprobs = draw(logits, keys, positions, sampling.temperature, sampling.top_p)
    return logits.new_zeros(()), dict(zip(numbers, zip(tokens.tolist(), logprobs.tolist(), strict=True), strict=True))
