"""A rank's memory by formula. It is quick enough for thousands of layouts; a trace then confirms the best."""

from typing import NamedTuple

from samestep.engine.layout import Layout
from samestep.kernels.cross_entropy import logits_per_chunk
from samestep.parallel.pipeline_schedule import in_flight
from samestep.planner.job import Job, Sizes

_STATE_BYTES = {"adamw": 8, "adam": 8, "adamw8bit": 2.1, "adafactor": 0, "muon": 4, "sgd": 0}


class Memory(NamedTuple):
    """Bytes of tensors, at the moment when their sum is largest."""

    weights: float  # with their working and gathered copies
    gradients: float
    optimizer: float
    activations: float  # and all other working memory

    @property
    def total(self) -> float:
        return sum(self)


def estimate(job: Job, sizes: Sizes, layout: Layout, measured: float = 1.0) -> tuple[Memory, int]:
    """Of the fullest pipeline rank, and which that is.

    `measured` is what a run found its blocks to save for the backward pass, as a multiple of `saved_per_token`.
    """
    held = sizes.blocks_by_rank(layout)
    ranks = {0, held.index(max(held)), len(held) - 1}
    found = ((_of_rank(job, sizes, layout, rank, held[rank], measured), rank) for rank in ranks)
    return max(found, key=lambda each: each[0].total)


def recomputed(layout: Layout, blocks: float) -> float:
    """The share that runs twice, of the `blocks` that a rank holds."""
    if layout.recompute_blocks is not None:
        return min(1, layout.recompute_blocks * layout.pipeline_chunks / blocks)
    return {"full": 1, "selective": 1 / layout.recompute_every}.get(layout.recompute, 0)


def kept_per_token(job: Job, sizes: Sizes, layout: Layout) -> float:
    """The numbers that a block keeps for each token of a context rank."""
    hidden, inner = sizes.cost.hidden, 3 if layout.compile else 4
    whole = hidden * (2 if sizes.mlp * 4 > hidden else 1)  # the gathered inputs of attention and of the MLP
    cut = 2 * sizes.queries + 2 * sizes.keys + inner * sizes.mlp
    by_token = 4 * hidden - whole + 4 * sizes.routed
    by_token += sizes.choices * hidden * (3 if layout.expert > 1 else 2)
    shares = 1 if job.config.layout.sequence_parallel is False else layout.tensor
    return whole + cut / layout.tensor + by_token / shares


def saved_per_token(job: Job, sizes: Sizes, layout: Layout, blocks: int) -> float:
    """The bytes that a rank's `blocks` save for the backward pass, for each token of a context rank."""
    dropped = 0.4 if layout.recompute == "operations" else recomputed(layout, blocks)
    each = kept_per_token(job, sizes, layout) * (1 - dropped) + sizes.cost.hidden / layout.tensor * dropped
    return job.dtype.itemsize * blocks * each


def _of_rank(job: Job, sizes: Sizes, layout: Layout, rank: int, blocks: int, measured: float) -> Memory:
    size, passes, hidden = job.dtype.itemsize, job.passes(layout), sizes.cost.hidden
    block, ends, last = sizes.block_on(layout), sizes.ends_on(layout, rank), rank == layout.pipeline - 1
    shards = layout.shard * layout.context
    in_blocks = blocks * (sizes.dense + sizes.experts) / (shards * layout.tensor)
    stored, trains = in_blocks + ends / shards, in_blocks * sizes.block_trains + ends / shards * sizes.ends_train
    if layout.offload and job.on_gpus:
        stored = trains = 0
    settings = job.config.optimizer
    each = _STATE_BYTES.get(settings.kind, _STATE_BYTES["adamw"])  # only a trace knows a registered one's
    state = trains * (each or 4 * bool(settings.momentum_in_use))
    weights = 4 * trains + size * (stored - trains)

    tokens = job.fullest_micro_batch(layout) / layout.context
    kept = size * tokens * kept_per_token(job, sizes, layout) * max(1, measured)
    holds = min(in_flight(layout.pipeline, layout.pipeline_chunks, rank) / layout.pipeline_chunks, passes.count)
    holds = min(holds, passes.all_rows)
    if job.config.layout.pipeline_schedule == "zero_bubble" and layout.pipeline > 1:
        holds += (rank + 0.3) / layout.pipeline_chunks  # what the gradients that are put off need
    saved = holds * tokens * saved_per_token(job, sizes, layout, blocks) * measured
    if layout.swap_activations and job.on_gpus:
        saved = kept
    recomputes_last = layout.recompute != "none" and (layout.recompute_blocks or blocks) >= blocks
    working = kept * (0.4 + recomputes_last) + 2 * size * tokens * hidden
    head = sizes.head / layout.tensor * last
    logits = min(logits_per_chunk(job.cluster.device.kind), tokens * head / hidden)
    logits *= 4 if layout.compile else 2 * size + 2
    loss = head * sizes.ends_train * 4 + max(logits, head * sizes.ends_train * size) + 3 * size * tokens * hidden

    block_gradient, ends_gradient, several = block * sizes.block_trains, ends * sizes.ends_train, passes.count > 1
    if job.cluster.size == 1 and not layout.offload:
        weights += size * trains * (size < 4)
        moments = [
            Memory(weights, 4 * trains * several, state, saved + max(loss, working)),
            Memory(weights, 4 * trains, state, size * ends_gradient * (1 + sizes.tied)),
        ]
        return max(moments, key=sum)
    waiting = 4 * trains * several  # from earlier passes
    if several and not layout.reshard:
        waiting = 4 * (blocks * block_gradient + ends_gradient)
    gathered = size * (ends + block * (min(2, blocks) if layout.reshard else blocks))
    reducing = block_gradient * (size + 4) + head * sizes.ends_train * size
    moments = [
        Memory(weights + gathered, waiting, state, saved + loss),
        Memory(weights + gathered, waiting + reducing, state, saved + working),
        Memory(weights + size * ends, 4 * trains + ends_gradient * (size + 4), state, saved * (holds > 1)),
    ]
    return max(moments, key=sum)
