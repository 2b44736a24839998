"""Context parallelism: each rank runs the model on a shard of a micro-batch's tokens, and only attention communicates.

With the `heads` method (Ulysses), four all-to-alls per layer give each rank all tokens for some of the heads and
return the result; the backward pass has four more. For `gather` and `ring`, see `key_exchange`. Activation memory
falls with the degree. Targets and positions are computed before sharding, and document boundaries stay global.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.kernels.attention import AttentionKernel, AttentionMask, ScoreMod
from samestep.parallel.collectives import Group
from samestep.parallel.key_exchange import KeyExchange
from samestep.types import Batch, TokenShard


def zigzag(lengths: tuple[int, ...], ranks: int) -> np.ndarray:
    """Returns the sorted token indices of each rank, with the shape (ranks, tokens / ranks).

    A rank gets an early and a late chunk of every document, so all have the same causal attention work. The tokens
    that remain are assigned round-robin.
    """
    sizes = np.array(lengths)
    position = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    chunk_length = np.repeat(sizes // (2 * ranks), sizes)
    chunk = position // np.maximum(chunk_length, 1)
    owners = np.minimum(chunk, 2 * ranks - 1 - chunk)
    remainder = position >= 2 * ranks * chunk_length
    owners[remainder] = np.arange(remainder.sum()) % ranks
    return owners.argsort(kind="stable").reshape(ranks, -1)


class ContextParallel:
    def __init__(self, model: Any, group: Group, method: str) -> None:
        """`method` is heads, gather or ring."""
        self.group, self.method = group, method
        self._last_position: Tensor | None = None
        # These RoPE types choose their frequencies by the largest position, so every rank must see the global one.
        for module in model.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                module.register_forward_pre_hook(self._append_last_position, with_kwargs=True)
                module.register_forward_hook(self._drop_last_position)

    def begin(self, batch: Batch) -> None:
        self._last_position = batch.position_ids.amax(dim=1, keepdim=True) if batch.part else None

    def divide(self, batch: Batch) -> Batch:
        """Shards the tokens on the host. The micro-batch's length is a multiple of the group's size."""
        tokens, ranks = sum(batch.lengths), self.group.size
        places = np.arange(tokens).reshape(ranks, -1) if self.method == "heads" else zigzag(batch.lengths, ranks)
        local = torch.full((tokens,), -1)
        local[places[self.group.rank]] = torch.arange(tokens // ranks)
        positions = local[batch.target_positions]
        (targets,) = (positions >= 0).nonzero(as_tuple=True)
        shard = TokenShard(torch.from_numpy(places), places, self.group.rank, targets, positions[targets])
        return replace(batch, part=shard)

    def exchange(self, part: TokenShard) -> Callable[..., Tensor]:
        if self.method == "heads":
            return _HeadExchange(self.group)
        return KeyExchange(self.group, part, ring=self.method == "ring")

    def _append_last_position(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (last := self._last_position) is None:
            return None
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": torch.cat([kwargs["position_ids"], last], dim=-1)}
        return (args[0], torch.cat([args[1], last], dim=-1), *args[2:]), kwargs

    def _drop_last_position(self, module: Any, args: Any, tables: Any) -> Any:
        if self._last_position is None:
            return None
        return tuple(table[:, :-1] for table in tables) if isinstance(tables, tuple) else tables[:, :-1]


@dataclass(frozen=True)
class _HeadExchange:
    """Ulysses attention. Each rank attends over all tokens for its heads, so any attention kernel works."""

    group: Group

    def __call__(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod
    ) -> Tensor:
        group = self.group
        if (copies := lcm(int(key.shape[1]), group.size) // key.shape[1]) > 1:
            key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
        if scores.sinks is not None:
            scores = replace(scores, sinks=group.local_chunk(scores.sinks, 0))
        query, key, value = (group.reshard(tensor, split=1, join=2) for tensor in (query, key, value))
        return group.reshard(kernel(query, key, value, mask, scores), split=1, join=2)
