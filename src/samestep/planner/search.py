"""Ranks every layout that the config leaves open by formula, and checks the memory of the best with a trace."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import prod
from typing import Any

from samestep.config import schema
from samestep.engine import layout as layouts
from samestep.engine.divisibility import check_degrees
from samestep.engine.layout import Layout
from samestep.errors import InputError, first_line
from samestep.parallel.mesh import ParallelDims
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import Memory, estimate, with_teacher
from samestep.planner.timing import StepTime, step_time

log = logging.getLogger(__name__)

AXES = ("replicate", "shard", "tensor", "context", "pipeline", "expert")
FORMULA_ONLY = "Memory is predicted by formula only, because"
_FORMULA_MARGIN = 1.15  # a layout that the formula puts over the limit by up to this factor may still fit
_MAX_TRACES = 6
_TRACE_BUDGET = 60  # blocks times micro-batches, over all traces. It applies once a traced layout fits


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    memory: Memory
    time: StepTime
    stage: int  # the pipeline rank that needs the most memory
    traced: bool = False  # whether `memory` comes from a trace and not from the formula


def with_auto_axes(requested: schema.Layout, bitwise: bool = False) -> schema.Layout:
    """Set each axis that the user left out to `auto`. A bitwise run's model axes are in its recipe, and stay."""
    axes = ("replicate", "shard") if bitwise else AXES
    return requested.model_copy(update={axis: "auto" for axis in axes if axis not in requested.model_fields_set})


def overrides(layout: Layout) -> dict[str, Any]:
    """The `layout` config keys that reproduce `layout`."""
    keys = [*AXES, *["pipeline_chunks"] * (layout.pipeline > 1), "micro_batch_tokens", "recompute"]
    keys += [*["recompute_blocks"] * (layout.recompute_blocks is not None), "reshard"]
    values = {key: getattr(layout, key) for key in keys}
    if layout.recompute != "selective" and layout.recompute_every != Layout.recompute_every:
        values["recompute_every"] = Layout.recompute_every  # the config's check refuses another value here
    return values


def ranked_candidates(job: Job, sizes: Sizes) -> list[Candidate]:
    """All layouts, the fastest first, whether or not they fit."""
    candidates = [
        Candidate(layout, memory, step_time(job, sizes, layout), stage)
        for degrees in _all_degrees(job.config.layout, job.cluster.size)
        for variant in _variants(job, sizes, degrees)
        for layout, memory, stage in _checkpointing_levels(job, sizes, variant)
    ]
    return sorted(candidates, key=lambda candidate: (candidate.time.total, candidate.memory.total))


def require_any(candidates: list[Candidate], model: Any, job: Job) -> None:
    if not candidates:
        check_degrees(model, job.config.layout, job.cluster.size)  # this usually raises, with the exact cause
        raise InputError(f"no layout on {job.cluster.size} devices has the axes that are set; set fewer of them")


def best_fitting(candidates: list[Candidate], usable_bytes: float) -> list[Candidate]:
    """For each combination of parallel degrees, the best candidate that fits."""
    return _best_per_degrees([candidate for candidate in candidates if candidate.memory.total <= usable_bytes])


def trace_best(job: Job, sizes: Sizes, candidates: list[Candidate], count: int = 3) -> list[Candidate]:
    """Trace the `count` best candidates that may fit, and return all candidates with their memory corrected."""
    from samestep.planner.trace import trace_cost, traced_memory

    if job.architecture.media:  # a tower's code reads the sizes of its images, which fake tensors lack
        return candidates
    if obstacle := _why_untraceable(job, sizes):
        log.warning(f"{FORMULA_ONLY} {obstacle}")
        return candidates
    limit, spent = job.cluster.usable_bytes, 0
    corrected: set[ParallelDims] = set()
    for traces in range(_MAX_TRACES):
        margin = _FORMULA_MARGIN if traces < 2 else 1
        may_fit = [c for c in candidates if c.memory.total <= limit * (1 if c.layout.degrees in corrected else margin)]
        best = _best_per_degrees(may_fit)[:count]
        if (chosen := next((candidate for candidate in best if not candidate.traced), None)) is None:
            break
        spent += trace_cost(job, sizes, chosen.layout, chosen.stage)
        if spent > _TRACE_BUDGET and any(candidate.traced for candidate in best):
            break
        try:
            memory = with_teacher(traced_memory(job, sizes, chosen.layout, chosen.stage), job, sizes, chosen.layout)
        except InputError as error:  # only a forward pass shows that some models cannot be split into stages
            without_pipeline = [candidate for candidate in candidates if candidate.layout.pipeline == 1]
            if chosen.layout.pipeline == 1 or not without_pipeline:
                raise
            log.warning(f"Leaving out layouts with a pipeline: {error}")
            return trace_best(job, sizes, without_pipeline, count)
        except Exception as error:  # a model's code may need the values of its tensors
            log.warning(f"{FORMULA_ONLY} this model's step cannot be traced: {first_line(error)}")
            break
        candidates = [_corrected(candidate, chosen, memory) for candidate in candidates]
        corrected.add(chosen.layout.degrees)
    return candidates


