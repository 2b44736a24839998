"""Adafactor as torch.optim.Adafactor defines it. That class reads norms on the host, and sees only one shard.

A matrix's second moment is factored into row and column means, and there is no first moment, so the state is tiny.
A sharded weight costs up to four small all-reduces per step, for those means and for two root mean squares.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from samestep.distributed import local_part
from samestep.optim import exact
from samestep.optim.shards import all_reduce_shards, reduced_zeros
from samestep.optim.update import ParamGroup, StepArgs

_EPS = torch.finfo(torch.float32).eps
_MIN_WEIGHT_RMS = 1e-3  # lets a weight that starts at zero move


class Adafactor:
    def __init__(self, group: ParamGroup) -> None:
        self._weights, self._decay, self._bitwise = group.weights, group.weight_decay, group.bitwise
        self.state: dict[str, Tensor] = {}
        for name, weight in group.weights.items():
            self.state[f"{name}/adafactor_step"] = local_part(weight.detach()).new_zeros(())
            if weight.ndim < 2:
                self.state[f"{name}/variance"] = torch.zeros_like(weight)
            else:
                self.state[f"{name}/row_var"] = reduced_zeros(weight, -1)
                self.state[f"{name}/col_var"] = reduced_zeros(weight, -2)

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        active = (~step.skip).float()
        lr = active * step.lr
        for name, weight in self._weights.items():
            if name not in gradients:
                continue
            shard, gradient = local_part(weight.detach()), step.scaled(gradients[name])
            count = self.state[f"{name}/adafactor_step"].add_(active).clamp(min=1)
            variance = self._variance(name, gradient.square(), active * count**-0.8)
            update = gradient.mul_(variance.clamp(min=_EPS**2).rsqrt_())
            weight_rms, update_rms = (self._sums_of_squares([shard, update], weight) / weight.numel()).sqrt()
            size = torch.minimum(lr, count.rsqrt()) * weight_rms.clamp(min=_MIN_WEIGHT_RMS) / update_rms.clamp(min=1)
            shard.mul_(1 - lr * self._decay).addcmul_(update, size, value=-1)

    def _sums_of_squares(self, shards: list[Tensor], weight: Tensor) -> Tensor:
        if self._bitwise:
            return exact.sums_of_squares(shards, [weight] * len(shards)).float()
        return all_reduce_shards(torch.stack([shard.square().sum() for shard in shards]), weight, range(weight.ndim))

    def _variance(self, name: str, squares: Tensor, blend: Tensor) -> Tensor:
        weight = self._weights[name]
        if weight.ndim < 2:
            return local_part(self.state[f"{name}/variance"]).lerp_(squares, blend)

        def mean(shard: Tensor, dim: int) -> Tensor:
            if self._bitwise:
                return exact.sum_along(shard, weight, dim) / weight.shape[dim]
            return all_reduce_shards(shard.sum(dim, keepdim=True), weight, [dim]) / weight.shape[dim]

        rows = local_part(self.state[f"{name}/row_var"]).lerp_(mean(squares, -1), blend)
        columns = local_part(self.state[f"{name}/col_var"]).lerp_(mean(squares, -2), blend)
        return rows / mean(rows, -2).clamp(min=_EPS) * columns
