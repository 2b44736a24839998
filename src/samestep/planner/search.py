"""Trying every layout that the config leaves open, and confirming the best by a trace."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import prod
from typing import Any

from samestep.config import schema
from samestep.engine import layout as layouts
from samestep.engine.divisibility import checked
from samestep.engine.layout import Layout
from samestep.errors import InputError, first_line
from samestep.parallel.mesh import ParallelDims
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import Memory, estimate
from samestep.planner.timing import Time, step_time

log = logging.getLogger(__name__)

AXES = ("replicate", "shard", "tensor", "context", "pipeline", "expert")
_MOST_CHUNKS = 4
_DOUBT = 1.15  # a layout that the formula puts this little over the limit may still fit
_CONFIRMED, _MOST_TRACES = 3, 6
_TRACE_WORK = 60  # passes through a block. It limits only the traces after the first layout that fits


@dataclass(frozen=True)
class Option:
    layout: Layout
    memory: Memory
    time: Time
    stage: int  # of the pipeline, that `memory` is for
    traced: bool = False


def opened(asked: schema.Layout) -> schema.Layout:
    """With `auto` for each axis that the user did not set."""
    return asked.model_copy(update={axis: "auto" for axis in AXES if axis not in asked.model_fields_set})


def overrides(layout: Layout) -> dict[str, Any]:
    """The `layout` keys that give it."""
    keys = [*AXES, *["pipeline_chunks"] * (layout.pipeline > 1), "micro_batch_tokens", "recompute"]
    keys += [*["recompute_blocks"] * (layout.recompute_blocks is not None), "reshard"]
    values, usual = {key: getattr(layout, key) for key in keys}, schema.Layout().recompute_every
    unused = layout.recompute != "selective" and layout.recompute_every != usual  # which a config may not have
    return values | ({"recompute_every": usual} if unused else {})


def options(job: Job, sizes: Sizes) -> list[Option]:
    """By formula, the fastest first, whether or not they fit."""
    found = []
    for degrees in _degrees(job.config.layout, job.cluster.size):
        for variant in _variants(job, sizes, degrees):
            for layout, memory, stage in _worth_timing(job, sizes, variant):
                found.append(Option(layout, memory, step_time(job, sizes, layout), stage))
    return sorted(found, key=lambda option: (option.time.total, option.memory.total))


def require_one(found: list[Option], model: Any, job: Job) -> None:
    if not found:
        checked(model, job.config.layout, job.cluster.size)  # which mostly knows why
        raise InputError(f"no layout with the axes that are set works on {job.cluster.size} devices; set fewer")


def fitting(found: list[Option], usable_bytes: float) -> list[Option]:
    """For each choice of degrees, the best that fits."""
    return _best_for_each_degrees([option for option in found if option.memory.total <= usable_bytes])


def confirmed(job: Job, sizes: Sizes, found: list[Option], wanted: int = _CONFIRMED) -> list[Option]:
    """`found`, with the memory of the best that may fit taken from a trace."""
    from samestep.planner.trace import traced_memory, work

    if obstacle := _untraceable(job, sizes):
        log.warning(f"Memory is by formula only, since {obstacle}")
        return found
    limit, spent = job.cluster.usable_bytes, 0
    corrected: set[ParallelDims] = set()
    for traces in range(_MOST_TRACES):
        doubt = _DOUBT if traces < 2 else 1
        best = _best_for_each_degrees(
            [each for each in found if each.memory.total <= limit * (1 if each.layout.degrees in corrected else doubt)]
        )[:wanted]
        if (option := next((each for each in best if not each.traced), None)) is None:
            break
        spent += work(job, sizes, option.layout, option.stage)
        if spent > _TRACE_WORK and any(each.traced for each in best):
            break
        try:
            memory = traced_memory(job, sizes, option.layout, option.stage)
        except InputError as error:  # some models show only in a pass that they cannot be cut into stages
            unpiped = [other for other in found if other.layout.pipeline == 1]
            if option.layout.pipeline == 1 or not unpiped:
                raise
            log.warning(f"Leaving pipelines out: {error}")
            return confirmed(job, sizes, unpiped, wanted)
        except Exception as error:  # whatever a model does that needs values
            log.warning(f"Memory is by formula only, since this model's step cannot be traced: {first_line(error)}")
            break
        found = [_after_trace(each, option, memory) for each in found]
        corrected.add(option.layout.degrees)
    return found


def _best_for_each_degrees(found: list[Option]) -> list[Option]:
    variants: dict[ParallelDims, list[Layout]] = {}
    for option in found:
        variants.setdefault(option.layout.degrees, []).append(option.layout)
    best = set(map(layouts.preferred, variants.values()))
    return [option for option in found if option.layout in best]


def _after_trace(option: Option, traced: Option, memory: Memory) -> Option:
    """The formula's error for one layout holds roughly for the others with the same degrees."""
    if option is traced:
        return replace(option, memory=memory, traced=True)
    if option.traced or option.layout.degrees != traced.layout.degrees:
        return option
    return replace(option, memory=Memory(*(part * memory.total / traced.memory.total for part in option.memory)))


