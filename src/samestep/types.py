"""The values and protocols that the packages pass to each other.

`Batch`, `Head`, `Metrics`, `Needs` and `Objective` are public: a registered objective is written against them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, device, nn

#: How a micro-batch lays out its documents: end to end in one row, as padded rows, or only one at a time.
BatchFormat: TypeAlias = Literal["packed", "padded", "single"]
#: Named (numerator, denominator) sums. A denominator of None marks a plain count.
Metrics: TypeAlias = "dict[str, tuple[Tensor, Tensor | None]]"
#: One line of metrics.jsonl.
Record: TypeAlias = dict[str, Any]
#: The name of the evaluation set that `eval.train_rows` samples from the training data.
TRAIN_SAMPLE = "train_sample"


@dataclass(frozen=True)
class Progress:
    """How far a run has come. `rows` alone decides the data of the next step."""

    step: int = 0
    rows: int = 0
    tokens: int = 0
    epoch: int = 0  # completed epochs
    stage: int = 0  # the data stage of the next step
    files: int = 0  # completed source files
    places: dict[str, Any] = field(default_factory=dict)  # the position in each stage, source and stream


@dataclass(frozen=True)
class TokenShard:
    """The tokens of a packed micro-batch that one rank computes.

    That is its slice under context parallelism, or all tokens except the repeats of a shared prefix.
    """

    places: Tensor  # (ranks, tokens per rank): indices into the micro-batch, ascending
    host_places: np.ndarray
    rank: int
    targets: Tensor  # which of the micro-batch's targets this rank's tokens predict
    target_positions: Tensor  # counted among this rank's tokens
    origins: Tensor | None = None  # for each token of the micro-batch, the computed token that stands for it


Part = TokenShard  # the released name of the type of `Batch.part`


class TeacherOutput(NamedTuple):
    """A teacher's logits at the targets that this rank predicts, as the two factors that they are the product of."""

    hidden: Tensor  # (targets, the teacher's width), or the logits themselves if there is no `weight`
    weight: Tensor | None = None  # the output layer's rows for the token ids that both models have
    bias: Tensor | None = None
    rule: Callable[[Tensor], Tensor] = lambda logits: logits  # the model's scale and cap


@dataclass(frozen=True)
class Divergence:
    """A target's loss under distillation."""

    #: KL(teacher ‖ student), KL(student ‖ teacher), or the mean of the KL divergences of both from their mean.
    kind: Literal["forward", "reverse", "jsd"] = "forward"
    temperature: float = 1.0  # divides both models' logits in the divergence, and not in the plain loss
    lm_share: float = 0.0  # of the plain next-token loss

    def loss(self, divergences: Tensor, lm_losses: Tensor) -> Tensor:
        return divergences.lerp(lm_losses, self.lm_share)


