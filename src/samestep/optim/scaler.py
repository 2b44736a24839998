"""Dynamic loss scaling for fp16, on the device. torch's GradScaler reads its flag on the host and ignores sharding.

The loss is a mean, so each term's gradient is the scale divided by the number of terms. A fixed initial scale would
underflow in large steps or overflow in small ones, so the initial scale is proportional to that number.
"""

import torch
from torch import Tensor

_MIN_FIRST_SCALE, _MAX_FIRST_SCALE = 2.0**12, 2.0**32
_FIRST_SCALE_PER_TERM = 2.0  # at 32,768 target tokens this gives GradScaler's 65,536
_GROW_AFTER_STEPS = 1000
_LOW_SCALE_PER_TERM, _GROW_WHEN_LOW_AFTER_STEPS = 0.25, 100


class LossScaler:
    """Halves the scale after an overflow, and doubles it after many steps without one. If disabled, it is 1."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._enabled = enabled
        self.scale = torch.full((), _MIN_FIRST_SCALE if enabled else 1.0, device=device)
        self._good_steps = torch.full((), -1, dtype=torch.int32, device=device)  # negative until the first update
        self._count = torch.zeros((), device=device)

    def scale_for(self, count: Tensor | float) -> Tensor:
        """Returns the scale for a step whose loss is divided by `count`. Call it before the step's backward passes."""
        if self._enabled:
            if isinstance(count, Tensor):
                self._count.copy_(count)
            else:
                self._count.fill_(count)
            first_scale = (_FIRST_SCALE_PER_TERM * self._count).clamp(_MIN_FIRST_SCALE, _MAX_FIRST_SCALE)
            self.scale.copy_(torch.where(self._good_steps < 0, first_scale.log2().ceil().exp2(), self.scale))
        return self.scale

    def update(self, overflowed: Tensor) -> None:
        if self._enabled:
            self._good_steps.clamp_(min=0).add_(1).mul_(~overflowed)
            is_low = self.scale < _LOW_SCALE_PER_TERM * self._count
            grow = self._good_steps >= torch.where(is_low, _GROW_WHEN_LOW_AFTER_STEPS, _GROW_AFTER_STEPS)
            self.scale.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0)))
            self._good_steps.mul_(~grow)

    def tensors(self) -> dict[str, Tensor]:
        return {"scaler/scale": self.scale, "scaler/good_steps": self._good_steps} if self._enabled else {}