def _best_per_degrees(candidates: list[Candidate]) -> list[Candidate]:
    variants: dict[ParallelDims, list[Layout]] = {}
    for candidate in candidates:
        variants.setdefault(candidate.layout.degrees, []).append(candidate.layout)
    best = set(map(layouts.preferred, variants.values()))
    return [candidate for candidate in candidates if candidate.layout in best]


def _corrected(candidate: Candidate, traced: Candidate, memory: Memory) -> Candidate:
    """The formula's relative error for the traced layout holds roughly for all layouts with the same degrees."""
    if candidate is traced:
        return replace(candidate, memory=memory, traced=True)
    if candidate.traced or candidate.layout.degrees != traced.layout.degrees:
        return candidate
    return replace(candidate, memory=Memory(*(part * memory.total / traced.memory.total for part in candidate.memory)))


def _why_untraceable(job: Job, sizes: Sizes) -> str | None:
    if job.on_gpus and (job.config.layout.offload or job.config.layout.swap_activations):
        return "a trace cannot tell the host's memory from the GPU's"
    return sizes.divisible.no_packing and f"the model cannot be packed ({sizes.divisible.no_packing})"


def _all_degrees(requested: schema.Layout, processes: int) -> Iterator[ParallelDims]:
    divisors = [n for n in range(1, processes + 1) if processes % n == 0]
    allowed = {axis: divisors if (n := getattr(requested, axis)) == "auto" else [n] for axis in AXES}
    combinations: list[tuple[int, ...]] = [()]
    for axis in ("replicate", "tensor", "context", "pipeline"):
        combinations = [(*c, n) for c in combinations for n in allowed[axis] if processes % (prod(c) * n) == 0]
    for (replicate, tensor, context, pipeline), expert in product(combinations, allowed["expert"]):
        if (shard := processes // (replicate * tensor * context * pipeline)) in allowed["shard"]:
            yield ParallelDims(replicate, shard, tensor, context, pipeline, expert)


def _variants(job: Job, sizes: Sizes, degrees: ParallelDims) -> Iterator[Layout]:
    """The layouts with these degrees: each number of pipeline chunks, micro-batch size and resharding."""
    requested = job.config.layout.model_copy(update=asdict(degrees))
    if sizes.divisible.problem(requested, degrees) or job.seq_len < degrees.context * degrees.tensor:
        return
    base = layouts.base_layout(requested, degrees, job.compile)
    chunks = [base.pipeline_chunks]
    if degrees.pipeline > 1 and requested.pipeline_chunks == "auto" and requested.pipeline_schedule != "1f1b":
        chunks += [n for n in (2, 4) if chunks[0] < n <= sizes.divisible.blocks // degrees.pipeline]
    tokens = layouts.micro_batch_sizes(requested, job.workload(sizes.cost))
    if requested.micro_batch_tokens == "auto":  # leave no spare room, which shorter rows would fill unplanned
        rows = (job.micro_batches(replace(base, micro_batch_tokens=size)).rows for size in tokens)
        tokens = sorted({count * job.seq_len for count in (1, *rows)})
    reshards: list[Any] = [False, True] if requested.reshard == "auto" else [requested.reshard]
    uses_fsdp = job.cluster.size > 1 or requested.offload
    if requested.pipeline_schedule == "zero_bubble" or requested.compiled_autograd or not uses_fsdp:
        reshards = reshards[:1]
    for count, size, reshard in product(chunks, tokens, reshards):
        yield replace(base, pipeline_chunks=count, micro_batch_tokens=size, reshard=reshard)


def _checkpointing_levels(job: Job, sizes: Sizes, variant: Layout) -> Iterator[tuple[Layout, Memory, int]]:
    """Each level of activation checkpointing that a trace might show to be the lowest that fits, and the highest."""
    *levels, highest = layouts.checkpointing_levels(job.config.layout, variant, sizes.cost.layers)
    limit, smallest = job.cluster.usable_bytes, estimate(job, sizes, highest)
    for layout in levels if smallest[0].total <= limit * _FORMULA_MARGIN else ():
        memory, stage = estimate(job, sizes, layout)
        if memory.total <= limit * _FORMULA_MARGIN:
            yield layout, memory, stage
        if memory.total <= limit / _FORMULA_MARGIN:
            break
    yield highest, *smallest
