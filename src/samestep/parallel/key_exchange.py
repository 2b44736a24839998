"""Context-parallel attention in which queries stay local, and keys and values are all-gathered or passed around a ring.

Partial results are merged by their log-sum-exp. Other ranks' keys and values are not saved for the backward pass,
which communicates them again and recomputes the attention. So a rank's memory falls with the degree, at the cost of
one more attention forward. A layer communicates all keys and values twice, and their gradients once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.devices import forked_rng
from samestep.kernels import attention, scattered
from samestep.kernels.attention import AttentionKernel, AttentionMask, ScoreMod
from samestep.parallel.collectives import Group, Transfer
from samestep.types import TokenShard

#: (query, concatenated keys and values, their rank or None for all ranks) -> (output, log-sum-exp)
_Attend = Callable[[Tensor, Tensor, int | None], tuple[Tensor, Tensor]]


class KeyExchange:
    def __init__(self, group: Group, part: TokenShard, ring: bool) -> None:
        self.group, self.part, self.ring = group, part, ring

    @torch.compiler.disable
    def __call__(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod
    ) -> Tensor:
        part, widths = self.part, [key.shape[-1], value.shape[-1]]
        seed = int(torch.randint(1 << 62, (), device="cpu")) if scores.dropout else None

        def attend(query: Tensor, key_value: Tensor, owner: int | None) -> tuple[Tensor, Tensor]:
            key, value = key_value.split(widths, dim=-1)
            if kernel in (attention.per_document, attention.efficient):  # FlexAttention is not available
                key_places = np.arange(part.host_places.size) if owner is None else part.host_places[owner]
                with _seeded(seed and seed + (owner or 0), query.device):
                    return scattered.attend_at(query, key, value, part.host_places[part.rank], key_places, mask, scores)
            from samestep.kernels import flex

            places = torch.arange(part.places.numel(), device=query.device) if owner is None else part.places[owner]
            query_places = part.places[part.rank]
            return flex.attend_at(query, key.contiguous(), value.contiguous(), query_places, places, mask, scores)

        output, lse = _ExchangedAttention.apply(query, torch.cat([key, value], dim=-1), self, attend)
        if scores.sinks is not None:
            output = output * torch.sigmoid(lse - scores.sinks.float())[..., None].to(output.dtype)
        return output

    def key_value_blocks(self, local: Tensor) -> Iterator[tuple[Tensor, int | None]]:
        """Yields keys and values with their rank. On a ring, the next block is in transit while this one is used."""
        group = self.group
        if not self.ring:
            gathered = group.all_gather(local, 2)
            yield torch.empty_like(gathered).index_copy_(2, self.part.places.flatten(), gathered), None
            return
        for turn in range(group.size - 1):
            incoming, transfer = self._rotate(local)
            yield local, (group.rank - turn) % group.size
            transfer.wait()
            local = incoming
        yield local, (group.rank + 1) % group.size

    def return_gradient(self, gradient: Tensor, carried: Tensor | None) -> Tensor:
        """Sums gradients toward the rank that owns the keys. On a ring, the last call returns this rank's sum."""
        if not self.ring:
            return self.group.reduce_scatter(gradient.index_select(2, self.part.places.flatten()), 2)
        incoming, transfer = self._rotate(gradient if carried is None else gradient + carried)
        transfer.wait()
        return incoming

    def _rotate(self, tensor: Tensor) -> tuple[Tensor, Transfer]:
        group, tensor = self.group, tensor.contiguous()
        incoming, after, before = torch.empty_like(tensor), (group.rank + 1) % group.size, (group.rank - 1) % group.size
        return incoming, Transfer(group, [(tensor, after)], [(incoming, before)])


class _ExchangedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, local: Tensor, exchange: KeyExchange, attend: _Attend
    ) -> tuple[Tensor, Tensor]:
        parts = (attend(query, key_value, owner) for key_value, owner in exchange.key_value_blocks(local))
        output, lse = next(parts)  # the first block includes each query's own key, so its log-sum-exp is finite
        for block, block_lse in parts:
            fraction = torch.sigmoid(block_lse - lse)[..., None]
            output, lse = output.float() * (1 - fraction) + block * fraction, torch.logaddexp(lse, block_lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, local, output, lse)
        ctx.exchange, ctx.attend = exchange, attend
        return output, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        query, local, output, lse = ctx.saved_tensors
        d_query, d_local = torch.zeros_like(query, dtype=torch.float32), None
        for key_value, owner in ctx.exchange.key_value_blocks(local):
            with torch.enable_grad():
                inputs = query.detach().requires_grad_(), key_value.detach().requires_grad_()
                block, block_lse = ctx.attend(*inputs, owner)
            fraction = (block_lse - lse).exp()
            d_block_lse = fraction * ((d_output.float() * (block.float() - output)).sum(dim=-1) + d_lse)
            d_block = (d_output * fraction[..., None]).to(block.dtype)
            d_block_query, d_key_value = torch.autograd.grad((block, block_lse), inputs, (d_block, d_block_lse))
            d_query += d_block_query
            d_local = ctx.exchange.return_gradient(d_key_value.float(), d_local)
        return d_query, d_local, None, None


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds the generator, so that the backward pass draws the same dropout mask as the forward pass."""
    with forked_rng(device, enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
