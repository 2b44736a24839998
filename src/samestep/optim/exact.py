"""Sums over a sharded weight that give the same bits however it is sharded, for `train.bitwise`.

Floating-point addition depends on its order, and integer addition does not. So the terms are divided by their largest,
rounded to as many bits as their number leaves of 62, and added as integers. That is more accurate than a sum in fp32.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.distributed import local_part
from samestep.kernels.cpu_threads import all_threads
from samestep.optim.shards import all_reduce_shards, axes_splitting

_TINY = 2.0**-80  # in place of a largest term of 0
# The elements that are converted at once. A CPU's stay in its cache.
_CHUNK_ON_CPU, _CHUNK_ELSEWHERE = 1 << 17, 1 << 23


def exact_norm(gradients: Mapping[str, Tensor]) -> Tensor:
    """See `optim.norm.Norm`."""
    ordered = [gradients[name] for name in sorted(gradients)]
    with all_threads():
        squares = sums_of_squares(list(map(local_part, ordered)), ordered)
    return squares.sum().sqrt().float()


def sums_of_squares(shards: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """For each of this rank's `shards`, the sum over its full tensor, in fp64. They are sharded like `weights`."""
    extremes = [end for shard in shards for end in (shard.aminmax() if shard.numel() else shard.new_zeros(2))]
    largest = torch.stack(extremes).abs().nan_to_num(torch.inf, torch.inf).view(-1, 2).amax(dim=1).clamp(min=_TINY)
    largest = _over_shards(largest, weights, dist.ReduceOp.MAX)
    totals, scales = [], []
    for shard, weight, top in zip(shards, weights, largest, strict=True):
        scales.append(scale := 2.0 ** (_bits_for(weight.numel()) // 2) / top)
        chunks = shard.flatten().split(_CHUNK_ON_CPU if shard.is_cpu else _CHUNK_ELSEWHERE)
        first, *others = ((chunk * scale).square_().round_().long().sum() for chunk in chunks)
        totals.append(sum(others, first))
    sums = _over_shards(torch.stack(totals), weights, dist.ReduceOp.SUM)
    return torch.where(largest.isinf(), torch.inf, sums.double() / torch.stack(scales).double().square())


def sum_along(shard: Tensor, weight: Tensor, dim: int) -> Tensor:
    """The sum of finite terms that are not negative along one dimension of `weight`, which is kept."""
    largest = shard.amax(dim, keepdim=True) if shard.numel() else shard.sum(dim, keepdim=True)
    largest = all_reduce_shards(largest.clamp(min=_TINY), weight, [dim], dist.ReduceOp.MAX)
    scale = 2.0 ** _bits_for(weight.shape[dim])
    sums = all_reduce_shards((shard / largest).mul_(scale).round_().long().sum(dim, keepdim=True), weight, [dim])
    return (sums.double() / scale * largest).to(shard.dtype)


def _bits_for(terms: int) -> int:
    return 62 - terms.bit_length()


def _over_shards(values: Tensor, weights: Sequence[Tensor], op: Any) -> Tensor:
    """Reduce each weight's value over its shards. Weights that are sharded alike share one all-reduce."""
    alike: dict[Any, list[int]] = {}
    for index, weight in enumerate(weights):
        axes = axes_splitting(weight, range(weight.ndim))
        alike.setdefault((weight.device_mesh, *axes) if axes else None, []).append(index)  # type: ignore[attr-defined]
    results = list(values)
    for indices in alike.values():
        weight, local = weights[indices[0]], torch.stack([results[index] for index in indices])
        for index, value in zip(indices, all_reduce_shards(local, weight, range(weight.ndim), op), strict=True):
            results[index] = value
    return torch.stack(results)
