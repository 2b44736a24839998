"""One update of the master weights. Whether it is clipped or skipped is decided on the device."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.config import schema
from samestep.distributed import local_part
from samestep.errors import first_line
from samestep.null_gpu import read_or_assume
from samestep.optim.kinds import rules_for
from samestep.optim.norm import Norm, total_norm
from samestep.optim.scaler import LossScaler
from samestep.optim.spikes import Spikes
from samestep.optim.update import Group, Step

log = logging.getLogger(__name__)

_TRIAL_SIZE = 1 << 20  # the compiler tunes a kernel for the first size that it sees


@dataclass(frozen=True)
class Roles:
    """What only the model and the config's patterns can tell about the weights, by name."""

    matrices: Collection[str] = ()  # see Group
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    weight_decays: Mapping[str, float] = field(default_factory=dict)


class Optimizer:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        settings: schema.Optimizer,
        scaler: LossScaler,
        fused: bool,
        norm: Norm = total_norm,
        roles: Roles | None = None,
        dtype: torch.dtype = torch.float32,
        copies: Mapping[str, Tensor] | None = None,
    ) -> None:
        """With `copies`, the update itself keeps these working copies of the weights current."""
        self.scaler, self._norm, roles = scaler, norm, roles or Roles()
        self.before_update: Callable[[Mapping[str, Tensor]], None] = lambda gradients: None
        self.after_update: Callable[[], None] = lambda: None
        self.clip, self._full_targets = settings.clip, settings.lr_at_targets
        self._spikes = Spikes(settings.skip_spikes, scaler.scale.device) if settings.skip_spikes else None
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        alike: dict[tuple[float, float], dict[str, nn.Parameter]] = {}
        for name, weight in self._weights.items():
            decay = roles.weight_decays.get(name, settings.weight_decay if weight.ndim >= 2 else 0.0)
            alike.setdefault((roles.lr_factors.get(name, 1.0), decay), {})[name] = weight
        self._rules = [
            (rule, factor)
            for (factor, decay), members in alike.items()
            for rule in rules_for(Group(members, decay, settings, roles.matrices, fused, dtype, copies or {}))
        ]

    @torch.no_grad()
    def step(self, lr: float, targets: Tensor | None = None) -> dict[str, Tensor]:
        """Update, unless the gradient is a spike or not finite, and clear it. Returns figures for the record.

        `targets` counts the whole step's target tokens.
        """
        divisor = self.scaler.scale
        gradients = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        self.before_update(gradients)
        nothing = not gradients and self._norm is total_norm  # a pipeline's norm is asked in any case
        norm = torch.zeros_like(divisor) if nothing else self._norm(gradients).to(divisor.device) / divisor
        figures = {"grad_norm": norm}
        void = overflowed = ~norm.isfinite()
        if self._spikes is not None:
            figures["spike"] = self._spikes.judge(norm)
            void = overflowed | figures["spike"]
        if self.clip is not None:
            divisor = divisor * ((norm + 1e-6) / self.clip).clamp(min=1.0)
        rate: float | Tensor = lr
        if self._full_targets is not None and targets is not None:
            rate = figures["lr"] = lr * (targets.to(norm) / self._full_targets).sqrt()

        parts = {name: local_part(gradient) for name, gradient in gradients.items()}
        for rule, factor in self._rules:
            rule.update(parts, Step(rate * factor, divisor, void))
        for weight in self._weights.values():
            weight.grad = None
        self.scaler.update(overflowed)
        self.after_update()
        return figures

    def tensors(self) -> dict[str, Tensor]:
        """The live state under global names: saving reads them, and loading writes into them."""
        state = {f"optimizer/{key}": tensor for rule, _ in self._rules for key, tensor in rule.state.items()}
        return state | self.scaler.tensors() | (self._spikes.tensors() if self._spikes else {})


def fused_kernel_works(settings: schema.Optimizer, device: torch.device) -> bool:
    """Whether it agrees with the plain one, over a clipped step and a void one."""
    return _agrees("the fused optimizer", partial(_two_steps, settings, device, 64), fused=True)


def casting_kernel_works(settings: schema.Optimizer, device: torch.device, dtype: torch.dtype) -> bool:
    """The same for the kernel that writes the working copies too. This compiles it."""
    return _agrees("the update that casts", partial(_two_steps, settings, device, _TRIAL_SIZE), copy_as=dtype)


def _agrees(what: str, steps: Callable[..., Tensor], **way: Any) -> bool:
    try:
        if read_or_assume(torch.allclose(steps(**way), steps(), rtol=1e-3, atol=1e-6), True):
            return True
        reason = "it disagrees with the plain one"
    except RuntimeError as error:
        reason = first_line(error)
    log.warning("Not using %s: %s", what, reason)
    return False


def _two_steps(
    settings: schema.Optimizer, device: torch.device, size: int, fused: bool = False, copy_as: torch.dtype | None = None
) -> Tensor:
    """How far they move a weight."""
    start = torch.linspace(-1, 1, size, device=device).view(8, -1)
    weight = nn.Parameter(start.clone())
    copies = {"weight": start.to(copy_as)} if copy_as else {}
    optimizer = Optimizer({"weight": weight}, settings, LossScaler(device, enabled=True), fused, copies=copies)
    for scale in (1e4, torch.inf):
        weight.grad = (start + start.sign()) * scale  # clear of zero, where Adam magnifies rounding
        optimizer.step(lr=0.1, targets=start.new_full((), settings.lr_at_targets or 1))
    if copy_as and not read_or_assume(torch.equal(copies["weight"], weight.to(copy_as)), True):
        raise RuntimeError("its working copy is not the rounded weight")
    return weight.detach() - start
