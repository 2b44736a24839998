"""The interface of an update algorithm, and its inputs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from samestep.config import schema


@dataclass(frozen=True)
class ParamGroup:
    """Weights that share a learning rate and a weight decay. They may be DTensors."""

    weights: Mapping[str, nn.Parameter]
    weight_decay: float
    settings: schema.Optimizer
    matrices: Collection[str]  # the names of the hidden layers' weight matrices, including stacked experts
    fused: bool
    dtype: torch.dtype  # of the run's matrix products
    #: The half-precision working copies that the update must also write. Only Adam and AdamW support this.
    copies: Mapping[str, Tensor] = field(default_factory=dict)
    bitwise: bool = False  # whether the update has to give the same bits however the weights are sharded

    def split(self, predicate: Callable[[str, Tensor], bool]) -> tuple["ParamGroup", "ParamGroup"]:
        """Returns the weights that satisfy `predicate`, and the others."""
        chosen = {name: weight for name, weight in self.weights.items() if predicate(name, weight)}
        rest = {name: weight for name, weight in self.weights.items() if name not in chosen}
        return replace(self, weights=chosen), replace(self, weights=rest)


@dataclass(frozen=True)
class StepArgs:
    """The tensors are scalars on the weights' device, and the same on every rank."""

    lr: float | Tensor
    divisor: Tensor  # dividing the gradients by it undoes the loss scale, and clips them
    skip: Tensor  # if true, neither a weight nor the state may change

    def scaled(self, gradient: Tensor) -> Tensor:
        """Scales in place. A skipped step's gradient is set to zero, because multiplying NaN by zero gives NaN."""
        return gradient.div_(self.divisor).masked_fill_(self.skip, 0.0)


class Update(Protocol):
    #: Keyed "NAME/SLOT", with shapes that do not depend on the layout. A checkpoint is loaded into it in place.
    state: dict[str, Tensor]

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        """`gradients` are this rank's shards, and may be overwritten. An unused weight has no gradient."""
