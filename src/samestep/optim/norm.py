"""The norm of all gradients together, wherever their parts live."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.distributed import local_part

#: This rank's gradients by name -> the norm of the whole model's. Every rank calls it.
Norm = Callable[[Mapping[str, Tensor]], Tensor]


def total_norm(gradients: Mapping[str, Tensor]) -> Tensor:
    by_layout: dict[Any, list[Tensor]] = {}
    for gradient in gradients.values():
        layout = (gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else (None, ())
        by_layout.setdefault(layout, []).append(local_part(gradient))
    squares = []
    for (mesh, placements), parts in by_layout.items():
        squares.append(_sum_of_squares(parts))
        for axis, placement in enumerate(placements):
            if placement.is_shard() and mesh.size(axis) > 1:  # replicas hold the same numbers
                dist.all_reduce(squares[-1], group=mesh.get_group(axis))
    return torch.stack(squares).sum().sqrt().float()


def norm_over_stages(
    counted_elsewhere: Collection[str],
    sum_over_stages: Callable[[Tensor], Tensor],
    device: torch.device | str,
    gradients: Mapping[str, Tensor],
) -> Tensor:
    """For a pipeline, where a stage holds some of the weights, and a few are on several stages."""
    own = {name: gradient for name, gradient in gradients.items() if name not in counted_elsewhere}
    norm = total_norm(own) if own else torch.zeros((), device=device)
    return sum_over_stages(norm.double().square()).sqrt().float()


def _sum_of_squares(parts: list[Tensor]) -> Tensor:
    if parts[0].device.type != "cpu":
        return torch.nn.utils.get_total_norm(parts).square()
    # A CPU adds up a norm from left to right in fp32, which loses three digits on an embedding
    # and so would depend on the sharding. Rows are short enough.
    rows = [torch.linalg.vector_norm(part, dim=-1).flatten() for part in parts]
    return torch.cat(rows).double().square().sum()
