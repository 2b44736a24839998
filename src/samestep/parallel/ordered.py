"""Adding the micro-batches' gradients in the order of their numbers, on any number of ranks, for `train.bitwise`.

Rank r of N computes the micro-batches r, r + N, and so on. Each rank owns one N-th of the sum. After each backward
pass, an all-to-all gives it that part of all N gradients, which it adds one after the other. Every N therefore does the
same additions. A micro-batch sends as many elements as FSDP's reduce-scatter, in the dtype that they were computed in.
Replicas own different parts of their shard, and all-gather it once per step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from samestep.distributed import local_part
from samestep.kernels.cpu_threads import all_threads


@dataclass(frozen=True)
class Ranks:
    """The ranks whose gradients are added, laid out as (replicas, shards)."""

    replicas: int
    shards: int
    group: Any  # all of them
    replica_group: Any  # those that hold the same shard


@dataclass(eq=False)
class Bucket:
    """Stored weights whose gradients are sent together."""

    weights: Sequence[nn.Parameter]
    ranks: Ranks
    total: Tensor | None = None  # this rank's part of the sum so far
    used: set[int] = field(default_factory=set)  # the indices of the weights that have had a gradient on this rank


class OrderedSums:
    """Every rank adds the same buckets in the same order."""

    def __init__(self) -> None:
        #: Whether the present backward pass is a dummy micro-batch's. It then sends zeros, whatever it has computed.
        self.is_dummy = False
        #: If set, it gets each bucket's gradients in one tensor, and nothing is sent.
        self.divert: Callable[[Tensor], None] | None = None
        self._buckets: dict[Bucket, None] = {}  # those of this step
        self._in_flight: tuple[Bucket, Tensor, Tensor, Any] | None = None

    @torch.no_grad()
    def add(self, bucket: Bucket, gradients: list[Tensor | None]) -> None:
        """Takes one micro-batch's full gradients out of `gradients`. Sending them overlaps with the backward pass."""
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        sent = _pack(bucket, gradients)
        gradients.clear()
        if self.divert:
            return self.divert(sent)
        self._add_received()
        bucket.used.update(used)
        self._buckets[bucket] = None
        if self.is_dummy:
            sent.zero_()
        received, work = sent, None
        if len(sent) > 1:
            received = torch.empty_like(sent)
            work = dist.all_to_all_single(received, sent, group=bucket.ranks.group, async_op=True)
        self._in_flight = bucket, sent, received, work

    @torch.no_grad()
    def finish(self) -> None:
        """Give each weight that this rank has used its shard of the sum as `.grad`."""
        self._add_received()
        for bucket in self._buckets:
            total, ranks, start = bucket.total, bucket.ranks, 0
            assert total is not None
            if ranks.replicas > 1:
                part, total = total, total.new_empty(ranks.replicas * len(total))
                dist.all_gather(list(total.view(ranks.replicas, -1)), part, group=ranks.replica_group)
            for index, weight in enumerate(bucket.weights):
                local = local_part(weight)
                if index in bucket.used:
                    weight.grad = _placed_like(total[start : start + local.numel()].view(local.shape), weight)
                start += _padded_shard_numel(weight, ranks.shards)
            bucket.total = None
        self.reset()

    def reset(self) -> None:
        """Forget the step's gradients."""
        self._add_received()
        for bucket in self._buckets:
            bucket.total = None
            bucket.used.clear()
        self._buckets, self.is_dummy = {}, False

    def _add_received(self) -> None:
        if self._in_flight is None:
            return
        (bucket, _, received, work), self._in_flight = self._in_flight, None
        if work is not None:
            work.wait()  # on a GPU only the stream waits
        if bucket.total is None:  # a sum that starts at +0.0 is never -0.0, so that adding zeros cannot change it
            bucket.total = torch.zeros_like(received[0], dtype=torch.promote_types(received.dtype, torch.float32))
        for gradient in received:
            bucket.total += gradient


def sum_like_ordered(blocks: Sequence[nn.Module], weights: Sequence[Tensor]) -> Callable[[], None]:
    """Makes one device without FSDP do the same additions. Returns what to call after the last backward pass."""
    for block in blocks:
        block.register_forward_pre_hook(_join_inputs, with_kwargs=True)

    def without_negative_zeros() -> None:
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
            with all_threads():
                torch._foreach_add_(gradients, 0.0)

    return without_negative_zeros


def _join_inputs(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """FSDP passes a block's inputs through one autograd function.

    So the gradient of an input that several blocks read, such as an encoder's output, is first summed in each block.
    """
    leaves, structure = tree_flatten((args, kwargs))
    indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not indices or not torch.is_grad_enabled():
        return None
    for index, joined in zip(indices, _Identity.apply(*(leaves[index] for index in indices)), strict=True):
        leaves[index] = joined
    return tree_unflatten(leaves, structure)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _pack(bucket: Bucket, gradients: Sequence[Tensor | None]) -> Tensor:
    """One row for each rank, with its part of each gradient. A missing gradient is zeros."""
    replicas, shards = bucket.ranks.replicas, bucket.ranks.shards
    like = next((gradient for gradient in gradients if gradient is not None), local_part(bucket.weights[0]))
    tensors = []
    for weight, gradient in zip(bucket.weights, gradients, strict=True):
        full = torch.atleast_1d(like.new_zeros(weight.shape) if gradient is None else gradient)
        dim = _sharded_dim(weight)
        tensors.append(torch.cat(full.chunk(shards, dim)) if dim and shards > 1 else full)
    if padding := -sum(_padded_shard_numel(weight, shards) for weight in bucket.weights) % replicas:
        tensors.append(like.new_zeros(shards, padding))
    by_shard = torch._chunk_cat(tensors, dim=0, num_chunks=shards)
    return by_shard.view(shards, replicas, -1).transpose(0, 1).flatten(0, 1).contiguous()


def _sharded_dim(weight: Tensor) -> int:
    return getattr(weight.placements[-1], "dim", 0) if isinstance(weight, DTensor) else 0


def _padded_shard_numel(weight: Tensor, shards: int) -> int:
    length = weight.shape[_sharded_dim(weight)] if weight.ndim else 1
    return -(-length // shards) * (weight.numel() // length)


def _placed_like(shard: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return shard
    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
