"""A registered torch optimizer, run on each rank's parts of the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.distributed import local_part
from samestep.errors import InputError
from samestep.optim.update import Group, Step

_TRIAL_SHAPE = (3, 5)


class TorchOptimizerAdapter:
    """torch makes state at a weight's first step, and a checkpoint needs it beforehand. A trial shows what it is."""

    def __init__(self, make: Callable[..., torch.optim.Optimizer], group: Group) -> None:
        self._parts = {name: local_part(weight.detach()) for name, weight in group.weights.items()}
        self._inner = make(list(self._parts.values()), lr=1.0, weight_decay=group.weight_decay)
        self._slots = _slots(make, next(iter(self._parts.values())).device, group.settings.kind)
        self.state: dict[str, Tensor] = {}
        for name, weight in group.weights.items():
            self.state[f"{name}/started"] = torch.zeros((), dtype=torch.bool, device="cpu")
            for slot, like in self._slots.items():
                if not isinstance(like, Tensor):
                    room = torch.zeros((), dtype=torch.float64, device="cpu")
                else:
                    room = torch.zeros_like(weight if like.shape == _TRIAL_SHAPE else like, dtype=like.dtype)
                self.state[f"{name}/{slot}"] = room

    def update(self, gradients: Mapping[str, Tensor], step: Step) -> None:
        used = {name: part for name, part in self._parts.items() if name in gradients}
        if not used or step.void:
            return
        for name, part in used.items():
            part.grad = gradients[name].div_(step.divisor)
            for slot, like in self._slots.items() if self.state[f"{name}/started"] else ():
                kept = local_part(self.state[f"{name}/{slot}"])
                self._inner.state[part][slot] = kept if isinstance(like, Tensor) else type(like)(kept.item())
        for group in self._inner.param_groups:
            group["lr"] = float(step.lr)
        self._inner.step()
        self._inner.zero_grad()
        for name, part in used.items():
            self.state[f"{name}/started"].fill_(True)
            for slot in self._slots:
                kept, now = local_part(self.state[f"{name}/{slot}"]), self._inner.state[part][slot]
                kept.copy_(now) if isinstance(now, Tensor) else kept.fill_(now)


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
