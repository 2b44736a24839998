"""A step's time by formula. docs/planning.md explains it, and sets it beside published figures."""

from dataclasses import dataclass
from typing import NamedTuple

from samestep.engine.layout import Layout
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import kept_per_token, recomputed

_HALF_SPEED_SIDE = 256  # a matrix product with a side this short runs at half speed
_ATTENTION_SHARE = 0.35  # of the peak
_MEMORY_SHARE = 0.8
_BLOCK_S = {False: 2e-3, True: 1e-3}  # that the host needs to launch a block's pass, eager and compiled
_COMPILED_TRIPS = 4  # through memory, of each number that a block keeps
_UPDATE_BYTES = 40  # per weight
_NEVER_HIDDEN = 0.1  # of traffic that runs beside the computation
_HOST_BYTES_PER_S = 20e9


@dataclass(frozen=True)
class Fit:
    """The only figures that were fitted: see benchmarks/published.py."""

    product_share: float = 0.56  # of the peak, in a large matrix product
    fp8_speedup: float = 1.4
    eager_trips: float = 16


class Time(NamedTuple):
    """Seconds of one step."""

    compute: float
    communication: float  # that the computation does not hide
    bubble: float

    @property
    def total(self) -> float:
        return sum(self)


def step_time(job: Job, sizes: Sizes, layout: Layout, fit: Fit = Fit()) -> Time:
    passes, held = job.passes(layout), sizes.blocks_by_rank(layout)
    tokens, full = passes.rows * job.seq_len / layout.context, passes.all_rows / passes.rows
    block, head = _block_s(job, sizes, layout, tokens, fit), _head_s(job, sizes, layout, tokens, fit)
    talk = _within_block_s(job, sizes, layout, tokens)
    rank = max(range(len(held)), key=lambda at: held[at] * (block + talk) + head * (at == len(held) - 1))
    computing, talking = held[rank] * block + head * (rank == len(held) - 1), held[rank] * talk

    bubble, chunks = 0.0, layout.pipeline_chunks
    if layout.pipeline > 1:
        message = tokens * sizes.cost.hidden * job.dtype.itemsize / layout.tensor
        talking += 2 * chunks * job.cluster.trade_s(2 * message, 2, job.cluster.size // layout.pipeline)
        turns = max(full + (layout.pipeline - 1) / chunks, layout.pipeline + (full - 1) / chunks)
        bubble = (turns - full) * (computing + talking)
        if job.config.layout.pipeline_schedule == "zero_bubble" and full >= layout.pipeline:
            bubble /= 3
    trains = sizes.cost.trainable * layout.replicate / job.cluster.size
    speed = _HOST_BYTES_PER_S if layout.offload else _memory_speed(job)
    weights = _weights_s(job, sizes, layout, held[rank], computing)
    return Time(full * computing + trains * _UPDATE_BYTES / speed, full * talking + weights, bubble)


def peak_flops(job: Job) -> float:
    """Of one device. For fp8 it is bf16's, as is the custom."""
    device = job.cluster.device
    return 1e12 * (device.fp32_tflops if job.precision == "fp32" else device.half_tflops)


def _block_s(job: Job, sizes: Sizes, layout: Layout, tokens: float, fit: Fit) -> float:
    """Forward and backward, for a context rank's `tokens`."""
    cost, peak, again = sizes.cost, peak_flops(job), recomputed(layout, sizes.cost.layers / layout.pipeline)
    flops = cost.flops_per_token / cost.layers * tokens / layout.tensor * (1 + again / (2 + sizes.block_trains))
    routed = 3 * cost.hidden * sizes.routed
    in_experts = routed / max(1, routed + sizes.dense)
    speed = peak * fit.product_share
    dense = speed * _filled(tokens, cost.hidden / layout.tensor) * (fit.fp8_speedup if job.precision == "fp8" else 1)
    products = flops * (1 - in_experts) / dense
    if in_experts:
        rows = tokens / layout.tensor * sizes.choices * layout.expert / sizes.divisible.experts
        products += flops * in_experts / (speed * _filled(rows, sizes.routed / sizes.choices))
    forwards = again + _exchanges_keys(job, sizes, layout)
    pairs = tokens * (job.seq_len + 1) / 2 / layout.tensor
    attention = cost.flops_per_pair / cost.layers * pairs * (1 + forwards / 3) / (peak * _ATTENTION_SHARE)
    trips = (_COMPILED_TRIPS if layout.compile else fit.eager_trips) * (1 + (again or layout.recompute != "none") / 3)
    kept = kept_per_token(job, sizes, layout) * tokens * job.dtype.itemsize
    summing = 10 * sizes.block_on(layout) * sizes.block_trains  # a gradient is read, and added to one in fp32
    seconds = products + attention + (kept * trips + summing) / _memory_speed(job)
    swapping = 2 * kept * (1 - again) / _HOST_BYTES_PER_S if layout.swap_activations else 0
    return max(seconds, swapping, _BLOCK_S[layout.compile] * (1 + again / 3))


def _head_s(job: Job, sizes: Sizes, layout: Layout, tokens: float, fit: Fit) -> float:
    speed = peak_flops(job) * fit.product_share * _filled(tokens, sizes.cost.hidden)
    logits = sizes.head / sizes.cost.hidden * (8 if layout.compile else 48)
    return tokens / layout.tensor * (sizes.cost.flops_per_target / speed + logits / _memory_speed(job))


def _within_block_s(job: Job, sizes: Sizes, layout: Layout, tokens: float) -> float:
    """What the tensor, context and expert axes send in one block's pass. The block waits for it."""
    cluster, hidden, tensor = job.cluster, sizes.cost.hidden, layout.tensor
    per_number, ways = tokens * job.dtype.itemsize, 2 + recomputed(layout, sizes.cost.layers / layout.pipeline)
    regions = 2 if sizes.mlp * 4 > hidden else 1
    seconds = 2 * regions * ways * cluster.ring_s(per_number * hidden, tensor, 1)
    if job.config.layout.tensor_overlap:
        seconds /= 2
    if _exchanges_keys(job, sizes, layout):  # their gradients go home in fp32
        keys = per_number * layout.context * 2 * sizes.keys / tensor
        seconds += (ways + 4 / job.dtype.itemsize) * cluster.ring_s(keys, layout.context, tensor)
    else:
        for width in (sizes.queries, sizes.keys):
            seconds += 2 * ways * cluster.trade_s(per_number * width / tensor, layout.context, tensor)
    return seconds + 2 * ways * cluster.trade_s(per_number * sizes.choices * hidden / tensor, layout.expert, tensor)


def _weights_s(job: Job, sizes: Sizes, layout: Layout, blocks: int, pass_s: float) -> float:
    """What gathering weights and reducing gradients add to a step."""
    cluster, shards, tensor = job.cluster, layout.shard * layout.context, layout.tensor
    size, wide = job.dtype.itemsize, 4 if job.config.layout.reduce_dtype == "fp32" else 2

    def of_block(bytes_each: float) -> float:
        dense = cluster.ring_s(sizes.dense / tensor * bytes_each, shards, tensor)
        experts = sizes.experts / layout.expert * bytes_each
        seconds = dense + cluster.ring_s(experts, shards * tensor // layout.expert, layout.expert)
        stored = (sizes.dense + sizes.experts) / (shards * tensor) * bytes_each
        return seconds + layout.offload * stored / _HOST_BYTES_PER_S

    def exposed(seconds: float, beside: float) -> float:
        return max(_NEVER_HIDDEN * seconds, seconds - beside)

    gather, reduce, ends = of_block(size), of_block(wide * sizes.block_trains), sizes.ends_on(layout, 0)
    own = sizes.cost.trainable * layout.replicate / cluster.size
    replicas = 2 * blocks * cluster.ring_s(own * wide / blocks, layout.replicate, shards * tensor)
    # Nothing runs beside the first gather and the last reduction, or beside those of the embeddings.
    edges = cluster.ring_s(ends * (size + wide * sizes.ends_train), shards, tensor) + gather + reduce
    count, piped = job.passes(layout).count, layout.pipeline > 1
    forward, backward = (exposed(blocks * gather, pass_s / 3), 2 * pass_s / 3)
    if not layout.reshard:
        return edges + forward + exposed(blocks * reduce + replicas, 0 if piped else backward)
    each, final = (exposed(blocks * (gather + reduce) + more, backward) for more in (replicas * piped, replicas))
    return count * (edges + forward) + (count - 1) * each + final


def _exchanges_keys(job: Job, sizes: Sizes, layout: Layout) -> bool:
    way = job.config.layout.context_exchange
    if way == "auto":
        return sizes.divisible.heads_per_rank(layout.tensor)[1] % layout.context > 0
    return layout.context > 1 and way != "heads"


def _filled(rows: float, columns: float) -> float:
    return 1 / (1 + _HALF_SPEED_SIDE / rows + _HALF_SPEED_SIDE / columns)


def _memory_speed(job: Job) -> float:
    return job.cluster.device.memory_gb_per_s * 1e9 * _MEMORY_SHARE
