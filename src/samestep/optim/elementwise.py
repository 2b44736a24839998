"""AdamW, Adam and SGD. They go number by number, so torch's optimizer gets each rank's parts as plain tensors.

The fused kernels take a divisor for the gradients and a flag that voids the step, both as device
tensors. So unscaling, clipping and skipping cost no pass of their own, and the host never waits.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.distributed import local_part
from samestep.optim.update import Group, Step


class Elementwise:
    def __init__(self, group: Group, kind: Any, slots: list[str], **options: Any) -> None:
        self._fused = group.fused
        self._parts = {name: local_part(weight.detach()) for name, weight in group.weights.items()}
        parts = [{"params": list(self._parts.values())}]
        self._inner = kind(parts, lr=0.0, weight_decay=group.weight_decay, fused=group.fused, **options)
        # torch makes its state during the first step. Made here, it can be loaded into without a dummy step.
        self.state: dict[str, Tensor] = {}
        for name, part in self._parts.items():
            for slot in slots:
                if slot == "step":
                    tensor = part.new_zeros((), device=None if group.fused else "cpu")
                else:
                    tensor = torch.zeros_like(group.weights[name])
                self.state[f"{name}/{slot}"] = tensor
                self._inner.state[part][slot] = local_part(tensor)

    def update(self, gradients: Mapping[str, Tensor], step: Step) -> None:
        used = [name for name in self._parts if name in gradients]
        if not used:
            return
        for name in used:
            self._parts[name].grad = gradients[name]
        self._inner.param_groups[0]["lr"] = step.lr if self._fused else float(step.lr)
        if self._fused:
            self._inner.grad_scale, self._inner.found_inf = step.divisor, step.void.float()
            self._inner.step()
        elif not step.void:
            torch._foreach_div_([gradients[name] for name in used], step.divisor)
            self._inner.step()
        self._inner.zero_grad()


def adam(group: Group, kind: Any = torch.optim.AdamW) -> Elementwise:
    settings = group.settings
    return Elementwise(group, kind, ["step", "exp_avg", "exp_avg_sq"], betas=settings.betas, eps=settings.eps)


def sgd(group: Group) -> Elementwise:
    momentum = group.settings.momentum_in_use
    return Elementwise(group, torch.optim.SGD, ["momentum_buffer"] if momentum else [], momentum=momentum)
