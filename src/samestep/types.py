"""The values and protocols that the layers pass to each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor, nn

#: How documents are laid out for one forward pass: end to end, as padded rows, or one at a time.
Form: TypeAlias = Literal["packed", "padded", "single"]
#: Named (numerator, denominator) sums. A denominator of None marks a plain count.
Metrics: TypeAlias = "dict[str, tuple[Tensor, Tensor | None]]"
#: One line of metrics.jsonl.
Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Progress:
    """How far a run has come. `rows` alone decides the data of the next step."""

    step: int = 0
    rows: int = 0
    tokens: int = 0
    epoch: int = 0  # whole epochs done
    stage: int = 0  # of the next step
    files: int = 0  # source files finished
    places: dict[str, Any] = field(default_factory=dict)  # what `rows` means in each stage, source and stream


@dataclass(frozen=True)
class Batch:
    """The documents of one forward pass. Targets are already shifted and listed apart."""

    input_ids: Tensor  # (1, tokens) if packed, else (documents, longest), padded on the right
    position_ids: Tensor  # like input_ids; starts at 0 in each document
    attention_mask: Tensor  # like input_ids; False on padding
    boundaries: Tensor  # (documents + 1,) int32: the running sum of `lengths`
    lengths: tuple[int, ...]  # on the host, so that reading them never waits for the device
    sources: Tensor  # (documents,) the number of each one's source
    target_positions: Tensor  # (targets,) the place in the flattened input that predicts each target
    target_ids: Tensor  # (targets,)
    target_weights: Tensor  # (targets,) all above 0
    target_documents: Tensor  # (targets,) each target's document, counted within this batch

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """The same batch with `change` applied to every tensor."""
        names = [each.name for each in fields(self) if each.name != "lengths"]
        tensors: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        return replace(self, **tensors)


@dataclass(frozen=True)
class StepData:
    """This rank's passes of one step. The counts are those of the whole step, over all ranks."""

    batches: list[Batch]
    progress: Progress = field(default_factory=Progress)  # once the step is done
    counts: Mapping[str, int] = field(default_factory=dict)  # rows, tokens, and tokens per source
    attended_pairs: int = 0  # (query, key) pairs under causal attention within documents


class Head(Protocol):
    """What an objective may ask about a pass. It hides how the logits are made, or that they never are."""

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sum of the targets' losses; and, with no gradient, each one's loss and whether it was hit."""


class Objective(Protocol):
    """Turns a head into sums. It never runs the model and never takes a mean."""

    def count(self, batch: Batch) -> Tensor:
        """This batch's share of the number that the step's summed loss is divided by."""

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        """The summed loss, and further metrics."""

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        """Figures of an evaluation that follow from its reduced metrics."""


class Placement(Protocol):
    """Where the weights and gradients live, and when they travel."""

    #: The stored weights by global name: fp32 masters if they train, DTensors if they are sharded.
    weights: dict[str, nn.Parameter]

    def before_pass(self, last: bool) -> None:
        """After the backward pass of the `last` one, each weight's `.grad` is the sum over all ranks."""

    def refresh(self) -> None:
        """The stored weights have changed, or an evaluation has ended: drop what was derived from them."""