@dataclass(frozen=True)
class Batch:
    """The documents of one micro-batch. Targets are already shifted, and are listed apart from the inputs."""

    input_ids: Tensor  # (1, tokens) if packed, else (documents, longest), padded on the right
    position_ids: Tensor  # like input_ids; starts at 0 in each document
    attention_mask: Tensor  # like input_ids; False on padding
    boundaries: Tensor  # (documents + 1,) int32: the cumulative sum of `lengths`
    lengths: tuple[int, ...]  # on the host, so that reading them never waits for the device
    sources: Tensor  # (documents,) the index of each document's data source
    target_positions: Tensor  # (targets,) the index in the flattened input that predicts each target
    target_ids: Tensor  # (targets,)
    target_weights: Tensor  # (targets,) all above 0
    target_documents: Tensor  # (targets,) each target's document, counted within this batch
    fillers: int = 0  # dummy documents at the end, which only pad the micro-batch and have no target
    part: TokenShard | None = None
    #: What a modality or an objective adds. The first two axes of `per_token` are those of `input_ids`.
    per_token: Mapping[str, Tensor] = field(default_factory=dict)
    per_document: Mapping[str, Tensor] = field(default_factory=dict)
    #: A value for each target, such as its log-probability under the sampler.
    per_target: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    #: The arguments of the model's forward beside the token ids, such as the pixels from a processor.
    model_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    #: The batch that `to` copied. Its values can be read without waiting for the device.
    on_host: Batch | None = None
    #: Generation's attention, which keeps keys and values. See `AttentionMask.exchange`.
    attention: Callable[..., Tensor] | None = None
    #: What `Head.divergence` compares with. The engine adds it for an objective with `Needs.divergence`.
    teacher: TeacherOutput | None = None

    @property
    def documents(self) -> int:
        """The number of documents, without the dummies."""
        return len(self.lengths) - self.fillers

    @property
    def tokens(self) -> int:
        return sum(self.lengths[: self.documents])

    def sum_per_document(self, values: Tensor) -> Tensor:
        """Sum one value per target over each document. The sums are in fp64, where the device has it."""
        wide = values.float() if values.device.type == "mps" else values.double()
        return wide.new_zeros(self.documents).index_add(0, self.target_documents, wide)

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """The same batch with `change` applied to every tensor."""
        names = [entry.name for entry in fields(self) if entry.type == "Tensor"]
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        for name in ("per_token", "per_document", "per_target", "model_inputs"):
            changed[name] = {key: change(tensor) for key, tensor in getattr(self, name).items()}
        if part := self.part:
            places, targets, positions = map(change, (part.places, part.targets, part.target_positions))
            origins = None if part.origins is None else change(part.origins)
            changed["part"] = TokenShard(places, part.host_places, part.rank, targets, positions, origins)
        return replace(self, **changed)

    def to(self, device: device) -> Batch:
        from samestep.devices import is_gpu  # which imports torch, and `samestep report` has to start without it

        moved = self.map(lambda tensor: tensor.to(device, non_blocking=is_gpu(device)))
        return replace(moved, on_host=self.on_host or self)

    def own(self) -> Batch:
        """The tokens that this rank computes, and their targets. The boundaries stay those of the full micro-batch."""
        if (part := self.part) is None:
            return self
        local: dict[str, Any] = {"target_positions": part.target_positions, "part": None}
        for name in ("input_ids", "position_ids", "attention_mask"):
            local[name] = getattr(self, name)[:, part.places[part.rank]]
        local["per_token"] = {key: tensor[:, part.places[part.rank]] for key, tensor in self.per_token.items()}
        local["per_target"] = {key: tensor[part.targets] for key, tensor in self.per_target.items()}
        for name in ("target_ids", "target_weights", "target_documents"):
            local[name] = getattr(self, name)[part.targets]
        return replace(self, **local)


@dataclass(frozen=True)
class StepData:
    """This rank's micro-batches of one step. The counts are those of the entire step, over all ranks."""

    batches: list[Any]  # each is a `Batch`, or a `data.custom_batch.CustomBatch`
    progress: Progress = field(default_factory=Progress)  # once the step is done
    counts: Mapping[str, int] = field(default_factory=dict)  # rows, tokens, and tokens per source
    attended_pairs: int = 0  # (query, key) pairs under causal attention within documents
    documents: Sequence[Sequence[Any]] = ()  # those of each micro-batch
    micro_batches: int = 1  # on the rank that has the most
    #: Splits the step again with the micro-batch size that is now in force. None if its rows were not kept.
    split_again: Callable[[], StepData] | None = None
    #: On the host, the documents of all ranks that are known to have no loss. They add to the count, and do not run.
    only_counted: Batch | None = None
    metrics: Record = field(default_factory=dict)  # further fields of the step's record, the same on every rank
    rows: Sequence[Sequence[Any]] = ()  # those of all ranks, each a list of documents


