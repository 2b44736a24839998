"""Maps each `optimizer.kind` to the update algorithms for a group of weights."""

from collections.abc import Callable

import torch

from samestep.config.registry import REGISTERED
from samestep.optim.adafactor import Adafactor
from samestep.optim.casting import CastingAdam
from samestep.optim.eight_bit import EightBitAdamW, worth_quantizing
from samestep.optim.elementwise import adam, sgd
from samestep.optim.muon import Muon
from samestep.optim.torch_adapter import TorchOptimizerAdapter
from samestep.optim.update import ParamGroup, Update

CASTING = ("adamw", "adam")


def _adam(group: ParamGroup, decoupled: bool) -> list[Update]:
    casting, rest = group.split(lambda name, weight: name in group.copies)
    return [CastingAdam(casting, decoupled), adam(rest, torch.optim.AdamW if decoupled else torch.optim.Adam)]


def _muon(group: ParamGroup) -> list[Update]:
    matrices, rest = group.split(lambda name, weight: name in group.matrices)
    return [Muon(matrices), adam(rest)]


def _eight_bit(group: ParamGroup) -> list[Update]:
    large, rest = group.split(worth_quantizing)
    return [EightBitAdamW(large), adam(rest)]


OPTIMIZERS: dict[str, Callable[[ParamGroup], list[Update]]] = {
    "adamw": lambda group: _adam(group, decoupled=True),
    "adam": lambda group: _adam(group, decoupled=False),
    "sgd": lambda group: [sgd(group)],
    "adafactor": lambda group: [Adafactor(group)],
    "muon": _muon,
    "adamw8bit": _eight_bit,
}


def updates_for(group: ParamGroup) -> list[Update]:
    if (kind := group.settings.kind) in OPTIMIZERS:
        return OPTIMIZERS[kind](group)
    return [TorchOptimizerAdapter(REGISTERED["optimizer"][kind], group)]
