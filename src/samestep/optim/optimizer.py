"""One update of the master weights.

The fused kernels take a divisor for the gradients and a flag that voids the step, both as device
tensors. So unscaling, clipping and skipping cost no pass of their own, and the host never waits.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.config import schema
from samestep.errors import first_line
from samestep.mesh import local_part
from samestep.optim.norm import total_norm
from samestep.optim.scaler import LossScaler

log = logging.getLogger(__name__)


class Optimizer:
    def __init__(
        self, weights: Mapping[str, nn.Parameter], settings: schema.Optimizer, scaler: LossScaler, fused: bool
    ) -> None:
        self.scaler = scaler
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self._clip, self._fused = settings.clip, fused
        self._inner = _build(list(self._weights.values()), settings, fused)

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Update, unless a gradient is not finite, and clear the gradients. Returns their norm before clipping."""
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        divisor = self.scaler.scale
        norm = total_norm(gradients) / divisor
        void = ~norm.isfinite()
        if self._clip is not None:
            divisor = divisor * ((norm + 1e-6) / self._clip).clamp(min=1.0)
        for group in self._inner.param_groups:
            group["lr"] = lr
        if self._fused:
            self._inner.grad_scale, self._inner.found_inf = divisor, void.float()
            self._inner.step()
        elif not void:
            for gradient in gradients:
                local_part(gradient).div_(divisor)
            self._inner.step()
        self.scaler.update(void)
        self._inner.zero_grad()
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """The live state under global names: saving reads them, and loading writes into them."""
        state = self._inner.state
        slots = {
            f"optimizer/{name}/{slot}": tensor
            for name, weight in self._weights.items()
            for slot, tensor in state[weight].items()
        }
        return slots | self.scaler.tensors()


def _build(weights: list[nn.Parameter], settings: schema.Optimizer, fused: bool) -> Any:
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    inner: Any
    if settings.kind == "sgd":
        inner = torch.optim.SGD(groups, lr=0.0, momentum=settings.momentum, fused=fused)
        slots = ["momentum_buffer"] if settings.momentum else []
    else:
        kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
        inner = kind(groups, lr=0.0, betas=settings.betas, eps=settings.eps, fused=fused)
        slots = ["exp_avg", "exp_avg_sq"]
    # torch makes its state during the first step. Made here, it can be loaded into without a dummy step.
    for weight in weights:
        inner.state[weight] = {slot: torch.zeros_like(weight) for slot in slots}
        if settings.kind != "sgd":
            inner.state[weight]["step"] = torch.zeros((), device=weight.device if fused else "cpu")
    return inner


def fused_kernel_works(settings: schema.Optimizer, device: torch.device) -> bool:
    """Whether it agrees with the plain one, over a clipped step and a void one."""

    def two_steps(fused: bool) -> Tensor:
        start = torch.linspace(-1, 1, 64, device=device).view(8, 8)
        weight = nn.Parameter(start.clone())
        optimizer = Optimizer({"weight": weight}, settings, LossScaler(device, enabled=True), fused)
        for size in (1e4, torch.inf):
            weight.grad = start.flip(0) * size
            optimizer.step(lr=0.1)
        return weight.detach() - start

    try:
        if torch.allclose(two_steps(fused=True), two_steps(fused=False), rtol=1e-3, atol=1e-6):
            return True
        reason = "it disagrees with the plain one"
    except RuntimeError as error:
        reason = first_line(error)
    log.warning("Not using the fused optimizer: %s", reason)
    return False
