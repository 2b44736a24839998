"""Histograms of the full weights and gradients, computed from the ranks' shards.

All ranks use the same fixed buckets, so their counts can be summed and no tensor is gathered.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.callbacks.base import Callback, State
from samestep.distributed import World, local_part

_POSITIVE_LIMITS = [1e-12 * 1.1**power for power in range(484)]  # Up to 1e8, with TensorBoard's spacing.
_LIMITS = [*(-limit for limit in reversed(_POSITIVE_LIMITS)), 0.0, *_POSITIVE_LIMITS, torch.finfo(torch.float32).max]
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Histogram:
    """A histogram of a tensor's finite values."""

    limits: list[float]  # each bucket's largest value
    counts: list[int]
    min: float
    max: float
    sum: float
    sum_of_squares: float

    def in_bins(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The counts and edges of bins of equal width. A bucket's values are taken to be spread evenly over it."""
        edges = np.histogram_bin_edges([self.min, self.max], count)
        if self.min == self.max:
            return np.histogram([self.min], edges, weights=[sum(self.counts)])
        below = np.interp(edges, np.clip(self.limits, self.min, self.max), np.cumsum(self.counts)).round()
        below[0], below[-1] = 0, sum(self.counts)
        return np.diff(below).astype(np.int64), edges


@dataclass
class Histograms(Callback):
    """Covers the trainable weights before the update, and their gradients before clipping."""

    world: World
    weights: Callable[[], Mapping[str, Tensor]]  # under their names in a checkpoint
    loss_scale: Callable[[], Tensor]
    write: Callable[[int, dict[str, Histogram]], None]
    due: bool = False  # for the current step

    def on_before_update(self, state: State, gradients: Mapping[str, Tensor]) -> None:
        if self.due:
            stored = self.weights()
            weights = {f"weights/{name}": stored[key] for name in gradients if (key := f"model/{name}") in stored}
            named = {f"gradients/{name}": gradient for name, gradient in gradients.items()}
            result = histograms(weights, self.world) | histograms(named, self.world, self.loss_scale().item())
            self.write(state.step + 1, result)


@torch.no_grad()
def histograms(tensors: Mapping[str, Tensor], world: World, divisor: float = 1.0) -> dict[str, Histogram]:
    """A collective. Each rank passes the tensors of which it holds a shard or a replica."""
    # Several pipeline stages may hold a tied weight. Only the first of them counts it.
    holders = {
        name: int(tensor.device_mesh.mesh.min()) if isinstance(tensor, DTensor) else world.rank
        for name, tensor in tensors.items()
    }
    all_holders = world.gather(holders)
    owners = world.on_rank0(lambda: dict(ChainMap(*all_holders)))
    sums = torch.zeros(len(owners), len(_LIMITS) + 2, dtype=torch.float64)
    extremes = torch.full((len(owners), 2), -math.inf, dtype=torch.float64)
    for row, (name, holder) in enumerate(owners.items()):
        if holders.get(name) == holder and _is_first_copy(tensors[name]):
            _accumulate(local_part(tensors[name].detach()), divisor, sums[row], extremes[row])
    largest = world.all_reduce_max_float(extremes.flatten().tolist())
    rows, result = world.all_reduce_sum(sums).tolist(), {}
    for row, (name, (*counts, total, squares)) in enumerate(zip(owners, rows, strict=True)):
        if used := [index for index, count in enumerate(counts) if count]:
            span = slice(max(0, used[0] - 1), used[-1] + 1)  # an empty bucket gives the first one its lower edge
            low, high = -largest[2 * row], largest[2 * row + 1]
            result[name] = Histogram(_LIMITS[span], [round(n) for n in counts[span]], low, high, total, squares)
    return result


def _is_first_copy(tensor: Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return True
    coordinates = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return all(index == 0 for placement, index in coordinates if placement.is_replicate())


def _accumulate(part: Tensor, divisor: float, sums: Tensor, extremes: Tensor) -> None:
    limits = torch.tensor(_LIMITS, dtype=torch.float32, device=part.device)
    sum_dtype = torch.float32 if part.device.type == "mps" else torch.float64
    for chunk in part.reshape(-1).split(_CHUNK):
        values = chunk.float() / divisor
        if (values := values[values.isfinite()]).numel():
            sums[:-2] += torch.bucketize(values, limits).bincount(minlength=len(_LIMITS)).cpu()
            sums[-2:] += torch.stack([values.to(sum_dtype).sum(), values.to(sum_dtype).square().sum()]).cpu()
            torch.maximum(extremes, torch.stack([-values.min(), values.max()]).cpu().double(), out=extremes)
