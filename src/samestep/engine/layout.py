"""A resolved layout, and the values that its `auto` fields may take. They change speed and memory, never the result."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace

from samestep.config import schema
from samestep.engine.divisibility import axes, chunks
from samestep.errors import InputError
from samestep.models.activations import ActivationPolicy
from samestep.models.cost import Cost
from samestep.parallel.mesh import ParallelDims

# Tokens per pass beyond which the matrix products get no faster.
_ENOUGH_TOKENS = {"cuda": 16384, "mps": 4096, "cpu": 2048}
_PASSES_PER_STAGE = 4  # which leaves a pipeline idle for a fifth of the time
_MOST_CHECKPOINTING_LEVELS = 32  # a deeper model is checkpointed several blocks at a time


@dataclass(frozen=True)
class Layout:
    """As a checkpoint stores it. A field that is added needs a default."""

    replicate: int
    shard: int
    micro_batch_tokens: int
    recompute: str
    reshard: bool
    compile: bool
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1
    pipeline_chunks: int = 1
    recompute_every: int = 2
    offload: bool = False
    swap_activations: bool = False
    attention: str = "auto"  # the kernel, which may have been chosen by timing
    recompute_blocks: int | None = None  # if given, selective checkpoints the first blocks instead of every n-th
    micro_batch_rows: int | None = None  # for a model without FSDP

    @property
    def degrees(self) -> ParallelDims:
        return ParallelDims(**{field.name: getattr(self, field.name) for field in fields(ParallelDims)})

    @property
    def activation_policy(self) -> ActivationPolicy:
        return ActivationPolicy(self.recompute, self.recompute_every, self.swap_activations, self.recompute_blocks)

    def __str__(self) -> str:
        shown = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        shown.pop("attention", None)
        return ", ".join(f"{key} {str(value).lower()}" for key, value in shown.items())


@dataclass(frozen=True)
class Workload:
    """The work of a step, and the devices that share it."""

    cost: Cost
    device: str
    processes: int
    longest_row: int
    rows_per_step: int


def sizes(asked: schema.Layout, load: Workload) -> list[int]:
    """The micro-batch sizes to consider, the fastest first."""
    if asked.micro_batch_tokens != "auto":
        if asked.micro_batch_tokens < load.longest_row:
            raise InputError(
                f"layout.micro_batch_tokens = {asked.micro_batch_tokens} is less than the longest row, of "
                f"{load.longest_row} tokens; raise it, or lower data.seq_len"
            )
        return [asked.micro_batch_tokens]
    degrees = axes(asked, load.processes)
    enough = _ENOUGH_TOKENS[load.device] * degrees.context
    if degrees.pipeline > 1:
        enough = min(enough, _tokens_per_hand(degrees, load) // (_PASSES_PER_STAGE * degrees.pipeline))
    elif load.device == "cuda" and degrees.replicate * degrees.shard > 1:
        # Documents are balanced by cost, so with room to spare a rank could get more tokens than were predicted for.
        enough = min(enough, _tokens_per_hand(degrees, load))
    return sorted({max(load.longest_row, enough >> halvings) for halvings in range(6)}, reverse=True)


def reshards(asked: schema.Layout, load: Workload) -> list[bool]:
    """The values of `reshard` to consider, the fastest first."""
    if asked.reshard != "auto":
        return [asked.reshard]
    if asked.pipeline_schedule == "zero_bubble" or asked.compiled_autograd:
        return [False]
    if asked.offload:
        return [True]
    degrees = axes(asked, load.processes)
    if load.device != "cuda" and degrees.shard > 1 and _tokens_per_hand(degrees, load) <= sizes(asked, load)[0]:
        return [True]  # on a CPU the ranks share one memory, and whole copies would save just one gather
    return [False, True] if load.processes > 1 else [False]


def checkpointings(asked: schema.Layout, layout: Layout, blocks: int) -> list[Layout]:
    """`layout` with each amount of activation checkpointing to consider, the least first."""
    if asked.recompute != "auto":
        first = None if asked.recompute_blocks == "auto" else asked.recompute_blocks
        return [replace(layout, recompute=asked.recompute, recompute_blocks=first)]
    per_stage = -(-blocks // (layout.pipeline * layout.pipeline_chunks))
    stride = -(-per_stage // _MOST_CHECKPOINTING_LEVELS)
    counts: Sequence[int | None] = range(stride, per_stage, stride)
    if asked.recompute_every != Layout.recompute_every:  # the user has said which blocks selective means
        counts = [None]
    levels = [("none", None), *(("selective", count) for count in counts), ("full", None)]
    return [replace(layout, recompute=recompute, recompute_blocks=count) for recompute, count in levels]


def preferred(fitting: Sequence[Layout]) -> Layout:
    """Of layouts on the same axes that all fit, which come with the fastest first.

    Activation checkpointing is used only where it is needed to fit, or to save some of FSDP's traffic.
    """
    if any(layout.recompute == "none" and not layout.reshard for layout in fitting):
        return next(layout for layout in fitting if layout.recompute == "none")
    return fitting[0]


def compiles(asked: schema.Layout, load: Workload, worth_compiling: bool | None) -> bool:
    if asked.compile != "auto":
        return asked.compile
    return asked.tensor_overlap or (load.device == "cuda" if worth_compiling is None else worth_compiling)


def as_asked(asked: schema.Layout, degrees: ParallelDims, compile: bool) -> Layout:
    """The size of a pass, recomputation and resharding are still to be chosen."""
    return Layout(
        **asdict(degrees), micro_batch_tokens=0, recompute="none", reshard=False, compile=compile,
        pipeline_chunks=chunks(asked, degrees.pipeline), recompute_every=asked.recompute_every,
        offload=asked.offload, swap_activations=asked.swap_activations,
    )  # fmt: skip


def _tokens_per_hand(degrees: ParallelDims, load: Workload) -> int:
    return -(-load.rows_per_step // (degrees.replicate * degrees.shard)) * load.longest_row
