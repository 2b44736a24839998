"""Attention in which queries stay and keys and values travel: gathered, or passed round a ring.

Other ranks' keys are never kept for the backward pass. They travel again and their scores are made
again, so a rank's memory falls with the degree, at the price of one more attention forward.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.kernels import attention, scattered
from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.parallel.collectives import Group, Transfer
from samestep.types import TokenShard

#: (query, keys and values side by side, whose they are or None for everyone's) -> (output, log-sum-exp)
_Attend = Callable[[Tensor, Tensor, int | None], tuple[Tensor, Tensor]]


class KeyExchange:
    def __init__(self, group: Group, part: TokenShard, ring: bool) -> None:
        self.group, self.part, self.ring = group, part, ring

    @torch.compiler.disable
    def __call__(
        self,
        kernel: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sees: AttentionMask,
        scores: ScoreMod,
    ) -> Tensor:
        part, widths = self.part, [key.shape[-1], value.shape[-1]]
        seed = int(torch.randint(1 << 62, (), device="cpu")) if scores.dropout else None

        def attend(query: Tensor, both: Tensor, owner: int | None) -> tuple[Tensor, Tensor]:
            key, value = both.split(widths, dim=-1)
            if kernel in (attention.per_document, attention.efficient):  # where FlexAttention is not to be had
                theirs = np.arange(part.host_places.size) if owner is None else part.host_places[owner]
                with _seeded(seed and seed + (owner or 0), query.device):
                    return scattered.attend_at(query, key, value, part.host_places[part.rank], theirs, sees, scores)
            from samestep.kernels import flex

            places = torch.arange(part.places.numel(), device=query.device) if owner is None else part.places[owner]
            return flex.attend_at(
                query, key.contiguous(), value.contiguous(), part.places[part.rank], places, sees, scores
            )

        output, total = _Exchanged.apply(query, torch.cat([key, value], dim=-1), self, attend)
        if scores.sinks is not None:
            output = output * torch.sigmoid(total - scores.sinks.float())[..., None].to(output.dtype)
        return output

    def visits(self, own: Tensor) -> Iterator[tuple[Tensor, int | None]]:
        """Keys and values, and whose they are. The next ones travel while these are used."""
        group = self.group
        if not self.ring:
            gathered = group.gather(own, 2)
            yield torch.empty_like(gathered).index_copy_(2, self.part.places.flatten(), gathered), None
            return
        for turn in range(group.size - 1):
            coming, transfer = self._pass_on(own)
            yield own, (group.rank - turn) % group.size
            transfer.wait()
            own = coming
        yield own, (group.rank + 1) % group.size

    def send_home(self, gradient: Tensor, carried: Tensor | None) -> Tensor:
        """A visitor's gradient follows it round the ring. After the last visit, the result is this rank's own."""
        if not self.ring:
            return self.group.reduce_scatter(gradient.index_select(2, self.part.places.flatten()), 2)
        coming, transfer = self._pass_on(gradient if carried is None else gradient + carried)
        transfer.wait()
        return coming

    def _pass_on(self, tensor: Tensor) -> tuple[Tensor, Transfer]:
        group, tensor = self.group, tensor.contiguous()
        coming, after, before = torch.empty_like(tensor), (group.rank + 1) % group.size, (group.rank - 1) % group.size
        return coming, Transfer(group, [(tensor, after)], [(coming, before)])


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, exchange: KeyExchange, attend: _Attend) -> tuple[Tensor, Tensor]:
        parts = (attend(query, both, owner) for both, owner in exchange.visits(own))
        output, total = next(parts)  # in which each query sees itself, so that the total is finite
        for more, weight in parts:
            share = torch.sigmoid(weight - total)[..., None]
            output, total = output.float() * (1 - share) + more * share, torch.logaddexp(total, weight)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, output, total)
        ctx.exchange, ctx.attend = exchange, attend
        return output, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_total: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        query, own, output, total = ctx.saved_tensors
        d_query, d_own = torch.zeros_like(query, dtype=torch.float32), None
        for both, owner in ctx.exchange.visits(own):
            with torch.enable_grad():
                inputs = query.detach().requires_grad_(), both.detach().requires_grad_()
                part, weight = ctx.attend(*inputs, owner)
            share = (weight - total).exp()
            d_weight = share * ((d_output.float() * (part.float() - output)).sum(dim=-1) + d_total)
            d_part = (d_output * share[..., None]).to(part.dtype)
            more, d_both = torch.autograd.grad((part, weight), inputs, (d_part, d_weight))
            d_query += more
            d_own = ctx.exchange.send_home(d_both.float(), d_own)
        return d_query, d_own, None, None


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """So that the backward pass draws the forward pass's dropout."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