@dataclass(frozen=True)
class Rollout:
    """One of the model's answers to a prompt, for an objective to train on. See `Needs.samples`."""

    tokens: list[int]  # all that follow the prompt
    weights: list[float]  # of each token; 0 for one that was not sampled, and is only context
    logprobs: list[float]  # of each token under the sampler, at its temperature and before top-p
    stopped: bool  # False if it was cut off
    text: str
    reward: float | None = None  # the weighted sum of `scores`, or None if no scorer applies
    scores: Mapping[str, float | None] = field(default_factory=dict)
    #: What the scorers logged: about all the answers that they got with this one, and about this one.
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    #: If the model may call tools: its turns and their results. `text` is then that of its last turn.
    messages: list[dict[str, Any]] | None = None
    tool_calls: int = 0
    tool_failures: int = 0
    #: They become those of `Batch`. `per_target` has a value for each token whose weight is above 0.
    per_document: Mapping[str, float] = field(default_factory=dict)
    per_target: Mapping[str, list[float]] = field(default_factory=dict)
    #: "count" promises a loss and a gradient of 0, so that it need not run. "none" leaves it out of the count too.
    use: Literal["train", "count", "none"] = "train"

    @property
    def sampler_logprobs(self) -> list[float]:
        """Those of its targets."""
        return [logprob for logprob, weight in zip(self.logprobs, self.weights, strict=True) if weight]


