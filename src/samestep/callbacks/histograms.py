"""Histograms of whole weights and gradients, from the parts that the ranks hold.

All ranks count into the same fixed buckets, so the counts can be added, and no tensor is gathered.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.callbacks.base import Callback, State
from samestep.distributed import World, local_part

_SIDE = [1e-12 * 1.1**power for power in range(484)]  # up to 1e8, and spaced as TensorBoard's own
_LIMITS = [*(-limit for limit in reversed(_SIDE)), 0.0, *_SIDE, torch.finfo(torch.float32).max]
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Histogram:
    """Of the finite numbers."""

    limits: list[float]  # each bucket's largest value
    counts: list[int]
    least: float
    most: float
    sum: float
    sum_of_squares: float


@dataclass
class Histograms(Callback):
    """Of the weights that train, as the step found them, and of their gradients before clipping."""

    world: World
    weights: Callable[[], Mapping[str, Tensor]]  # under their names in a checkpoint
    loss_scale: Callable[[], Tensor]
    write: Callable[[int, dict[str, Histogram]], None]
    due: bool = False  # in the step under way

    def on_before_update(self, state: State, gradients: Mapping[str, Tensor]) -> None:
        if self.due:
            stored = self.weights()
            weights = {f"weights/{name}": stored[key] for name in gradients if (key := f"model/{name}") in stored}
            named = {f"gradients/{name}": gradient for name, gradient in gradients.items()}
            found = histograms(weights, self.world) | histograms(named, self.world, self.loss_scale().item())
            self.write(state.step + 1, found)


@torch.no_grad()
def histograms(tensors: Mapping[str, Tensor], world: World, divisor: float = 1.0) -> dict[str, Histogram]:
    """Every rank calls it, with the tensors that it has a part or a copy of."""
    # Several pipeline stages may have one weight. The first of them counts it.
    holders = {
        name: int(tensor.device_mesh.mesh.min()) if isinstance(tensor, DTensor) else world.rank
        for name, tensor in tensors.items()
    }
    everyones = world.gather(holders)
    counting = world.on_rank0(lambda: {name: at for each in reversed(everyones) for name, at in each.items()})
    sums = torch.zeros(len(counting), len(_LIMITS) + 2, dtype=torch.float64)
    ends = torch.full((len(counting), 2), -math.inf, dtype=torch.float64)
    for row, (name, holder) in enumerate(counting.items()):
        if holders.get(name) == holder and _is_first_copy(tensors[name]):
            _count(local_part(tensors[name].detach()), divisor, sums[row], ends[row])
    largest = world.all_reduce_max_float(ends.flatten().tolist())
    found = {}
    for row, (name, (*counts, total, squares)) in enumerate(
        zip(counting, world.all_reduce_sum(sums).tolist(), strict=True)
    ):
        if used := [at for at, count in enumerate(counts) if count]:
            span = slice(max(0, used[0] - 1), used[-1] + 1)  # an empty bucket gives the first one its lower edge
            least, most = -largest[2 * row], largest[2 * row + 1]
            found[name] = Histogram(_LIMITS[span], [round(n) for n in counts[span]], least, most, total, squares)
    return found


def _is_first_copy(tensor: Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return True
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return all(at == 0 for placement, at in places if placement.is_replicate())


def _count(part: Tensor, divisor: float, sums: Tensor, ends: Tensor) -> None:
    limits = torch.tensor(_LIMITS, dtype=torch.float32, device=part.device)
    wide = torch.float32 if part.device.type == "mps" else torch.float64
    for chunk in part.reshape(-1).split(_CHUNK):
        values = chunk.float() / divisor
        if (values := values[values.isfinite()]).numel():
            sums[:-2] += torch.bucketize(values, limits).bincount(minlength=len(_LIMITS)).cpu()
            sums[-2:] += torch.stack([values.to(wide).sum(), values.to(wide).square().sum()]).cpu()
            torch.maximum(ends, torch.stack([-values.min(), values.max()]).cpu().double(), out=ends)
