"""AdamW, Adam and SGD. They are elementwise, so torch's optimizer runs on each rank's shards with no communication.

The fused kernels take a divisor for the gradients and a flag that skips the step, both as device tensors. So
unscaling, clipping and skipping need no extra pass over memory, and the host never waits for the device.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.distributed import local_part
from samestep.kernels.cpu_threads import all_threads
from samestep.optim.update import ParamGroup, StepArgs


class Elementwise:
    def __init__(self, group: ParamGroup, kind: Any, slots: list[str], **options: Any) -> None:
        self._fused = group.fused
        self._shards = {name: local_part(weight.detach()) for name, weight in group.weights.items()}
        param_groups = [{"params": list(self._shards.values())}]
        self._inner = kind(param_groups, lr=0.0, weight_decay=group.weight_decay, fused=group.fused, **options)
        # torch creates its state in the first step. Creating it here lets a checkpoint load without a dummy step.
        self.state: dict[str, Tensor] = {}
        for name, shard in self._shards.items():
            for slot in slots:
                if slot == "step":
                    tensor = shard.new_zeros((), device=None if group.fused else "cpu")
                else:
                    tensor = torch.zeros_like(group.weights[name])
                self.state[f"{name}/{slot}"] = tensor
                self._inner.state[shard][slot] = local_part(tensor)

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        used = [name for name in self._shards if name in gradients]
        if not used:
            return
        for name in used:
            self._shards[name].grad = gradients[name]
        self._inner.param_groups[0]["lr"] = step.lr if self._fused else float(step.lr)
        with all_threads():
            if self._fused:
                self._inner.grad_scale, self._inner.found_inf = step.divisor, step.skip.float()
                self._inner.step()
            elif not step.skip:
                torch._foreach_div_([gradients[name] for name in used], step.divisor)
                self._inner.step()
        self._inner.zero_grad()


def adam(group: ParamGroup, kind: Any = torch.optim.AdamW) -> Elementwise:
    settings = group.settings
    return Elementwise(group, kind, ["step", "exp_avg", "exp_avg_sq"], betas=settings.betas, eps=settings.eps)


def sgd(group: ParamGroup) -> Elementwise:
    momentum = group.settings.momentum_in_use
    return Elementwise(group, torch.optim.SGD, ["momentum_buffer"] if momentum else [], momentum=momentum)
