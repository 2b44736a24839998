"""The optimizer and the rate that a config asks for."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from samestep.config import Config
from samestep.distributed import World, local_part
from samestep.engine.hardware import DTYPES
from samestep.errors import InputError
from samestep.models import lora
from samestep.models.architecture import Architecture
from samestep.models.patterns import matching
from samestep.models.structure import aliases, hidden_matrices, plain_name
from samestep.optim.kinds import CASTING
from samestep.optim.norm import Norm, total_norm
from samestep.optim.optimizer import Optimizer, Roles, casting_kernel_works, fused_kernel_works
from samestep.optim.scaler import LossScaler
from samestep.parallel.single import SingleDevice
from samestep.schedule import Timeline, learning_rate
from samestep.trainer.build import Machine

log = logging.getLogger(__name__)

_DEFAULT_LR = {"pretrained": 2e-5, "random": 3e-4, "lora": 2e-4}
_DEFAULT_RELATIVE_LR = {"pretrained": 1e-3, "random": 1e-2, "lora": 1e-2}  # Adafactor's is a share of a weight's size
_GENTLER_FOR_DPO = 20  # which gives TRL's default, 1e-6
# A compiled call costs the host about 0.2 ms. Small weights, such as adapters, are better off in torch's one kernel.
_SMALLEST_CAST = 1 << 22


def optimizer_for(config: Config, machine: Machine, whole: Callable[[], Any] | None = None) -> Optimizer:
    """`whole` makes a skeleton of the model, since the placed one may be one stage of a pipeline."""

    def language_model() -> Any:
        model = Architecture(machine.network.model.config, None, "").meta_model()
        if config.model.lora:
            lora.inject(model, config.model.lora, lora.targets(model, config.model.lora))
        return model

    whole = whole or language_model
    placement, world = machine.engine.placement, machine.engine.world
    make = partial(optimizer_over, placement.weights, config, machine.precision, world, whole, machine.norm)
    # Only one device keeps working copies. FSDP casts while it fills the buffer that it gathers.
    if isinstance(placement, SingleDevice) and machine.network.kernels.compile and config.optimizer.kind in CASTING:
        copies = {name: copy for name, copy in placement.copies.items() if copy.numel() >= _SMALLEST_CAST}
        if copies and casting_kernel_works(config.optimizer, world.device, DTYPES[machine.precision]):
            log.info("Update: one compiled kernel clips, updates and casts each large weight")
            optimizer = make(copies)
            optimizer.after_update = partial(placement.skip_once, copies)
            return optimizer
    return make()


def optimizer_over(
    weights: Mapping[str, nn.Parameter],
    config: Config,
    precision: str,
    world: World,
    whole: Callable[[], Any],
    norm: Norm = total_norm,
    copies: Mapping[str, Tensor] | None = None,
) -> Optimizer:
    """Patterns are matched against the `whole` model."""
    settings = config.optimizer
    device = local_part(next(iter(weights.values()))).device  # the CPU, if they are offloaded
    scaler = LossScaler(device, enabled=precision == "fp16")
    roles = _roles(config, whole(), weights, world) if settings.groups or settings.kind == "muon" else None
    fused = fused_kernel_works(settings, device)
    return Optimizer(weights, settings, scaler, fused, norm, roles, DTYPES[precision], copies)


def peak_lr(config: Config) -> float:
    if config.optimizer.lr != "auto":
        return config.optimizer.lr
    defaults = _DEFAULT_RELATIVE_LR if config.optimizer.kind == "adafactor" else _DEFAULT_LR
    rate = defaults["lora" if config.model.lora else config.model.init]
    return rate / _GENTLER_FOR_DPO if config.objective.kind == "dpo" else rate


def rate(config: Config, timeline: Timeline) -> Callable[[int], float]:
    return learning_rate(peak_lr(config), config.schedule, timeline)


def _roles(config: Config, model: Any, weights: Mapping[str, nn.Parameter], world: World) -> Roles:
    tied = aliases(model)
    own = {plain_name(tied.get(name, name)): name for name, weight in weights.items() if weight.requires_grad}

    def held(names: set[str]) -> set[str]:
        return {own[name] for name in map(plain_name, names) if name in own}

    lr_factors: dict[str, float] = {}
    decays: dict[str, float] = {}
    taken: set[str] = set()
    for number, group in enumerate(config.optimizer.groups):
        key = f"optimizer.groups.{number}"
        members = held(matching(model, group.match, f"{key}.match")) - taken
        if not world.all_reduce_max([len(members)])[0]:
            raise InputError(f"{key} is empty: all that it matches is frozen, or is in an earlier group")
        taken |= members
        if group.lr is not None:
            lr_factors |= dict.fromkeys(members, group.lr / peak_lr(config))
        if group.weight_decay is not None:
            decays |= dict.fromkeys(members, group.weight_decay)
    matrices = held(hidden_matrices(model))
    if config.optimizer.kind == "muon" and not world.all_reduce_max([len(matrices)])[0]:
        log.warning("No hidden layer's matrix trains, so Muon leaves every weight to AdamW")
    return Roles(matrices, lr_factors, decays)
