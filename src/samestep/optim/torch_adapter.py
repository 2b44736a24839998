"""Runs a registered torch optimizer on each rank's shards. Deciding whether to skip a step waits for the device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.distributed import local_part
from samestep.errors import InputError
from samestep.optim.update import ParamGroup, StepArgs

_TRIAL_SHAPE = (3, 5)


class TorchOptimizerAdapter:
    """torch creates state lazily, but loading a checkpoint needs it up front, so a trial step reveals its form."""

    def __init__(self, make: Callable[..., torch.optim.Optimizer], group: ParamGroup) -> None:
        self._shards = {name: local_part(weight.detach()) for name, weight in group.weights.items()}
        self._inner = make(list(self._shards.values()), lr=1.0, weight_decay=group.weight_decay)
        self._slots = _slots(make, next(iter(self._shards.values())).device, group.settings.kind)
        self.state: dict[str, Tensor] = {}
        for name, weight in group.weights.items():
            self.state[f"{name}/started"] = torch.zeros((), dtype=torch.bool, device="cpu")
            for slot, example in self._slots.items():
                if not isinstance(example, Tensor):
                    example = torch.zeros((), dtype=torch.float64, device="cpu")
                like = weight if example.shape == _TRIAL_SHAPE else example
                self.state[f"{name}/{slot}"] = torch.zeros_like(like, dtype=example.dtype)

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        used = {name: shard for name, shard in self._shards.items() if name in gradients}
        if not used or step.skip:
            return
        for name, shard in used.items():
            shard.grad = gradients[name].div_(step.divisor)
            for slot, example in self._slots.items() if self.state[f"{name}/started"] else ():
                stored = local_part(self.state[f"{name}/{slot}"])
                self._inner.state[shard][slot] = stored if isinstance(example, Tensor) else type(example)(stored.item())
        for group in self._inner.param_groups:
            group["lr"] = float(step.lr)
        self._inner.step()
        self._inner.zero_grad()
        for name, shard in used.items():
            self.state[f"{name}/started"].fill_(True)
            for slot in self._slots:
                stored, value = local_part(self.state[f"{name}/{slot}"]), self._inner.state[shard][slot]
                stored.copy_(value) if isinstance(value, Tensor) else stored.fill_(value)


def _slots(make: Callable[..., torch.optim.Optimizer], device: torch.device, kind: str) -> dict[str, Any]:
    weight = torch.ones(_TRIAL_SHAPE, device=device)
    weight.grad = torch.ones_like(weight)
    trial = make([weight], lr=1.0, weight_decay=0.0)
    trial.step()
    slots = {slot: value for slot, value in trial.state[weight].items() if value is not None}
    for slot, value in slots.items():
        if not isinstance(value, int | float) and getattr(value, "shape", None) not in ((), (1,), _TRIAL_SHAPE):
            raise InputError(f"the optimizer {kind} keeps {slot}, which is neither one number nor one for each number")
    return slots
