"""What every kind of optimizer is given, and what it has to do."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from samestep.config import schema


@dataclass(frozen=True)
class Group:
    """Weights that share a rate and a decay. They may be DTensors."""

    weights: Mapping[str, nn.Parameter]
    weight_decay: float
    settings: schema.Optimizer
    matrices: Collection[str]  # the hidden layers' linear maps, and stacks of them
    fused: bool
    dtype: torch.dtype  # of the run's matrix products
    #: The half-precision working copies that the rule is to write too. Only Adam and AdamW can.
    copies: Mapping[str, Tensor] = field(default_factory=dict)

    def split(self, test: Callable[[str, Tensor], bool]) -> tuple["Group", "Group"]:
        """The weights that pass `test`, and the others."""
        chosen = {name: weight for name, weight in self.weights.items() if test(name, weight)}
        rest = {name: weight for name, weight in self.weights.items() if name not in chosen}
        return replace(self, weights=chosen), replace(self, weights=rest)


@dataclass(frozen=True)
class Step:
    """The tensors are scalars on the weights' device, and the same on every rank."""

    lr: float | Tensor
    divisor: Tensor  # of the gradients: it undoes the loss scale, and clips
    void: Tensor  # if true, neither a weight nor the state may change

    def scaled(self, gradient: Tensor) -> Tensor:
        """In place. A void step's is zero, since zero times NaN would not be."""
        return gradient.div_(self.divisor).masked_fill_(self.void, 0.0)


class Update(Protocol):
    #: Under "NAME/SLOT", with shapes that do not depend on the layout. A checkpoint is loaded into it in place.
    state: dict[str, Tensor]

    def update(self, gradients: Mapping[str, Tensor], step: Step) -> None:
        """`gradients` are this rank's parts, and may be overwritten. A weight that was not used has none."""