class MediaSample(Protocol):
    """The beginning of a document with a random image or clip, for trial micro-batches."""

    @property
    def ids(self) -> np.ndarray: ...

    def add_to(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        """Give media to the first documents of `batch`, one for each seed. They have to begin with `ids`."""


class Head(Protocol):
    """What an objective may ask about a micro-batch. It hides how the logits are computed, and on which ranks."""

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sum of the targets' losses; then, with no gradient, each target's loss and top-1 hit."""

    def logprobs_and_hits(self) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, with a gradient, and whether the target was the most likely token."""
        raise _not_offered(self, "log-probabilities")

    def logprobs(self) -> Tensor:
        """Each target's log-probability. It costs one more product with the output layer than `cross_entropy`."""
        return self.logprobs_and_hits()[0]

    def at_temperature(self, temperature: float) -> Head:
        """The head whose logits are this one's, divided by `temperature`."""
        raise _not_offered(self, "logits")

    def scores(self) -> Tensor:
        """The outputs of a score head in fp32, with the shape (documents, outputs). See `Needs.head`."""
        raise _not_offered(self, "scores")

    def divergence(self, weights: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The weighted sum of `divergence.loss`; then, with no gradient, each target's two terms and top-1 hit."""
        raise _not_offered(self, "divergence")


def _not_offered(head: Head, what: str) -> NotImplementedError:
    return NotImplementedError(f"a {type(head).__name__} has no {what}; see the objective's Needs.head")


@dataclass(frozen=True)
class ToolUse:
    """The functions that the model may call while it answers, and the limits of one answer."""

    functions: tuple[str, ...]  # each is FILE.py:FUNCTION or MODULE:FUNCTION
    max_turns: int  # of the model
    max_tokens: int  # of all results, with the template's text around them


@dataclass(frozen=True)
class Needs:
    """What an objective requires of the data, the model and the engine."""

    #: Records are preference pairs, and a micro-batch holds each as its chosen document followed by its rejected one.
    pairs: bool = False
    #: `batch.per_document["reference"]` holds each document's log-probability under the run's initial weights.
    reference: bool = False
    #: If False, the model trains in eval mode.
    dropout: bool = True
    #: Multiplies the default learning rate.
    lr_scale: float = 1.0
    #: What is predicted: the next token, or the quantized code of the next audio frame.
    labels: Literal["tokens", "audio_codes"] = "tokens"
    #: With "module", the objective gets the model in place of a `Head`, and runs it itself.
    #: With "score", the model is a sequence classifier, and `Head.scores` has its outputs. A pair's documents have one
    #: output, and `per_document["margin"]`, which is NaN where the record has none. Other documents have
    #: `per_document["label"]`, as `data.labels.Labels.tensor` describes it.
    head: Literal["lm", "module", "score"] = "lm"
    #: If False, `count` is not called, and the objective reports its (sum, count) as the metric "loss".
    counts_first: bool = True
    #: If above 0, records are prompts, and the documents are this many of the model's own answers to each of them.
    #: `batch.per_target["sampler"]` holds their `Rollout.logprobs`.
    samples: int = 0
    #: The samples are scored by `objective.rewards`, and an evaluation reports their rewards.
    rewards: bool = False
    #: The prompts of this many steps are sampled together, and those steps are taken `iterations` times over. Where the
    #: weights may have changed since, `batch.per_target["old"]` holds the log-probabilities under those that sampled.
    steps_per_round: int = 1
    iterations: int = 1
    #: `batch.per_target["reference"]` holds the samples' log-probabilities under the run's initial weights.
    reference_policy: bool = False
    #: What it asks of `Head.divergence`. The frozen model `objective.teacher` then runs on each micro-batch too.
    divergence: Divergence | None = None
    #: Each row is one answer, and `batch.per_document["label"]` says whether it is desirable. With `reference`,
    #: `per_document["kl"]` has the step's mean log-ratio of its prompts with other rows' answers, clamped at 0.
    feedback: bool = False
    #: The samples may call tools. The results are in the documents, and are no targets.
    tools: ToolUse | None = None

    @property
    def kl_baseline(self) -> bool:
        return self.feedback and self.reference

    def answer_tokens(self, max_new_tokens: int) -> int:
        """The most tokens that sampling adds to a prompt."""
        return max_new_tokens + (self.tools.max_tokens if self.tools else 0) if self.samples else 0

    @property
    def whole_rows(self) -> bool:
        """Whether a row stays in one micro-batch, with all its documents however short they are."""
        return self.pairs or self.head == "score"


class Objective(Protocol):
    """Turns a head into sums. It never takes a mean, because only the engine knows the count of the entire step."""

    needs: Needs = Needs()
    #: The metrics that the progress line shows beside the loss, each with its format, such as ".0%".
    progress_metrics: Mapping[str, str] = {}

    def prepare(self, step: StepData, engine: Any) -> StepData:
        """Called on every rank before a step or a part of an evaluation, with the current weights."""
        return step

    def with_sampling(self, sampling: Sampling, precision: str) -> Objective:
        """With `Needs.samples`, the objective to use for samples that are drawn in this way."""
        return self

    def prepare_rollouts(self, groups: Sequence[Sequence[Rollout]]) -> tuple[list[list[Rollout]], Record]:
        """With `Needs.samples`, every rank gets each prompt's rollouts. Returns them, and fields for the step's record.

        This is where they get their `per_document` values and their `use`.
        """
        return [list(group) for group in groups], {}

    def count(self, batch: Batch) -> Tensor:
        """This micro-batch's share of the number that the step's summed loss is divided by."""

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        """The summed loss, and further metrics."""

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        """Further metrics of an evaluation that follow from its reduced ones, such as perplexity from the loss."""
        return {}


class Placement(Protocol):
    """Where the weights and gradients live, and when they are communicated."""

    #: The stored weights by global name: fp32 master weights if they train, and DTensors if they are sharded.
    weights: dict[str, nn.Parameter]

    def before_micro_batch(self, last: bool) -> None:
        """Called before each micro-batch. Gradients may stay on their rank until the `last` one's backward pass."""
        return None

    def refresh(self) -> None:
        """Drop or rebuild what was derived from the stored weights, after an update or an evaluation."""

    def bytes_to_gather(self) -> int:
        """The memory that it takes to keep the full weights between forward passes, beyond what training takes."""
        return 0

    def gathered(self, keep: bool) -> AbstractContextManager[None]:
        """In here the model itself may be called, without gradients. With `keep`, that communicates no weights."""
        return nullcontext()


#: Computes a summed loss, and anything else, from a micro-batch and its head.
LossFunction: TypeAlias = "Callable[[Any, Any], tuple[Tensor, Any]]"


class Runner(Protocol):
    """Runs a step's micro-batches, one after the other or through a pipeline."""

    def __call__(
        self, batches: Sequence[Any], loss_fn: LossFunction, factor: Tensor | None, /, trial: bool = False
    ) -> list[Any]:
        """The result of `loss_fn` for each micro-batch, or None on a rank that does not hold the output layer.

        With a `factor` it also runs the backward passes, and each weight's `.grad` is then the gradient of `factor`
        times the summed losses of all ranks. In a `trial` the model may raise without leaving other ranks waiting.
        """


class StageOutput(Exception):
    """Raised to end the model's forward where a pipeline stage ends."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class SequenceSharding:
    """How the ranks that share a micro-batch divide its tokens. In this base class, one rank computes them all."""

    splits_the_model = False

    @property
    def token_multiple(self) -> int:
        """The length of a packed micro-batch has to be a multiple of this."""
        return 1

    def divide(self, batch: Batch) -> Batch:
        """Add this rank's `part` to a packed batch on the host."""
        return batch

    def sequence_shards(self, batch_format: BatchFormat) -> int:
        """Into how many shards sequence parallelism splits this rank's tokens between the blocks."""
        return 1

    def forward_context(self, batch: Batch, batch_format: BatchFormat) -> AbstractContextManager[None]:
        """A context around the model's forward."""
        return nullcontext()

    def exchange(self, batch: Batch) -> Callable[..., Tensor] | None:
        """See `AttentionMask.exchange`."""
        return None

    def unused_queries(self, batch: Batch) -> list[int] | None:
        """See `AttentionMask.unused_queries`."""
        return None

    def chunking(self, device: device, compiled: bool) -> dict[str, Any]:
        """Further arguments of the chunked loss, for a sharded vocabulary."""
        return {}

    def head(self, head: Head, batch: Batch, chunked: bool) -> Head:
        """Turn the head of this rank's tokens into that of the full micro-batch."""
        return head

    def select_block_tokens(self, per_token: Tensor, batch: Batch, batch_format: BatchFormat) -> Tensor:
        """The entries of `per_token` for the tokens that a block gets on this rank."""
        return per_token

    def copies(self, batch: Batch, batch_format: BatchFormat) -> int:
        """The number of ranks whose blocks get those same tokens."""
        return 1

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum in place over the ranks that share the micro-batch."""
        return tensor


@dataclass(frozen=True)
class GenerationRequest:
    """A prompt to continue. It is computed once, however many samples it has."""

    prompt: Sequence[int]
    #: Identifies the prompt, such as by its row in the data. With the seed, the step and the sample's number, it
    #: decides the random numbers of a sample.
    row: int = 0
    samples: int = 1
    #: The number of the first sample. A later turn of a conversation goes on under its sample's own number.
    first_sample: int = 0
    #: Replaces `Sampling.max_new_tokens` for this prompt.
    max_new_tokens: int | None = None
    #: Returns what the model takes beside the prompt's ids, such as pixels or audio frames, as a batch of one.
    #: It is called only on the ranks that run this prompt.
    inputs: Callable[[], Mapping[str, Tensor]] | None = None


@dataclass(frozen=True)
class Completion:
    """One sample of a prompt's continuation."""

    tokens: list[int]  # with the stop token, or the token that completed a stop string
    logprobs: list[float]  # of each token, under `kernels.sampling.sampling_logprobs`, after any repetition penalty
    stopped: bool  # False if it was cut off, at `max_new_tokens` or at the model's last position


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and where an answer ends. `Modality.sampling` fills in the stops and `decode`."""

    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy decoding
    top_p: float = 1.0
    step: int = 0  # each step has other random numbers
    top_k: int = 0  # 0 keeps all tokens
    repetition_penalty: float = 1.0  # on the tokens of the prompt and of the answer so far, also in greedy decoding
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    #: Tokens that are never drawn, and those that are not drawn first. Whisper's generation config lists such tokens.
    suppressed: frozenset[int] = frozenset()
    suppressed_first: frozenset[int] = frozenset()
    #: Turns ids into text, without special tokens. `stop_strings` and `text` need it.
    decode: Callable[[list[int]], str] | None = None
    #: Report log-probabilities under the model's logits at `temperature` alone, as a trainer computes them.
    raw_logprobs: bool = False

    def text(self, completion: Completion, before: Sequence[int] = ()) -> str:
        """The answer, without what ended it, after the text of the tokens `before` it."""
        assert self.decode is not None
        tokens = completion.tokens
        answer = self.decode([*before, *(tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens)])
        for stop in self.stop_strings:
            answer = answer.partition(stop)[0]
        return answer


class Generator(Protocol):
    """Continues prompts with the current weights. The engine is one, and an inference server could be another."""

    def generate(
        self, requests: Sequence[GenerationRequest], sampling: Sampling, between: Callable[[], None] = ...
    ) -> list[list[Completion]]:
        """Each request's samples. Every rank passes the same requests, computes a part, and gets all results.

        Every rank calls `between` equally often, at least once every few tokens, so it may run collectives or raise.
        """
