"""Adam and AdamW for fp32 master weights that have half-precision working copies.

One compiled kernel per weight unscales, clips, updates and writes the working copy. That moves 30 bytes per parameter.
torch's fused kernel moves 32, since it writes the gradient back, and a separate cast moves 6 more.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from samestep.kernels.compiler import for_any_length
from samestep.optim.update import ParamGroup, StepArgs


class CastingAdam:
    """Its state matches that of `elementwise.adam`, so either can resume from the other's checkpoint."""

    def __init__(self, group: ParamGroup, decoupled: bool) -> None:
        self._group, self._decoupled = group, decoupled
        self.state: dict[str, Tensor] = {}
        self._operands: dict[str, list[Tensor]] = {}
        for name, weight in group.weights.items():
            steps, mean, square = weight.new_zeros(()), torch.zeros_like(weight), torch.zeros_like(weight)
            self.state |= {f"{name}/step": steps, f"{name}/exp_avg": mean, f"{name}/exp_avg_sq": square}
            self._operands[name] = [*map(_flat, (weight, group.copies[name], mean, square)), steps]

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        used = [name for name in self._operands if name in gradients]
        if not used:
            return
        settings, ones = self._group.settings, torch.ones_like(step.divisor)
        torch._foreach_add_([self.state[f"{name}/step"] for name in used], [ones * ~step.skip] * len(used))
        lr, decay = ones * step.lr, ones * self._group.weight_decay  # tensors, so that a new value does not recompile
        shared = step.divisor, step.skip, lr, decay, *settings.betas, settings.eps, self._decoupled
        for name in used:
            _compiled()(_flat(gradients[name].contiguous()), *self._operands[name], *shared)


def _flat(tensor: Tensor) -> Tensor:
    """Detaches the view, or the compiler would build a kernel for each shape of its base."""
    return tensor.view(-1).detach()


@cache
def _compiled() -> Callable[..., None]:
    return for_any_length(_update)


def _update(
    gradient: Tensor, weight: Tensor, copy: Tensor, mean: Tensor, square: Tensor, steps: Tensor,
    divisor: Tensor, skip: Tensor, lr: Tensor, decay: Tensor, beta1: float, beta2: float, eps: float, decoupled: bool,
) -> None:  # fmt: skip
    gradient = gradient / divisor if decoupled else gradient / divisor + decay * weight
    new_mean = mean + (1 - beta1) * (gradient - mean)
    new_square = beta2 * square + (1 - beta2) * gradient * gradient
    denominator = (new_square / _bias_correction(beta2, steps)).sqrt() + eps
    update = lr / _bias_correction(beta1, steps) * new_mean / denominator
    new_weight = torch.where(skip, weight, (weight * (1 - lr * decay) if decoupled else weight) - update)
    mean.copy_(torch.where(skip, mean, new_mean))
    square.copy_(torch.where(skip, square, new_square))
    weight.copy_(new_weight)
    copy.copy_(new_weight)


def _bias_correction(beta: float, steps: Tensor) -> Tensor | float:
    """Computes 1 - beta ** steps without losing digits in fp32."""
    return -torch.expm1(steps * math.log(beta)) if beta else 1.0
