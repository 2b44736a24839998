"""Shared prefixes: the tokens that several documents of a micro-batch begin with, such as a prompt, run only once.

In a model that can be packed, tokens interact only in attention, and a token's states depend only on those before it.
So the model gets each shared token once, and attention gets every document in full, which works with any attention
kernel. This saves the shared tokens' matrix products, and costs a gather of attention's inputs. Only the CPU's kernel
also skips the repeated queries.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from samestep.kernels.attention import AttentionKernel, AttentionMask, ScoreMod
from samestep.kernels.gather import RowGather
from samestep.types import Batch, SequenceSharding, TokenShard

# Below these limits, the gathers cost more than sharing saves.
_SHORTEST_PREFIX, _MIN_SAVED_FRACTION = 4, 0.03

#: Which micro-batches take this path. Compiled blocks need all or none, or they would be compiled twice.
Sharing: TypeAlias = Literal["all", "none", "worthwhile"]


@dataclass(frozen=True)
class SharedPrefixes(SequenceSharding):
    # Both are functions, because they depend on the kernels, which are chosen later.
    sharing: Callable[[], Sharing]
    multiple: Callable[[], int]  # the number of tokens that the model runs must be a multiple of this

    def divide(self, batch: Batch) -> Batch:
        sharing = self.sharing()
        if sharing == "none" or batch.per_token:  # with per-token inputs, equal ids may differ in content
            return batch
        firsts = first_occurrences(batch.input_ids[0].numpy(), batch.lengths)
        repeats = np.flatnonzero(firsts != np.arange(len(firsts)))
        # The full length is already a multiple. Running a few repeated tokens anyway keeps the shortened length one.
        rerun = repeats[: len(repeats) % self.multiple()]
        firsts[rerun] = rerun
        if sharing == "worthwhile" and not is_worthwhile(firsts):
            return batch
        places, origins = np.unique(firsts, return_inverse=True)
        sources, targets = torch.from_numpy(origins), torch.arange(len(batch.target_ids))
        target_positions = sources[batch.target_positions]
        part = TokenShard(torch.from_numpy(places)[None], places[None], 0, targets, target_positions, sources)
        return replace(batch, part=part)

    def exchange(self, batch: Batch) -> Callable[..., Tensor] | None:
        if (part := batch.part) is None or (origins := part.origins) is None:
            return None
        places = part.places[0].clone()  # the compiler would guard on the base of a view
        is_run = places[origins] == torch.arange(len(origins), device=origins.device)
        return _FullDocuments(RowGather.of(origins, len(places)), places, is_run)

    def unused_queries(self, batch: Batch) -> list[int] | None:
        if batch.part is None:
            return None
        places, starts = np.append(batch.part.host_places[0], sum(batch.lengths)), np.cumsum([0, *batch.lengths[:-1]])
        return np.minimum(places[places.searchsorted(starts)] - starts, batch.lengths).tolist()


@dataclass(frozen=True)
class _FullDocuments:
    """Attention over the full documents, for the tokens that the model runs."""

    repeat: RowGather
    places: Tensor  # the index in the full micro-batch of each token that the model runs
    is_run: Tensor  # for each token of the full micro-batch, whether the model runs it

    def __call__(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod
    ) -> Tensor:
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        indices = self.repeat.index, self.places
        full = _RepeatQueries.apply(query, *indices), self.repeat(key), self.repeat(value)
        output = kernel(*(tensor.transpose(0, 1)[None] for tensor in full), mask, scores)
        return _DropRepeats.apply(output.squeeze(0), *indices, self.is_run)[None]


class _RepeatQueries(torch.autograd.Function):
    """A repeated query's output is dropped, so its gradient is zero and there is nothing to sum."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, origins: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return query.index_select(0, origins)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        return gradient.index_select(0, places), None, None


class _DropRepeats(torch.autograd.Function):
    """Its backward pass is a gather, where autograd's would fill a tensor with zeros and add to it atomically."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, origins: Tensor, places: Tensor, is_run: Tensor) -> Tensor:
        ctx.save_for_backward(origins, is_run)
        return output.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        origins, is_run = ctx.saved_tensors
        return torch.where(is_run[:, None, None], gradient.index_select(0, origins), 0), None, None, None


def is_worthwhile(firsts: np.ndarray) -> bool:
    """Whether enough tokens are repeats, given the result of `first_occurrences`."""
    return bool((firsts != np.arange(len(firsts))).mean() >= _MIN_SAVED_FRACTION)


def first_occurrences(ids: np.ndarray, lengths: tuple[int, ...]) -> np.ndarray:
    """Returns, for each token, the index of the one token that represents all those with the same prefix."""
    firsts = np.arange(len(ids))
    documents = [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]
    # In sorted order, a document shares its longest prefix with a neighbor.
    for before, after in pairwise(sorted(documents, key=lambda document: ids[document].tobytes())):
        limit = min(before.stop - before.start, after.stop - after.start)
        shared = int(np.append(ids[before][:limit] != ids[after][:limit], True).argmax())
        if shared >= _SHORTEST_PREFIX:
            firsts[after][:shared] = firsts[before][:shared]
    return firsts
