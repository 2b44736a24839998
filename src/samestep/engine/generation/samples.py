"""What the scheduler and the decoders share: the state of a sample, and the interface of a decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.errors import InputError
from samestep.schedule import derive_seed
from samestep.types import Completion, GenerationRequest, Sampling


@dataclass(eq=False)
class Sample:
    request: GenerationRequest
    index: int  # among all samples of the call
    key: int  # seeds its random numbers
    limit: int  # the most new tokens
    drawn: int = 0  # the tokens drawn so far. The last few may still be on the device only
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False

    @property
    def length(self) -> int:
        return len(self.request.prompt) + self.drawn

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.limit

    @property
    def is_finished(self) -> bool:
        return self.stopped or self.drawn >= self.limit


#: Samples of one request, which enter together and share the computation of their prompt.
Group: TypeAlias = list[Sample]
#: Draws from the logits of some samples. It returns their tokens and log-probabilities as the two rows of one tensor.
Draw: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Capacity:
    """How much may run at once on this rank."""

    bytes: float  # for the cache and the logits
    sample_bytes: int  # of one sample's logits, and the temporaries of drawing from them
    samples: int
    prompt_tokens: int  # in one forward pass, unless a single prompt has more


class Decoder(Protocol):
    """Owns the cache of the running samples. `prefill`, `step` and `idle` each run one forward pass.

    The first two return what `draw` returned, or None on a pipeline stage that lacks the output layer.
    """

    #: Whether `step` needs the samples' tokens on the host.
    reads_every_token: bool = False

    def group_size(self, sample: Sample) -> int:
        """How many samples like this one may share a prompt."""

    def admit(self, waiting: list[Group], running: Sequence[Sample]) -> list[Group]:
        """Remove and return the groups that enter now, which is at least one if nothing runs. The longest wait last."""

    def prefill(self, groups: Sequence[Group], draw: Draw) -> Tensor | None:
        """Run the prompts, and draw each sample's first token."""

    def step(self, running: Sequence[Sample], tokens: Tensor, draw: Draw) -> Tensor | None:
        """Run each sample's last token, and draw its next. Samples that are no longer `running` have left for good."""

    def idle(self) -> None:
        """Take part in the collectives of the other ranks' forward pass."""


def samples_of(
    requests: Sequence[GenerationRequest], sampling: Sampling, seed: int, positions: int | None
) -> list[list[Sample]]:
    by_request, count = [], 0
    for request in requests:
        tokens = len(request.prompt)
        limit = sampling.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
        if not tokens:
            raise InputError("the prompt is empty")
        if positions and tokens >= positions:
            raise InputError(f"the prompt has {tokens} tokens, and the model has {positions} positions")
        limit = min(limit, positions - tokens) if positions else limit
        numbers = range(request.first_sample, request.first_sample + request.samples)
        keys = (derive_seed(seed, "sample", int(sampling.step), int(request.row), number) for number in numbers)
        by_request.append([Sample(request, index, key, limit) for index, key in enumerate(keys, count)])
        count += request.samples
    return by_request


def gather_completions(by_request: list[list[Sample]], world: World) -> list[list[Completion]]:
    """Every rank calls it, and gets the results of all ranks."""
    samples = [sample for of_request in by_request for sample in of_request]
    local = {s.index: Completion(s.tokens, s.logprobs, s.stopped) for s in samples if s.tokens}
    results = {index: completion for of_rank in world.all_gather(local) for index, completion in of_rank.items()}
    return [[results.get(s.index) or Completion([], [], False) for s in of_request] for of_request in by_request]


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy integers or a tensor to the device, through pinned memory so that the host does not wait."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.int64, device="cpu")
    if is_gpu(device) and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
