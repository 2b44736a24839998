"""Dynamic loss scaling for fp16. torch's GradScaler reads its flag on the host and knows no shards."""

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**12
_GROW_AFTER_STEPS = 1000


class LossScaler:
    """Halves after a step that overflowed, doubles after a stretch that did not. Off, it stays at 1."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._enabled = enabled
        self.scale = torch.full((), _FIRST_SCALE if enabled else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        if self._enabled:
            self._good_steps.add_(1).mul_(~overflowed)
            grow = self._good_steps == _GROW_AFTER_STEPS
            self.scale.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0)))
            self._good_steps.mul_(~grow)

    def tensors(self) -> dict[str, Tensor]:
        return {"scaler/scale": self.scale, "scaler/good_steps": self._good_steps} if self._enabled else {}
