"""Each `optimizer.kind`, and the rules that it updates a group of weights with."""

from collections.abc import Callable

import torch

from samestep.config.registry import REGISTERED
from samestep.optim.adafactor import Adafactor
from samestep.optim.casting import CastingAdam
from samestep.optim.eight_bit import EightBitAdamW, worth_quantising
from samestep.optim.elementwise import adam, sgd
from samestep.optim.muon import Muon
from samestep.optim.torch_adapter import TorchOptimizerAdapter
from samestep.optim.update import Group, Update

CASTING = ("adamw", "adam")


def _adam(group: Group, decoupled: bool) -> list[Update]:
    casting, rest = group.split(lambda name, weight: name in group.copies)
    return [CastingAdam(casting, decoupled), adam(rest, torch.optim.AdamW if decoupled else torch.optim.Adam)]


def _muon(group: Group) -> list[Update]:
    matrices, rest = group.split(lambda name, weight: name in group.matrices)
    return [Muon(matrices), adam(rest)]


def _eight_bit(group: Group) -> list[Update]:
    large, rest = group.split(worth_quantising)
    return [EightBitAdamW(large), adam(rest)]


OPTIMIZERS: dict[str, Callable[[Group], list[Update]]] = {
    "adamw": lambda group: _adam(group, decoupled=True),
    "adam": lambda group: _adam(group, decoupled=False),
    "sgd": lambda group: [sgd(group)],
    "adafactor": lambda group: [Adafactor(group)],
    "muon": _muon,
    "adamw8bit": _eight_bit,
}


def rules_for(group: Group) -> list[Update]:
    kind = group.settings.kind
    return (
        OPTIMIZERS[kind](group) if kind in OPTIMIZERS else [TorchOptimizerAdapter(REGISTERED["optimizer"][kind], group)]
    )
