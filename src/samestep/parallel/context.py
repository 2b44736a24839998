"""Context parallelism: each rank runs the model on some of a pass's tokens, and they meet in attention.

Targets are shifted and positions counted before the split, and document boundaries stay global.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.parallel.collectives import Group
from samestep.parallel.key_exchange import KeyExchange
from samestep.types import Batch, TokenShard


def zigzag(lengths: tuple[int, ...], ranks: int) -> np.ndarray:
    """Each rank's tokens, in order: (ranks, tokens / ranks).

    A rank gets an early and a late piece of every document, so all have the same causal work. What
    does not divide is dealt a token at a time.
    """
    sizes = np.array(lengths)
    position = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    piece_length = np.repeat(sizes // (2 * ranks), sizes)
    piece = position // np.maximum(piece_length, 1)
    owners = np.minimum(piece, 2 * ranks - 1 - piece)
    left_over = position >= 2 * ranks * piece_length
    owners[left_over] = np.arange(left_over.sum()) % ranks
    return owners.argsort(kind="stable").reshape(ranks, -1)


class ContextParallel:
    def __init__(self, model: Any, group: Group, way: str) -> None:
        """`way` is heads, gather or ring."""
        self.group, self.way = group, way
        self._last_position: Tensor | None = None
        # These kinds of RoPE choose their frequencies by the largest position that they are shown.
        for module in model.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                module.register_forward_pre_hook(self._show_last_position, with_kwargs=True)
                module.register_forward_hook(self._drop_last_position)

    def begin(self, batch: Batch) -> None:
        self._last_position = batch.position_ids.amax(dim=1, keepdim=True) if batch.part else None

    def divide(self, batch: Batch) -> Batch:
        """On the host. The pass's length is a multiple of the ranks."""
        tokens, ranks = sum(batch.lengths), self.group.size
        places = np.arange(tokens).reshape(ranks, -1) if self.way == "heads" else zigzag(batch.lengths, ranks)
        local = torch.full((tokens,), -1)
        local[places[self.group.rank]] = torch.arange(tokens // ranks)
        positions = local[batch.target_positions]
        (targets,) = (positions >= 0).nonzero(as_tuple=True)
        return replace(
            batch, part=TokenShard(torch.from_numpy(places), places, self.group.rank, targets, positions[targets])
        )

    def exchange(self, part: TokenShard) -> Callable[..., Tensor]:
        return _HeadExchange(self.group) if self.way == "heads" else KeyExchange(self.group, part, self.way == "ring")

    def _show_last_position(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    """All to all: from all heads of some tokens to some heads of all tokens, and back. Any kernel then serves."""

    group: Group

    def __call__(
        self,
        kernel: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sees: AttentionMask,
        scores: ScoreMod,
    ) -> Tensor:
        group = self.group
        if (copies := lcm(int(key.shape[1]), group.size) // key.shape[1]) > 1:
            key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
        if scores.sinks is not None:
            scores = replace(scores, sinks=group.own(scores.sinks, 0))
        query, key, value = (group.transpose(tensor, split=1, join=2) for tensor in (query, key, value))
        return group.transpose(kernel(query, key, value, sees, scores), split=1, join=2)
