"""The values and protocols that the layers pass to each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, device, nn

#: How documents are laid out for one forward pass: end to end, as padded rows, or one at a time.
BatchFormat: TypeAlias = Literal["packed", "padded", "single"]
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
class TokenShard:
    """The tokens of a packed pass that a rank runs: its share of the context, or all but the repeated ones."""

    places: Tensor  # (ranks, tokens of each) in the pass, rising
    host_places: np.ndarray
    rank: int
    targets: Tensor  # which of the pass's targets this rank's tokens predict
    target_positions: Tensor  # among this rank's tokens
    origins: Tensor | None = None  # for each token of the pass, the one among them that stands for it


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
    fillers: int = 0  # documents at the end that only fill the pass up, and have no target
    part: TokenShard | None = None
    #: What a modality or an objective adds. The first two axes of `per_token` are those of `input_ids`.
    per_token: Mapping[str, Tensor] = field(default_factory=dict)
    per_document: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(self.lengths[: len(self.lengths) - self.fillers])

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """The same batch with `change` applied to every tensor."""
        names = [each.name for each in fields(self) if each.type == "Tensor"]
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        for name in ("per_token", "per_document"):
            changed[name] = {key: change(tensor) for key, tensor in getattr(self, name).items()}
        if part := self.part:
            places, targets, positions = map(change, (part.places, part.targets, part.target_positions))
            origins = None if part.origins is None else change(part.origins)
            changed["part"] = TokenShard(places, part.host_places, part.rank, targets, positions, origins)
        return replace(self, **changed)

    def own(self) -> Batch:
        """The tokens that this rank runs, and their targets. The boundaries stay those of the whole pass."""
        if (part := self.part) is None:
            return self
        own: dict[str, Any] = {"target_positions": part.target_positions, "part": None}
        for name in ("input_ids", "position_ids", "attention_mask"):
            own[name] = getattr(self, name)[:, part.places[part.rank]]
        own["per_token"] = {key: tensor[:, part.places[part.rank]] for key, tensor in self.per_token.items()}
        for name in ("target_ids", "target_weights", "target_documents"):
            own[name] = getattr(self, name)[part.targets]
        return replace(self, **own)


@dataclass(frozen=True)
class StepData:
    """This rank's passes of one step. The counts are those of the whole step, over all ranks."""

    batches: list[Batch]
    progress: Progress = field(default_factory=Progress)  # once the step is done
    counts: Mapping[str, int] = field(default_factory=dict)  # rows, tokens, and tokens per source
    attended_pairs: int = 0  # (query, key) pairs under causal attention within documents
    #: The batches as they would be dealt now, or None if the passes' size has not changed since.
    deal_again: Callable[[], list[Batch] | None] = lambda: None

    def current_batches(self) -> list[Batch]:
        return self.deal_again() or self.batches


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
        """Gradients may stay on their rank until the backward pass of the `last` one."""

    def refresh(self) -> None:
        """The stored weights have changed, or an evaluation has ended: drop what was derived from them."""


#: What to take from a pass: a summed loss, and anything else.
Read: TypeAlias = "Callable[[Batch, Head], tuple[Tensor, Any]]"


class Runner(Protocol):
    def __call__(self, batches: Sequence[Batch], read: Read, factor: Tensor | None, trial: bool = False) -> list[Any]:
        """What `read` gives for each batch; None on a rank that does not hold the output layer.

        With a `factor`, each weight's `.grad` is afterwards that of `factor` times the losses of all
        ranks. In a `trial` the model may raise, and no other rank is left waiting.
        """


class StageOutput(Exception):
    """Ends the model's forward where a pipeline stage ends."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class SequenceSharding:
    """How the ranks that run one pass together divide it. Here one rank has it to itself."""

    splits_the_model = False

    @property
    def token_multiple(self) -> int:
        """Of a packed pass's length."""
        return 1

    def divide(self, batch: Batch) -> Batch:
        """A packed batch on the host, with this rank's `part`."""
        return batch

    def sequence_shares(self, form: BatchFormat) -> int:
        """Into how many shares this rank's tokens are cut once more between the blocks."""
        return 1

    def passing(self, batch: Batch, form: BatchFormat) -> AbstractContextManager[None]:
        """Around the model's forward."""
        return nullcontext()

    def exchange(self, batch: Batch) -> Callable[..., Tensor] | None:
        """See `Visibility.exchange`."""
        return None

    def chunking(self, device: device, compiled: bool) -> dict[str, Any]:
        """Further arguments of `chunked_cross_entropy`."""
        return {}

    def head(self, head: Head, batch: Batch, chunked: bool) -> Head:
        """From the head of this rank's tokens, that of the whole pass."""
        return head

    def in_blocks(self, per_token: Tensor, batch: Batch, form: BatchFormat) -> Tensor:
        """The entries of the tokens that a block gets on this rank."""
        return per_token

    def copies(self, batch: Batch, form: BatchFormat) -> int:
        """The ranks whose blocks get just those tokens."""
        return 1

    def sum_(self, tensor: Tensor) -> Tensor:
        """In place, over these ranks."""
        return tensor


class Auxiliary(Protocol):
    """A loss that arises inside the model. It is trained on, and logged apart from the objective."""

    def begin(self, tokens: Tensor, scale: Tensor) -> None:
        """Before a step's passes. `tokens` counts the whole step, and `scale` is the loss scaler's."""

    def figures(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """After them."""
