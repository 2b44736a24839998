"""The optimizer step on the master weights. Clipping and skipping are decided on the device, without a host wait."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from samestep.config import schema
from samestep.distributed import local_part
from samestep.errors import InputError, first_line
from samestep.null_gpu import read_or_assume
from samestep.optim.exact import exact_norm
from samestep.optim.kinds import updates_for
from samestep.optim.norm import Norm, total_norm
from samestep.optim.rounding import TemporaryMasters
from samestep.optim.scaler import LossScaler
from samestep.optim.spikes import SpikeDetector
from samestep.optim.update import ParamGroup, StepArgs

log = logging.getLogger(__name__)

_TRIAL_SIZE = 1 << 20  # the compiler tunes a kernel for the first size that it sees
_SLICES, _SLICE_LENGTH = 96, 7  # shorter than any vector register


@dataclass(frozen=True)
class Roles:
    """Per-weight settings, by name, that come from the model's structure and the config's patterns."""

    matrices: Collection[str] = ()  # see ParamGroup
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
        rounding_seed: int | None = None,
        bitwise: bool = False,
    ) -> None:
        """If `copies` is given, the update also writes these half-precision working copies of the weights.

        With a `rounding_seed`, the weights are in bf16 and their updates are rounded stochastically.
        """
        self.scaler, self._norm, roles = scaler, norm, roles or Roles()
        self.before_update: Callable[[Mapping[str, Tensor]], None] = lambda gradients: None
        self.after_update: Callable[[], None] = lambda: None
        self.clip, self._full_targets = settings.clip, settings.lr_at_targets
        self._spikes = SpikeDetector(settings.skip_spikes, scaler.scale.device) if settings.skip_spikes else None
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        groups: dict[tuple[float, float], dict[str, nn.Parameter]] = {}
        self._masters = None if rounding_seed is None else TemporaryMasters(self._weights, rounding_seed)
        for name, weight in (self._masters.masters if self._masters else self._weights).items():
            decay = roles.weight_decays.get(name, settings.weight_decay if weight.ndim >= 2 else 0.0)
            groups.setdefault((roles.lr_factors.get(name, 1.0), decay), {})[name] = weight
        self._updates = [
            (update, factor)
            for (factor, decay), members in groups.items()
            for update in updates_for(
                ParamGroup(members, decay, settings, roles.matrices, fused, dtype, copies or {}, bitwise)
            )
        ]

    @torch.no_grad()
    def step(self, lr: float, targets: Tensor | None = None, number: int = 0) -> dict[str, Tensor]:
        """Updates the weights unless the gradient is a spike or not finite, clears it, and returns metrics.

        `targets` is the number of target tokens in the whole step, and `number` is the step's number in the run.
        """
        divisor = self.scaler.scale
        gradients = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        self.before_update(gradients)
        # A pipeline's norm is a collective, which every stage must join.
        no_gradients = not gradients and self._norm in (total_norm, exact_norm)
        norm = torch.zeros_like(divisor) if no_gradients else self._norm(gradients).to(divisor.device) / divisor
        metrics = {"grad_norm": norm}
        skip = overflowed = ~norm.isfinite()
        if self._spikes is not None:
            metrics["spike"] = self._spikes.is_spike(norm)
            skip = overflowed | metrics["spike"]
        if self.clip is not None:
            divisor = divisor * ((norm + 1e-6) / self.clip).clamp(min=1.0)
        step_lr: float | Tensor = lr
        if self._full_targets is not None and targets is not None:
            step_lr = metrics["lr"] = lr * (targets.to(norm) / self._full_targets).sqrt()

        gradients = dict(gradients)  # the loop frees the gradients as it goes, and a callback may have kept the dict
        for bucket in self._masters.buckets if self._masters else [list(gradients)]:
            shards = {name: local_part(gradients.pop(name)) for name in bucket if name in gradients}
            with self._masters.updating(list(shards), number) if self._masters else nullcontext():
                for update, factor in self._updates:
                    update.update(shards, StepArgs(step_lr * factor, divisor, skip))
            for name in shards:
                self._weights[name].grad = None
        self.scaler.update(overflowed)
        self.after_update()
        return metrics

    def tensors(self) -> dict[str, Tensor]:
        """Returns the live state by global name. Saving reads these tensors, and loading writes into them."""
        state = {f"optimizer/{key}": tensor for update, _ in self._updates for key, tensor in update.state.items()}
        return state | self.scaler.tensors() | (self._spikes.tensors() if self._spikes else {})


def fused_kernel_works(settings: schema.Optimizer, device: torch.device) -> bool:
    """Whether the fused kernel agrees with the unfused one, over a clipped step and a skipped step."""
    return _agrees("the fused optimizer", partial(_two_steps, settings, device, 64), fused=True)


def fuses_bitwise(settings: schema.Optimizer, device: torch.device) -> bool:
    """Whether a bitwise run can take the fused kernel. Raises if it cannot take the unfused one either.

    A kernel may round an element differently at the end of a shard, or in a shard that is not aligned.
    """
    if settings.kind not in ("adam", "sgd"):  # the others are built from the operators of AdamW
        settings = schema.Optimizer()
    if fused_kernel_works(settings, device) and _same_in_slices(settings, device, fused=True):
        return True
    if not _same_in_slices(settings, device, fused=False):
        raise InputError("train.bitwise is not possible on this device, whose update depends on a weight's shards")
    return False


def _same_in_slices(settings: schema.Optimizer, device: torch.device, fused: bool) -> bool:
    start, *gradients = torch.randn(4, _SLICES * _SLICE_LENGTH, generator=torch.Generator().manual_seed(0)).to(device)

    def update(length: int) -> Tensor:
        weights = {str(index): nn.Parameter(part[None]) for index, part in enumerate(start.clone().split(length))}
        group = ParamGroup(weights, 0.1, settings, (), fused, torch.float32, bitwise=True)
        updates, divisor = updates_for(group), start.new_full((), 1.7)
        for gradient, each in product(gradients, updates):
            shards = dict(zip(weights, gradient.clone()[None].split(length, dim=1), strict=True))
            each.update(shards, StepArgs(0.3, divisor, divisor < 0))
        return torch.cat(list(weights.values()), dim=1)

    return read_or_assume(torch.equal(update(_SLICE_LENGTH), update(len(start))), True)


def casting_kernel_works(settings: schema.Optimizer, device: torch.device, dtype: torch.dtype) -> bool:
    """Compiles the kernel that also writes the working copies, and checks it like `fused_kernel_works`."""
    return _agrees("the update that casts", partial(_two_steps, settings, device, _TRIAL_SIZE), copy_as=dtype)


def _agrees(kernel: str, steps: Callable[..., Tensor], **options: Any) -> bool:
    try:
        if read_or_assume(torch.allclose(steps(**options), steps(), rtol=1e-3, atol=1e-6), True):
            return True
        reason = "it disagrees with the plain one"
    except RuntimeError as error:
        reason = first_line(error)
    log.warning("Not using %s: %s", kernel, reason)
    return False


def _two_steps(
    settings: schema.Optimizer, device: torch.device, size: int, fused: bool = False, copy_as: torch.dtype | None = None
) -> Tensor:
    """Returns the change of a test weight over a clipped step and a skipped step."""
    start = torch.linspace(-1, 1, size, device=device).view(8, -1)
    weight = nn.Parameter(start.clone())
    copies = {"weight": start.to(copy_as)} if copy_as else {}
    optimizer = Optimizer({"weight": weight}, settings, LossScaler(device, enabled=True), fused, copies=copies)
    for scale in (1e4, torch.inf):
        weight.grad = (start + start.sign()) * scale  # away from zero, where Adam magnifies rounding
        optimizer.step(lr=0.1, targets=start.new_full((), settings.lr_at_targets or 1))
    if copy_as and not read_or_assume(torch.equal(copies["weight"], weight.to(copy_as)), True):
        raise RuntimeError("its working copy is not the rounded weight")
    return weight.detach() - start
