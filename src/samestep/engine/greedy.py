"""The likeliest continuations of many prompts, from the model where it lies, on any layout.

There is no cache. Instead each round runs a draft after the tokens so far, and keeps as much of it as the
model would have chosen itself, and one token more. The draft changes only the number of rounds: with a good
one, that is about one for each of its mistakes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.microbatch import deal
from samestep.data.token_dataset import Document
from samestep.engine.decoding import logits_at
from samestep.engine.engine import Engine
from samestep.types import Batch, Head

_CHUNK_TARGETS = 256
_LOOKAHEAD = 8  # tokens of a draft in which to find the place again after a mistake


@dataclass
class Request:
    prompt: list[int]
    draft: list[int]
    limit: int  # of new tokens
    said: list[int] = field(default_factory=list)

    @property
    def asked(self) -> int:
        """The tokens that this round predicts."""
        return min(len(self.draft) + 1, self.limit - len(self.said))

    def document(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.array([*self.prompt, *self.said, *self.draft[: self.asked - 1], 0])
        return ids, np.arange(len(ids)) >= len(ids) - self.asked

    def accept(self, predicted: Sequence[int], stop: int) -> None:
        for token in predicted:
            if token == stop:
                self.limit = len(self.said)
                return
            self.said.append(token)
            near = self.draft[:_LOOKAHEAD]
            self.draft = self.draft[near.index(token) + 1 if token in near else 0 :]
            if near[:1] != [token]:
                return


@torch.no_grad()
def greedy(
    engine: Engine,
    loader: Loader,
    requests: Sequence[Request],
    stop: int,
    complete: Callable[[Batch, list[int]], Batch],
    between: Callable[[], None],
) -> list[list[int]]:
    """Each request's new tokens, on every rank.

    Request n is always run by hand n % hands. `complete` gets a pass and the numbers of its requests.
    """
    engine.network.eval()
    try:
        while going := [at for at, request in enumerate(requests) if request.asked > 0]:
            between()
            ends = list(accumulate(request.asked for request in requests))
            spans = [range(end - request.asked, end) for end, request in zip(ends, requests, strict=True)]
            documents = {
                at: requests[at].document() for at in going if at % loader.dealing.dp_size == loader.dealing.dp_rank
            }
            passes = _passes(engine, loader, {at: len(ids) for at, (ids, _) in documents.items()})
            batches = [loader.ready(complete(loader.collated([documents[at] for at in each]), each)) for each in passes]
            predicted = np.full(ends[-1], -1)
            results = engine.run([engine.on_device(batch) for batch in batches], _likeliest, None)
            for each, batch, result in zip(passes, batches, results, strict=True):
                if result is not None:  # only some ranks of a hand see the logits, and each only some of them
                    places = np.array([place for at in each for place in spans[at]], np.int64)
                    predicted[places[batch.part.targets.numpy()] if batch.part else places] = result[1].tolist()
            agreed = engine.world.all_reduce_max(predicted.tolist())
            for at in going:
                requests[at].accept(agreed[spans[at].start : spans[at].stop], stop)
    finally:
        engine.network.train()
        engine.placement.refresh()
    return [request.said for request in requests]


def _passes(engine: Engine, loader: Loader, lengths: dict[int, int]) -> list[list[int]]:
    """This hand's requests by their numbers, in as many passes as every other hand has."""
    nowhere: Any = None
    rows = [[Document(at, length, nowhere)] for at, length in lengths.items()]
    capacity = max([loader.micro_batch_tokens, *lengths.values()])
    (passes,) = deal(rows, 1, capacity, loader.form, loader.dealing.count_multiple)
    (count,) = engine.world.all_reduce_max([len(passes)])
    return [[document.start for document in each] for each in passes] + [[]] * (count - len(passes))


def _likeliest(batch: Batch, head: Head) -> tuple[Tensor, Tensor]:
    own: Any = getattr(head, "own", head)
    tokens = torch.cat(
        [logits_at(own, part).argmax(dim=1) for part in own.batch.target_positions.split(_CHUNK_TARGETS)]
    )
    return torch.zeros((), device=tokens.device), tokens
