"""Sampling from the model where it lies, on any layout. Each token is one forward pass, with no cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.loader import Loader
from samestep.engine.engine import Engine
from samestep.models.heads import FullHead
from samestep.schedule import derive_seed
from samestep.types import Batch, Head


@dataclass(frozen=True)
class Decoding:
    new_tokens: int
    longest: int  # of a prompt with its new tokens
    temperature: float
    stops: Collection[int]


@torch.no_grad()
def decode(
    engine: Engine, loader: Loader, prompts: Sequence[Sequence[int]], how: Decoding, between: Callable[[], None]
) -> list[list[int]]:
    """Each prompt's new tokens, on every rank."""
    texts, dealing = [list(prompt) for prompt in prompts], loader.dealing
    going = list(range(len(texts)))
    engine.network.eval()
    try:
        for _ in range(how.new_tokens):
            if not (going := [at for at in going if len(texts[at]) < how.longest]):
                break
            between()
            mine = going[dealing.dp_rank :: dealing.dp_size]
            passes = -(-len(going) // (dealing.dp_size * dealing.count_multiple)) * dealing.count_multiple
            documents = [[_asking(texts[at])] for at in mine] + [[]] * (passes - len(mine))
            results = engine.run([engine.on_device(loader.batch(each)) for each in documents], _logits, None)
            chosen = [-1] * len(texts)
            for at, result in zip(mine, results, strict=False):
                if result is not None and len(logits := result[1]):  # only some ranks of a hand see them
                    chosen[at] = _choose(logits[0], how.temperature, derive_seed(engine.seed, at, len(texts[at])))
            chosen = engine.world.all_reduce_max(chosen)
            going = [at for at in going if chosen[at] not in how.stops]
            for at in going:
                texts[at].append(chosen[at])
    finally:
        engine.network.train()
        engine.placement.refresh()
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def _asking(ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """A document whose one target is the token after `ids`."""
    return np.array([*ids, 0]), np.array([0] * len(ids) + [1], np.float32)


def _logits(batch: Batch, head: Head) -> tuple[Tensor, Tensor]:
    """Those of the targets that this rank's tokens predict."""
    own: Any = getattr(head, "own", head)
    logits = logits_at(own, own.batch.target_positions)
    return logits.new_zeros(()), logits


def logits_at(head: Any, positions: Tensor) -> Tensor:
    """`head` is that of this rank's own tokens."""
    positions = F.pad(positions, (0, 1))  # the tensor ranks cannot gather nothing
    if isinstance(head, FullHead):
        return head.logits.flatten(0, -2)[positions].float()[:-1]
    return head.rule(head.layer(head.hidden.flatten(0, -2)[positions]).float())[:-1]


def _choose(logits: Tensor, temperature: float, seed: int) -> int:
    logits = logits.cpu()
    if temperature:  # the largest with Gumbel noise is a draw from the softmax
        noise = torch.empty_like(logits).exponential_(generator=torch.Generator().manual_seed(seed))
        logits = logits / temperature - noise.log()
    return int(logits.argmax())
