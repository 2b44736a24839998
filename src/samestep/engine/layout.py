"""A resolved layout, and the values that `auto` may choose for it. They change speed and memory, never the result."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from samestep.config import schema
from samestep.engine.divisibility import pipeline_chunks, resolve_degrees
from samestep.errors import InputError
from samestep.models.activations import ActivationPolicy
from samestep.models.cost import Cost
from samestep.parallel.mesh import ParallelDims

# The tokens per micro-batch beyond which matrix multiplications get no faster.
_ENOUGH_TOKENS = {"cuda": 16384, "mps": 4096, "cpu": 2048}
_MICRO_BATCHES_PER_STAGE = 4  # which leaves a pipeline idle for a fifth of the time
_MAX_CHECKPOINTING_LEVELS = 32  # a deeper model is checkpointed several blocks at a time


@dataclass(frozen=True)
class Layout:
    """Checkpoints store these fields, so a new one needs a default."""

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
    micro_batch_rows: int | None = None  # for images, audio and a user's items
    padded: bool = False  # for a run that began on padded rows, and whose dropout masks depend on their shape
    #: In a bitwise run, the size of the micro-batches. `micro_batch_tokens` is then the largest that one can get.
    fixed_tokens: int | None = None

    @property
    def bitwise(self) -> bool:
        return self.fixed_tokens is not None

    @property
    def degrees(self) -> ParallelDims:
        return ParallelDims(**{field.name: getattr(self, field.name) for field in fields(ParallelDims)})

    @property
    def activation_policy(self) -> ActivationPolicy:
        return ActivationPolicy(self.recompute, self.recompute_every, self.swap_activations, self.recompute_blocks)

    def __str__(self) -> str:
        shown = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        shown.pop("attention", None)
        shown.pop("fixed_tokens", None)
        return ", ".join(f"{key} {str(value).lower()}" for key, value in shown.items())


@dataclass(frozen=True)
class Workload:
    """The work of a step, and the devices that share it."""

    cost: Cost
    device: str
    processes: int
    longest_row: int
    rows_per_step: int


def micro_batch_sizes(requested: schema.Layout, workload: Workload) -> list[int]:
    """The micro-batch sizes to consider, the fastest first."""
    if requested.micro_batch_tokens != "auto":
        if requested.micro_batch_tokens < workload.longest_row:
            raise InputError(
                f"layout.micro_batch_tokens = {requested.micro_batch_tokens} is less than the longest row, of "
                f"{workload.longest_row} tokens; raise it, or lower data.seq_len"
            )
        return [requested.micro_batch_tokens]
    degrees = resolve_degrees(requested, workload.processes)
    largest = _ENOUGH_TOKENS[workload.device] * degrees.context
    if degrees.pipeline > 1:
        largest = min(largest, _tokens_per_dp_rank(degrees, workload) // (_MICRO_BATCHES_PER_STAGE * degrees.pipeline))
    elif workload.device == "cuda" and degrees.replicate * degrees.shard > 1:
        # Documents are balanced by cost, so spare room could give a rank more tokens than the prediction assumed.
        largest = min(largest, _tokens_per_dp_rank(degrees, workload))
    return sorted({max(workload.longest_row, largest >> halvings) for halvings in range(6)}, reverse=True)


def reshard_options(requested: schema.Layout, workload: Workload) -> list[bool]:
    """The values of `reshard` to consider, the fastest first."""
    if requested.reshard != "auto":
        return [requested.reshard]
    if requested.pipeline_schedule == "zero_bubble" or requested.compiled_autograd:
        return [False]
    if requested.offload:
        return [True]
    degrees = resolve_degrees(requested, workload.processes)
    one_micro_batch = _tokens_per_dp_rank(degrees, workload) <= micro_batch_sizes(requested, workload)[0]
    if workload.device != "cuda" and degrees.shard > 1 and one_micro_batch:
        return [True]  # CPU ranks share the host's memory, and keeping full weights would save only one gather
    return [False, True] if workload.processes > 1 else [False]


def checkpointing_levels(requested: schema.Layout, layout: Layout, blocks: int) -> list[Layout]:
    """`layout` with each level of activation checkpointing to consider, the lowest first."""
    if requested.recompute != "auto":
        first = None if requested.recompute_blocks == "auto" else requested.recompute_blocks
        return [replace(layout, recompute=requested.recompute, recompute_blocks=first)]
    per_stage = -(-blocks // (layout.pipeline * layout.pipeline_chunks))
    stride = -(-per_stage // _MAX_CHECKPOINTING_LEVELS)
    counts: Sequence[int | None] = range(stride, per_stage, stride)
    if requested.recompute_every != Layout.recompute_every:  # the user has chosen which blocks `selective` checkpoints
        counts = [None]
    levels = [("none", None), *(("selective", count) for count in counts), ("full", None)]
    return [replace(layout, recompute=recompute, recompute_blocks=count) for recompute, count in levels]


def preferred(fitting: Sequence[Layout]) -> Layout:
    """Choose among layouts that have the same degrees, all fit, and are sorted with the fastest first.

    Activation checkpointing is used only where it is needed to fit, or to save some of FSDP's traffic.
    """
    if any(layout.recompute == "none" and not layout.reshard for layout in fitting):
        return next(layout for layout in fitting if layout.recompute == "none")
    return fitting[0]


def should_compile(requested: schema.Layout, workload: Workload, worth_compiling: bool | None) -> bool:
    if requested.compile != "auto":
        return requested.compile
    return requested.tensor_overlap or (workload.device == "cuda" if worth_compiling is None else worth_compiling)


def base_layout(requested: schema.Layout, degrees: ParallelDims, compile: bool) -> Layout:
    """The config's layout, with placeholders for the micro-batch size, activation checkpointing and resharding."""
    return Layout(
        **asdict(degrees), micro_batch_tokens=0, recompute="none", reshard=False, compile=compile,
        pipeline_chunks=pipeline_chunks(requested, degrees.pipeline), recompute_every=requested.recompute_every,
        offload=requested.offload, swap_activations=requested.swap_activations,
        micro_batch_rows=None if requested.micro_batch_rows == "auto" else requested.micro_batch_rows,
    )  # fmt: skip


def teacher_layout(student: Layout) -> Layout:
    """A teacher is sharded over all ranks of one of the student's replicas, and gathers one block at a time."""
    shard = student.shard * student.tensor * student.context * student.pipeline
    tokens = student.micro_batch_tokens // student.context
    inherited: dict[str, Any] = {"offload": student.offload, "fixed_tokens": student.fixed_tokens}
    return Layout(student.replicate, shard, tokens, "none", reshard=True, compile=False, **inherited)


def _tokens_per_dp_rank(degrees: ParallelDims, workload: Workload) -> int:
    return -(-workload.rows_per_step // (degrees.replicate * degrees.shard)) * workload.longest_row
