"""The step time formula. docs/planning.md compares it with published throughputs.

A step takes its compute, the communication that compute does not hide, and the pipeline bubble, on the slowest stage.
FSDP's collectives overlap with compute, except the first all-gather, the last reduction and those of the embeddings.
The messages of the model axes do not, and sliding windows are ignored.
"""

from dataclasses import dataclass
from typing import NamedTuple

from samestep.engine.hardware import peak_in
from samestep.engine.layout import Layout, teacher_layout
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import block_activations, checkpointed_share

_HALF_SPEED_SIDE = 256  # a matrix multiplication with a dimension this small runs at half speed
_ATTENTION_EFFICIENCY, _MEMORY_EFFICIENCY = 0.35, 0.8  # of the peak FLOP/s, and of the memory bandwidth
_LAUNCH_S = {False: 2e-3, True: 1e-3}  # the host's time for a block's forward and backward pass: eager, compiled
_COMPILED_TRIPS = 4  # how often a compiled block reads or writes each activation that it saves
_UPDATE_BYTES = 40  # the optimizer's memory traffic, per weight
_MIN_EXPOSED = 0.1  # the share of overlapped communication that still delays the step
_HOST_BYTES_PER_S = 20e9


@dataclass(frozen=True)
class Fit:
    """The only constants that were fitted to measurements: see benchmarks/published.py."""

    matmul_efficiency: float = 0.56  # of the peak FLOP/s, in a large matrix multiplication
    fp8_speedup: float = 1.4
    eager_trips: float = 16  # as `_COMPILED_TRIPS`, for an eager block


class StepTime(NamedTuple):
    """In seconds."""

    compute: float
    communication: float  # only the part that does not overlap with computation
    bubble: float

    @property
    def total(self) -> float:
        return sum(self)


