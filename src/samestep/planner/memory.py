"""The memory formula. It is fast enough to rank thousands of layouts, of which a trace then checks the best."""

from typing import NamedTuple

from samestep.engine.layout import Layout, teacher_layout
from samestep.kernels.cross_entropy import logits_per_chunk
from samestep.kernels.divergence import chunk_divisor
from samestep.parallel.pipeline_schedule import in_flight
from samestep.planner.job import Job, Sizes

_STATE_BYTES = {"adamw": 8, "adam": 8, "adamw8bit": 2.1, "adafactor": 0, "muon": 4, "sgd": 0}  # per weight


class Memory(NamedTuple):
    """The bytes of a rank's tensors, at the moment when their sum peaks."""

    weights: float  # including half-precision and all-gathered copies
    gradients: float
    optimizer: float
    activations: float  # including all other temporary memory

    @property
    def total(self) -> float:
        return sum(self)


def estimate(job: Job, sizes: Sizes, layout: Layout, correction: float = 1.0) -> tuple[Memory, int]:
    """The peak of the pipeline rank that needs the most memory, and that rank.

    `correction` is the ratio of the saved activations that a run has measured to those of `saved_per_token`.
    """
    blocks = sizes.blocks_by_rank(layout)
    ranks = {0, blocks.index(max(blocks)), len(blocks) - 1}
    peaks = ((_rank_peak(job, sizes, layout, rank, blocks[rank], correction), rank) for rank in ranks)
    peak, rank = max(peaks, key=lambda pair: pair[0].total)
    return with_teacher(peak, job, sizes, layout), rank


def with_teacher(student: Memory, job: Job, sizes: Sizes, layout: Layout) -> Memory:
    """The peak of a rank that also has the job's teacher, which runs between the student's micro-batches."""
    if not (teacher := job.teacher):
        return student
    itemsize, placed, hidden = job.dtype.itemsize, teacher_layout(layout), teacher.cost.hidden
    weights = 0 if layout.offload and job.on_gpus else _teacher_bytes(job) / placed.shard
    tokens = max(job.max_micro_batch_tokens(layout) / layout.context, job.seq_len)  # it never splits a document
    widest = max(3 * teacher.mlp_width, 3 * teacher.expert_width + 2 * teacher.experts_per_token * hidden)
    forward = itemsize * (
        tokens * (widest + 4 * hidden) + max(teacher.largest_packed, teacher.experts * bool(teacher.packed))
    )
    if job.cluster.size > 1 or layout.offload:
        outer = itemsize * teacher.outer_weights(placed, 0)
        block = itemsize * teacher.block_weights(placed) - teacher.bytes_saved_by_packing(itemsize)
        weights += outer
        forward = max(forward + 2 * block, outer + block)  # an all-gather's buffer lasts until the next one's exists
    # Ranks that share micro-batches hold their part of the next ones, beside the one that is put together.
    states = itemsize * job.max_micro_batch_tokens(layout) * hidden * (1 if placed.shard == layout.shard else 2)
    more_logits = max(0, _logit_bytes(job, sizes, layout, divergence=True) - _logit_bytes(job, sizes, layout))
    activations = states + max(student.activations + more_logits, forward)
    return student._replace(weights=student.weights + weights, activations=activations)


def offloaded_bytes(job: Job, sizes: Sizes) -> float:
    """The host memory of all ranks under `layout.offload`: weights, gradients and Adam's two moments."""
    frozen = job.dtype.itemsize * (sizes.cost.parameters - sizes.cost.trainable)
    reference = (4 if job.fp32_masters else 2) * job.needs.reference_policy
    trainable = ((16 if job.fp32_masters else 14) + reference) * sizes.cost.trainable
    student = trainable + frozen - sizes.cost.layers * sizes.bytes_saved_by_packing(job.dtype.itemsize)
    return student + _teacher_bytes(job)


def checkpointed_share(layout: Layout, blocks: float) -> float:
    """The share of a rank's `blocks` whose forward pass runs twice."""
    if layout.recompute_blocks is not None:
        return min(1, layout.recompute_blocks * layout.pipeline_chunks / blocks)
    return {"full": 1, "selective": 1 / layout.recompute_every}.get(layout.recompute, 0)


def block_activations(job: Job, sizes: Sizes, layout: Layout) -> float:
    """The elements that one block saves for the backward pass without checkpointing, per token of a context rank."""
    hidden = sizes.cost.hidden
    replicated = hidden * (2 if sizes.has_dense_mlp else 1)  # the all-gathered inputs of attention and of the MLP
    tensor_sharded = 2 * sizes.query_width + 2 * sizes.key_width + (3 if layout.compile else 4) * sizes.mlp_width
    sequence_sharded = 4 * hidden - replicated + 4 * sizes.expert_width
    sequence_sharded += sizes.experts_per_token * hidden * (3 if layout.expert > 1 else 2)
    sequence_shards = 1 if job.config.layout.sequence_parallel is False else layout.tensor
    return replicated + tensor_sharded / layout.tensor + sequence_sharded / sequence_shards


def saved_per_token(job: Job, sizes: Sizes, layout: Layout, blocks: int) -> float:
    """The bytes that a rank's `blocks` save for the backward pass, per token of a context rank."""
    dropped = 0.4 if layout.recompute == "operations" else checkpointed_share(layout, blocks)
    per_block = block_activations(job, sizes, layout) * (1 - dropped) + sizes.cost.hidden / layout.tensor * dropped
    return job.dtype.itemsize * blocks * per_block