def _untraceable(job: Job, sizes: Sizes) -> str | None:
    asked = job.config.layout
    if job.on_gpus and (asked.offload or asked.swap_activations):
        return "a trace cannot tell the host's memory from the GPU's"
    return sizes.divisible.no_context and f"the model cannot be packed ({sizes.divisible.no_context})"


def _degrees(asked: schema.Layout, processes: int) -> Iterator[ParallelDims]:
    divisors = [n for n in range(1, processes + 1) if processes % n == 0]
    allowed = {axis: divisors if (n := getattr(asked, axis)) == "auto" else [n] for axis in AXES}
    chosen: list[tuple[int, ...]] = [()]
    for axis in ("replicate", "tensor", "context", "pipeline"):
        chosen = [(*some, n) for some in chosen for n in allowed[axis] if processes % (prod(some) * n) == 0]
    for replicate, tensor, context, pipeline in chosen:
        if (shard := processes // (replicate * tensor * context * pipeline)) in allowed["shard"]:
            yield from (
                ParallelDims(replicate, shard, tensor, context, pipeline, expert) for expert in allowed["expert"]
            )


def _variants(job: Job, sizes: Sizes, degrees: ParallelDims) -> Iterator[Layout]:
    asked = job.config.layout.model_copy(update=asdict(degrees))
    if sizes.divisible.problem(asked, degrees) or job.seq_len < degrees.context * degrees.tensor:
        return
    cluster, load = job.cluster, job.load(sizes.cost)
    given = layouts.as_asked(asked, degrees, job.compile)
    chunks = [given.pipeline_chunks]
    if degrees.pipeline > 1 and asked.pipeline_chunks == "auto" and asked.pipeline_schedule != "1f1b":
        chunks += [n for n in (2, _MOST_CHUNKS) if chunks[0] < n <= sizes.divisible.blocks // degrees.pipeline]
    tokens = layouts.sizes(asked, load)
    if asked.micro_batch_tokens == "auto":  # no more than the plan counts on: shorter rows would fill the rest
        fullest = (job.passes(replace(given, micro_batch_tokens=size)).rows for size in tokens)
        tokens = sorted({count * job.seq_len for count in (1, *fullest)})
    reshards: list[Any] = [False, True] if asked.reshard == "auto" else [asked.reshard]
    if asked.pipeline_schedule == "zero_bubble" or asked.compiled_autograd or (cluster.size == 1 and not asked.offload):
        reshards = reshards[:1]
    for count, size, reshard in product(chunks, tokens, reshards):
        yield replace(given, pipeline_chunks=count, micro_batch_tokens=size, reshard=reshard)


def _worth_timing(job: Job, sizes: Sizes, variant: Layout) -> Iterator[tuple[Layout, Memory, int]]:
    """The amounts of checkpointing that a trace could show to be the least that fits, and the largest amount."""
    *levels, most = layouts.checkpointings(job.config.layout, variant, sizes.cost.layers)
    limit, smallest = job.cluster.usable_bytes, estimate(job, sizes, most)
    for layout in levels if smallest[0].total <= limit * _DOUBT else ():
        memory, stage = estimate(job, sizes, layout)
        if memory.total <= limit * _DOUBT:
            yield layout, memory, stage
        if memory.total <= limit / _DOUBT:
            break
    yield most, *smallest