def step_time(job: Job, sizes: Sizes, layout: Layout, fit: Fit = Fit()) -> StepTime:
    micro_batches, blocks = job.micro_batches(layout), sizes.blocks_by_rank(layout)
    tokens = micro_batches.rows * job.seq_len / layout.context
    count = micro_batches.total_rows / micro_batches.rows  # of full micro-batches, so it may be fractional
    block_s, head_s = _block_s(job, sizes, layout, tokens, fit), _head_s(job, sizes, layout, tokens, fit)
    collectives_s, last = _block_collectives_s(job, sizes, layout, tokens), len(blocks) - 1
    slowest = max(range(last + 1), key=lambda rank: blocks[rank] * (block_s + collectives_s) + head_s * (rank == last))
    compute, communication = blocks[slowest] * block_s + head_s * (slowest == last), blocks[slowest] * collectives_s

    compute += _tower_s(job, sizes, layout, tokens, fit)

    bubble, chunks = 0.0, layout.pipeline_chunks
    if layout.pipeline > 1:
        message = tokens * sizes.cost.hidden * job.dtype.itemsize / layout.tensor
        communication += 2 * chunks * job.cluster.all_to_all_s(2 * message, 2, job.cluster.size // layout.pipeline)
        slots = max(count + (layout.pipeline - 1) / chunks, layout.pipeline + (count - 1) / chunks)
        bubble = (slots - count) * (compute + communication)
        if job.config.layout.pipeline_schedule == "zero_bubble" and count >= layout.pipeline:
            bubble /= 3
    trainable = sizes.cost.trainable * layout.replicate / job.cluster.size
    update_s = trainable * _UPDATE_BYTES / (_HOST_BYTES_PER_S if layout.offload else _memory_speed(job))
    fsdp_s = _fsdp_s(job, sizes, layout, blocks[slowest], compute)
    teacher_s, gathering_s = _teacher_s(job, layout, fit)
    return StepTime(count * compute + update_s + teacher_s, count * communication + fsdp_s + gathering_s, bubble)


def peak_flops(job: Job) -> float:
    """One device's FLOP/s. By convention, MFU in fp8 is measured against the peak in bf16."""
    device = job.cluster.device
    return 1e12 * peak_in(job.precision, device.half_tflops, device.fp32_tflops)


def _block_s(job: Job, sizes: Sizes, layout: Layout, tokens: float, fit: Fit) -> float:
    """One block's forward and backward pass over a context rank's `tokens`."""
    cost, peak, redone = sizes.cost, peak_flops(job), checkpointed_share(layout, sizes.cost.layers / layout.pipeline)
    flops = cost.flops_per_token / cost.layers * tokens / layout.tensor * (1 + redone / (2 + sizes.block_trainable))
    routed = 3 * cost.hidden * sizes.expert_width
    expert_share, speed = routed / max(1, routed + sizes.dense), peak * fit.matmul_efficiency
    speedup = fit.fp8_speedup if job.precision == "fp8" else 1
    matmuls = flops * (1 - expert_share) / (speed * _utilization(tokens, cost.hidden / layout.tensor) * speedup)
    if expert_share:
        rows = tokens / layout.tensor * sizes.experts_per_token * layout.expert / sizes.divisible.experts
        matmuls += flops * expert_share / (speed * _utilization(rows, sizes.expert_width / sizes.experts_per_token))
    extra_forwards = redone + _exchanges_keys(job, sizes, layout)
    pairs = tokens * (job.seq_len + 1) / 2 / layout.tensor
    attention = cost.flops_per_pair / cost.layers * pairs * (1 + extra_forwards / 3) / (peak * _ATTENTION_EFFICIENCY)
    trips = (_COMPILED_TRIPS if layout.compile else fit.eager_trips) * (1 + (redone or layout.recompute != "none") / 3)
    activations = block_activations(job, sizes, layout) * tokens * job.dtype.itemsize
    accumulation = 10 * sizes.block_weights(layout) * sizes.block_trainable  # bytes moved to add a gradient in fp32
    dequantization = (2 + redone) * (sizes.packed_bytes + sizes.packed * job.dtype.itemsize)  # bytes moved
    device_s = matmuls + attention + (activations * trips + accumulation + dequantization) / _memory_speed(job)
    offload_s = 2 * activations * (1 - redone) / _HOST_BYTES_PER_S if layout.swap_activations else 0
    return max(device_s, offload_s, _LAUNCH_S[layout.compile] * (1 + redone / 3))


def _tower_s(job: Job, sizes: Sizes, layout: Layout, tokens: float, fit: Fit) -> float:
    """A tower's linear layers. Its attention depends on the sizes of the images, which are not known."""
    if not (tower := sizes.tower) or not job.runs_towers:
        return 0
    positions = tower.positions(tokens, tokens / job.seq_len)
    redone = tower.trains * (1 if layout.recompute_blocks else checkpointed_share(layout, tower.blocks))
    speed = peak_flops(job) * fit.matmul_efficiency * _utilization(positions, tower.hidden)
    return positions * tower.flops_per_position * (1 + redone / 3) / speed


def _teacher_s(job: Job, layout: Layout, fit: Fit) -> tuple[float, float]:
    """A step's time for the teacher's forward passes, and the time that gathering its weights adds."""
    if not (teacher := job.teacher):
        return 0, 0
    placed, micro_batches, itemsize = teacher_layout(layout), job.micro_batches(layout), job.dtype.itemsize
    rows = -(-micro_batches.total_rows // (placed.shard // layout.shard))  # whole documents, for each rank
    passes = -(-rows // max(1, micro_batches.rows // layout.context))
    tokens = rows * job.seq_len
    speed = peak_flops(job) * fit.matmul_efficiency * _utilization(tokens / passes, teacher.cost.hidden)
    compute = teacher.cost.flops(tokens, tokens, tokens * (job.seq_len + 1) // 2) / speed
    block = itemsize * teacher.block_weights(placed) - teacher.bytes_saved_by_packing(itemsize)
    gather = job.cluster.ring_s(block, placed.shard, 1) + layout.offload * block / placed.shard / _HOST_BYTES_PER_S
    gathering = passes * teacher.cost.layers * gather
    return compute, max(_MIN_EXPOSED * gathering, gathering - compute)


def _head_s(job: Job, sizes: Sizes, layout: Layout, tokens: float, fit: Fit) -> float:
    speed = peak_flops(job) * fit.matmul_efficiency * _utilization(tokens, sizes.cost.hidden)
    logit_bytes = sizes.head / sizes.cost.hidden * (8 if layout.compile else 48)
    return tokens / layout.tensor * (sizes.cost.flops_per_target / speed + logit_bytes / _memory_speed(job))


def _block_collectives_s(job: Job, sizes: Sizes, layout: Layout, tokens: float) -> float:
    """The tensor, context and expert collectives of one block and micro-batch. The block waits for them."""
    cluster, hidden, tensor = job.cluster, sizes.cost.hidden, layout.tensor
    column_bytes = tokens * job.dtype.itemsize
    passes = 2 + checkpointed_share(layout, sizes.cost.layers / layout.pipeline)  # forward, backward, recomputation
    seconds = 2 * (1 + sizes.has_dense_mlp) * passes * cluster.ring_s(column_bytes * hidden, tensor, 1)
    if job.config.layout.tensor_overlap:
        seconds /= 2
    if _exchanges_keys(job, sizes, layout):  # their gradients are sent back in fp32
        key_bytes = column_bytes * layout.context * 2 * sizes.key_width / tensor
        seconds += (passes + 4 / job.dtype.itemsize) * cluster.ring_s(key_bytes, layout.context, tensor)
    else:
        for width in (sizes.query_width, sizes.key_width):
            seconds += 2 * passes * cluster.all_to_all_s(column_bytes * width / tensor, layout.context, tensor)
    routed_bytes = column_bytes * sizes.experts_per_token * hidden / tensor
    return seconds + 2 * passes * cluster.all_to_all_s(routed_bytes, layout.expert, tensor)


def _fsdp_s(job: Job, sizes: Sizes, layout: Layout, blocks: int, compute_s: float) -> float:
    """The time that gathering weights and reducing gradients add to a step. `compute_s` is one micro-batch's."""
    cluster, shards, tensor = job.cluster, layout.shard * layout.context, layout.tensor
    itemsize, reduce_itemsize = job.dtype.itemsize, 4 if job.config.layout.reduce_dtype == "fp32" else 2

    def per_block(bytes_per_weight: float) -> float:
        seconds = cluster.ring_s(sizes.dense / tensor * bytes_per_weight, shards, tensor)
        experts = sizes.experts / layout.expert * bytes_per_weight
        seconds += cluster.ring_s(experts, shards * tensor // layout.expert, layout.expert)
        stored = (sizes.dense + sizes.experts) / (shards * tensor) * bytes_per_weight
        return seconds + layout.offload * stored / _HOST_BYTES_PER_S

    def exposed(seconds: float, overlapped: float) -> float:
        return max(_MIN_EXPOSED * seconds, seconds - overlapped)

    gather = per_block(itemsize - sizes.bytes_saved_by_packing(itemsize) / max(1, sizes.dense + sizes.experts))
    reduce = per_block(reduce_itemsize * sizes.block_trainable)
    trainable = sizes.cost.trainable * layout.replicate / cluster.size
    all_reduce = 2 * blocks * cluster.ring_s(trainable * reduce_itemsize / blocks, layout.replicate, shards * tensor)
    # Nothing overlaps with the first gather, the last reduction, or the collectives of the embeddings.
    outer_bytes = sizes.outer_weights(layout, 0) * (itemsize + reduce_itemsize * sizes.outer_trainable)
    forward = cluster.ring_s(outer_bytes, shards, tensor) + gather + reduce + exposed(blocks * gather, compute_s / 3)
    count, pipelined, backward_s = job.micro_batches(layout).count, layout.pipeline > 1, 2 * compute_s / 3
    if job.config.train.bitwise:  # every micro-batch sends its gradient, to the replicas too
        ranks = shards * layout.replicate
        sent = blocks * cluster.all_to_all_s(trainable * shards * itemsize / blocks, ranks, tensor)
        gathers = count if layout.reshard else 1
        return gathers * forward + count * exposed(blocks * gather * layout.reshard + sent, backward_s) + all_reduce / 2
    if not layout.reshard:
        return forward + exposed(blocks * reduce + all_reduce, 0 if pipelined else backward_s)
    earlier, final = (exposed(blocks * (gather + reduce) + all_reduce * n, backward_s) for n in (pipelined, 1))
    return count * forward + (count - 1) * earlier + final


def _exchanges_keys(job: Job, sizes: Sizes, layout: Layout) -> bool:
    """Whether context parallelism sends keys and values (all-gather or ring), and not heads (Ulysses)."""
    exchange = job.config.layout.context_exchange
    if exchange == "auto":
        return sizes.divisible.heads_per_rank(layout.tensor)[1] % layout.context > 0
    return layout.context > 1 and exchange != "heads"


def _utilization(rows: float, columns: float) -> float:
    return 1 / (1 + _HALF_SPEED_SIDE / rows + _HALF_SPEED_SIDE / columns)


def _memory_speed(job: Job) -> float:
    return job.cluster.device.memory_gb_per_s * 1e9 * _MEMORY_EFFICIENCY