def _teacher_bytes(job: Job) -> float:
    if not (teacher := job.teacher):
        return 0
    itemsize = job.dtype.itemsize
    return itemsize * teacher.cost.parameters - teacher.cost.layers * teacher.bytes_saved_by_packing(itemsize)


def _logit_bytes(job: Job, sizes: Sizes, layout: Layout, divergence: bool = False) -> float:
    """Of the tensors that have the size of a chunk's logits, on a rank with the output layer."""
    chunk = logits_per_chunk(job.cluster.device.kind, sizes.head_trains or layout.tensor > 1)
    logits = job.max_micro_batch_tokens(layout) / layout.context * sizes.head / layout.tensor / sizes.cost.hidden
    if divergence:
        return min(chunk / chunk_divisor(layout.compile), logits) * (
            8 if layout.compile else 2 * job.dtype.itemsize + 16
        )
    return min(chunk, logits) * (4 if layout.compile else 2 * job.dtype.itemsize + 2)


def _tower_bytes(job: Job, sizes: Sizes, layout: Layout) -> float:
    """What a tower saves for the backward pass, and the activations of the one block that is running."""
    if not (tower := sizes.tower) or not job.runs_towers:
        return 0
    dropped = 1 if layout.recompute_blocks or layout.swap_activations else checkpointed_share(layout, tower.blocks)
    saved = tower.blocks * (tower.block_activations * (1 - dropped) + tower.hidden * dropped) * tower.trains
    positions = tower.positions(job.max_micro_batch_tokens(layout), job.max_micro_batch_rows(layout))
    return job.dtype.itemsize * positions * (saved + tower.block_activations)


def _rank_peak(job: Job, sizes: Sizes, layout: Layout, rank: int, blocks: int, correction: float) -> Memory:
    itemsize, micro_batches, hidden = job.dtype.itemsize, job.micro_batches(layout), sizes.cost.hidden
    block, outer, shards = sizes.block_weights(layout), sizes.outer_weights(layout, rank), layout.shard * layout.context
    in_blocks = blocks * (sizes.dense + sizes.experts) / (shards * layout.tensor)
    stored = in_blocks + outer / shards
    trainable = in_blocks * sizes.block_trainable + outer / shards * sizes.outer_trainable
    if layout.offload and job.on_gpus:
        stored = trainable = 0
    optimizer = job.config.optimizer  # a registered one is taken for AdamW, until a trace shows its state
    state = trainable * (_STATE_BYTES.get(optimizer.kind, _STATE_BYTES["adamw"]) or 4 * bool(optimizer.momentum_in_use))
    packing_saves = sizes.bytes_saved_by_packing(itemsize)
    weights = itemsize * stored + (4 - itemsize) * trainable * job.fp32_masters
    weights += trainable * (4 if job.fp32_masters else itemsize) * job.needs.reference_policy
    weights -= bool(stored) * blocks * packing_saves / shards

    tokens = job.max_micro_batch_tokens(layout) / layout.context
    one_block = itemsize * tokens * block_activations(job, sizes, layout) * max(1, correction)
    live = in_flight(layout.pipeline, layout.pipeline_chunks, rank) / layout.pipeline_chunks  # micro-batches
    live = min(live, micro_batches.count, micro_batches.total_rows)
    if job.config.layout.pipeline_schedule == "zero_bubble" and layout.pipeline > 1:
        live += (rank + 0.3) / layout.pipeline_chunks  # the inputs of the deferred weight gradients
    saved = live * tokens * saved_per_token(job, sizes, layout, blocks) * correction
    if layout.swap_activations and job.on_gpus:
        saved = one_block * (layout.recompute != "full")  # a recomputed block is counted in `backward`
    saved += _tower_bytes(job, sizes, layout)
    recomputes_last = layout.recompute != "none" and (layout.recompute_blocks or blocks) >= blocks
    backward = one_block * (0.4 + recomputes_last) + 2 * itemsize * tokens * hidden
    backward += itemsize * max(sizes.largest_packed, sizes.experts * bool(sizes.packed))  # dequantized for a product
    head = sizes.head / layout.tensor * (rank == layout.pipeline - 1)
    logits = _logit_bytes(job, sizes, layout) * bool(head)
    head_gradient = head * sizes.outer_trainable
    loss = head_gradient * 4 + max(logits, head_gradient * itemsize) + 3 * itemsize * tokens * hidden

    # The peak comes in the loss, in the backward pass of the last block, or at the end of the backward pass.
    block_gradient, outer_gradient = block * sizes.block_trainable, outer * sizes.outer_trainable
    accumulated = 4 * trainable * (micro_batches.count > 1)  # the gradients of earlier micro-batches
    if job.cluster.size == 1 and not layout.offload:
        weights += itemsize * trainable * (itemsize < 4 and job.fp32_masters)
        at_end = Memory(weights, 4 * trainable, state, itemsize * outer_gradient * (1 + sizes.tied))
        return max(Memory(weights, accumulated, state, saved + max(loss, backward)), at_end, key=sum)
    if micro_batches.count > 1 and not layout.reshard:
        accumulated = 4 * (blocks * block_gradient + outer_gradient)
    gathered = itemsize * outer + (itemsize * block - packing_saves) * (min(2, blocks) if layout.reshard else blocks)
    reducing = block_gradient * (itemsize + 4) + head_gradient * itemsize
    return max(
        Memory(weights + gathered, accumulated, state, saved + loss),
        Memory(weights + gathered, accumulated + reducing, state, saved + backward),
        Memory(weights + itemsize * outer, 4 * trainable + outer_gradient * (itemsize + 4), state, saved * (live > 1)),
        key=sum,
    )
