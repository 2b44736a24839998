"""Adafactor as torch.optim.Adafactor defines it. That class reads norms on the host, and of one shard only.

A matrix's second moment is kept as a row and a column of means, and there is no first moment.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from samestep.distributed import local_part
from samestep.optim.shards import combine, reduced_zeros
from samestep.optim.update import Group, Step

_EPS = torch.finfo(torch.float32).eps
_SMALLEST_SCALE = 1e-3  # lets a weight that starts at zero move


class Adafactor:
    def __init__(self, group: Group) -> None:
        self._weights, self._decay = group.weights, group.weight_decay
        self.state: dict[str, Tensor] = {}
        for name, weight in group.weights.items():
            self.state[f"{name}/adafactor_step"] = local_part(weight.detach()).new_zeros(())
            if weight.ndim < 2:
                self.state[f"{name}/variance"] = torch.zeros_like(weight)
            else:
                self.state[f"{name}/row_var"] = reduced_zeros(weight, -1)
                self.state[f"{name}/col_var"] = reduced_zeros(weight, -2)

    def update(self, gradients: Mapping[str, Tensor], step: Step) -> None:
        live = (~step.void).float()
        lr = live * step.lr
        for name, weight in self._weights.items():
            if name not in gradients:
                continue
            part, gradient = local_part(weight.detach()), step.scaled(gradients[name])
            count = self.state[f"{name}/adafactor_step"].add_(live).clamp(min=1)
            variance = self._variance(name, gradient.square(), live * count**-0.8)
            change = gradient.mul_(variance.clamp(min=_EPS**2).rsqrt_())
            squares = torch.stack([part.square().sum(), change.square().sum()])
            scale, spread = (combine(squares, weight, range(weight.ndim)) / weight.numel()).sqrt()
            size = torch.minimum(lr, count.rsqrt()) * scale.clamp(min=_SMALLEST_SCALE) / spread.clamp(min=1)
            part.mul_(1 - lr * self._decay).addcmul_(change, size, value=-1)

    def _variance(self, name: str, squares: Tensor, share: Tensor) -> Tensor:
        weight = self._weights[name]
        if weight.ndim < 2:
            return local_part(self.state[f"{name}/variance"]).lerp_(squares, share)

        def mean(part: Tensor, dim: int) -> Tensor:
            return combine(part.sum(dim, keepdim=True), weight, [dim]) / weight.shape[dim]

        rows = local_part(self.state[f"{name}/row_var"]).lerp_(mean(squares, -1), share)
        columns = local_part(self.state[f"{name}/col_var"]).lerp_(mean(squares, -2), share)
        return rows / mean(rows, -2).clamp(min=_EPS) * columns
