"""The global gradient norm. It costs one scalar all-reduce per sharded mesh axis and layout, and one for a pipeline."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.distributed import local_part

#: Maps this rank's gradients by name to the norm of the full model's gradient. It is a collective call.
Norm = Callable[[Mapping[str, Tensor]], Tensor]


def total_norm(gradients: Mapping[str, Tensor]) -> Tensor:
    by_layout: dict[Any, list[Tensor]] = {}
    for gradient in gradients.values():
        layout = (gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else (None, ())
        by_layout.setdefault(layout, []).append(local_part(gradient))
    squares = []
    for (mesh, placements), shards in by_layout.items():
        squares.append(_sum_of_squares(shards))
        for axis, placement in enumerate(placements):
            if placement.is_shard() and mesh.size(axis) > 1:  # replicas hold the same numbers
                dist.all_reduce(squares[-1], group=mesh.get_group(axis))
    return torch.stack(squares).sum().sqrt().float()


def norm_over_stages(
    norm_of_stage: Norm,
    counted_elsewhere: Collection[str],
    sum_over_stages: Callable[[Tensor], Tensor],
    device: torch.device | str,
    gradients: Mapping[str, Tensor],
) -> Tensor:
    """The norm for a pipeline. A weight that several stages hold is counted on only one of them."""
    counted = {name: gradient for name, gradient in gradients.items() if name not in counted_elsewhere}
    norm = norm_of_stage(counted) if counted else torch.zeros((), device=device)
    return sum_over_stages(norm.double().square()).sqrt().float()


def _sum_of_squares(shards: list[Tensor]) -> Tensor:
    if shards[0].device.type != "cpu":
        return torch.nn.utils.get_total_norm(shards).square()
    # A CPU accumulates a norm sequentially in fp32, which loses three digits on an embedding and would make the
    # result depend on the sharding. Rows are short enough to be accurate.
    rows = [torch.linalg.vector_norm(shard, dim=-1).flatten() for shard in shards]
    return torch.cat(rows).double().square().sum()
