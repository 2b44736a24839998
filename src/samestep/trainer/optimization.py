"""The optimizer and the learning rate that a config asks for."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from samestep.config import Config, schema
from samestep.config.schema.model import Lora
from samestep.config.schema.objective import DEFAULTS, keys_of
from samestep.distributed import World, local_part
from samestep.engine.hardware import DTYPES
from samestep.errors import InputError
from samestep.models import custom_adapter
from samestep.models.patterns import matching
from samestep.models.structure import aliases, hidden_matrices, plain_name
from samestep.objectives.registry import needs_of
from samestep.optim.kinds import CASTING
from samestep.optim.optimizer import Optimizer, Roles, casting_kernel_works, fused_kernel_works, fuses_bitwise
from samestep.optim.scaler import LossScaler
from samestep.parallel.single import SingleDevice
from samestep.schedule import Timeline, learning_rate
from samestep.trainer.build import Setup

log = logging.getLogger(__name__)

_DEFAULT_LR = {"pretrained": 2e-5, "random": 3e-4, "lora": 2e-4}
_DEFAULT_RELATIVE_LR = {"pretrained": 1e-3, "random": 1e-2, "lora": 1e-2}  # Adafactor's is relative to a weight's RMS
# A compiled call costs the host about 0.2 ms. Small weights, such as adapters, are faster in torch's fused kernel.
_SMALLEST_CAST = 1 << 22


def optimizer_for(setup: Setup) -> Optimizer:
    config, model, dtype = setup.modality.config, setup.engine.model, DTYPES[setup.precision]
    settings, weights, placement = config.optimizer, model.weights, model.placement
    if not model.in_lockstep and not any(weight.requires_grad for weight in weights.values()):
        raise InputError("the model has no parameter that trains")
    device = local_part(next(iter(weights.values()))).device  # the CPU, if the weights are offloaded
    needs_roles = settings.groups or settings.kind == "muon"
    roles = _roles(config, setup.modality.model.unplaced(), weights, model.world) if needs_roles else None
    scaler, bitwise = LossScaler(device, enabled=setup.precision == "fp16"), config.train.bitwise
    fused = (fuses_bitwise if bitwise else fused_kernel_works)(settings, device)
    make = partial(Optimizer, weights, settings, scaler, fused, model.grad_norm, roles, dtype, bitwise=bitwise)
    if config.train.weight_dtype == "bf16":
        return make(rounding_seed=config.seed)
    # Only a single device keeps half-precision copies of the weights. FSDP casts while it fills its all-gather buffer.
    if isinstance(placement, SingleDevice) and model.network.kernels.compile and settings.kind in CASTING:
        copies = {name: copy for name, copy in placement.copies.items() if copy.numel() >= _SMALLEST_CAST}
        if copies and casting_kernel_works(settings, device, dtype):
            log.info("Update: one compiled kernel clips, updates and casts each large weight")
            optimizer = make(copies)
            optimizer.after_update = partial(placement.skip_once, copies)
            return optimizer
    return make()


def peak_lr(config: Config) -> float:
    if config.optimizer.lr != "auto":
        return config.optimizer.lr
    defaults = _DEFAULT_RELATIVE_LR if config.optimizer.kind == "adafactor" else _DEFAULT_LR
    return defaults["lora" if config.model.lora else config.model.init] * needs_of(config.objective).lr_scale


def default_lr_reason(config: Config, module: nn.Module | None) -> str:
    """Says which default `optimizer.lr = auto` has taken. `module` is a user's own."""
    case = "LoRA" if config.model.lora else "random weights" if config.model.init == "random" else "pretrained weights"
    if (scale := needs_of(config.objective).lr_scale) != 1:
        key = (
            "loss" if "loss" in keys_of(config.objective.kind) and config.objective.loss != DEFAULTS["loss"] else "kind"
        )
        case += f", times {scale:g} for objective.{key} = {getattr(config.objective, key)}"
    if module is not None:
        case += ", which a module of your own is taken to have"
    if custom_adapter.is_adapted(module):
        lora = peak_lr(config.model_copy(update={"model": schema.Model(lora=Lora())}))
        case += f". It has peft's adapters, for which you may want {lora:g}, the default with model.lora"
    return f"optimizer.lr is not set, so it is {peak_lr(config):g}: the default for {case}"


def lr_schedule(config: Config, timeline: Timeline) -> Callable[[int], float]:
    return learning_rate(peak_lr(config), config.schedule, timeline)


def _roles(config: Config, model: Any, weights: Mapping[str, nn.Parameter], world: World) -> Roles:
    """The config's patterns are matched against the full `model`, and applied to this rank's `weights`."""
    tied = aliases(model)
    local = {plain_name(tied.get(name, name)): name for name, weight in weights.items() if weight.requires_grad}

    def on_this_rank(names: set[str]) -> set[str]:
        return {local[name] for name in map(plain_name, names) if name in local}

    lr_factors: dict[str, float] = {}
    decays: dict[str, float] = {}
    taken: set[str] = set()
    for number, group in enumerate(config.optimizer.groups):
        key = f"optimizer.groups.{number}"
        members = on_this_rank(matching(model, group.match, f"{key}.match")) - taken
        if not world.all_reduce_max([len(members)])[0]:
            raise InputError(f"{key} is empty: all that it matches is frozen, or is in an earlier group")
        taken |= members
        if group.lr is not None:
            lr_factors |= dict.fromkeys(members, group.lr / peak_lr(config))
        if group.weight_decay is not None:
            decays |= dict.fromkeys(members, group.weight_decay)
    matrices = on_this_rank(hidden_matrices(model))
    if config.optimizer.kind == "muon" and not world.all_reduce_max([len(matrices)])[0]:
        log.warning("No hidden layer's matrix trains, so Muon leaves every weight to AdamW")
    return Roles(matrices, lr_factors, decays)
