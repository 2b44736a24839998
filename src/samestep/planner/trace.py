"""Runs one rank's training step on fake tensors and a fake process group. No real group may exist meanwhile.

A trace's time grows with the number of blocks, whatever their size. So a deep model of identical blocks is
traced at two or three small depths, and the peak of each phase of the step is extrapolated linearly.
The trace assumes balanced expert routing, and attention that saves what FlashAttention saves.
"""

import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._python_dispatch import _disable_current_modes

from samestep.data.loader import Loader
from samestep.distributed import World, local_part
from samestep.engine.engine import Engine
from samestep.engine.layout import Layout
from samestep.engine.parallelize import batching_for, parallelize
from samestep.models.cost import Cost
from samestep.models.network import Network
from samestep.models.structure import hidden_matrices
from samestep.objectives.lm import LanguageModeling
from samestep.optim.optimizer import Optimizer, Roles
from samestep.optim.scaler import LossScaler
from samestep.planner.fake_kernels import use_fake_kernels
from samestep.planner.job import Job, Sizes, without_warnings
from samestep.planner.memory import Memory
from samestep.planner.memory_tracker import MemoryTracker
from samestep.types import StepData

_EDGE_BLOCKS = 2  # a peak can only be in the first or last two blocks: between them, memory changes linearly


@dataclass(frozen=True)
class Trace:
    peaks: dict[Hashable, Memory]  # of each phase of the step
    start_bytes: float  # the peak before the first step
    start_collectives: int
    step_collectives: int

    @property
    def peak(self) -> Memory:
        return max(self.peaks.values(), key=sum)


def traced_memory(job: Job, sizes: Sizes, layout: Layout, stage: int) -> Memory:
    """The peak of a rank in pipeline stage `stage`."""
    rank, samples = stage * job.cluster.size // layout.pipeline, _samples(job, sizes, layout)
    if not samples:
        return trace(job, layout, rank).peak
    traces = [
        trace(with_depth(job, sample.depth), replace(layout, recompute_blocks=sample.recompute_blocks), rank).peaks
        for sample in samples
    ]
    weights = np.array([sample.weight for sample in samples])
    phases = (phase for phase in traces[0] if "inner" not in str(phase))
    return max((Memory(*(weights @ [peaks[phase] for peaks in traces]).tolist()) for phase in phases), key=sum)


def trace_cost(job: Job, sizes: Sizes, layout: Layout, stage: int) -> int:
    """The blocks times micro-batches that `traced_memory` runs."""
    blocks = sum(sample.depth for sample in _samples(job, sizes, layout)) or sizes.blocks_by_rank(layout)[stage]
    return blocks * _traced_micro_batches(job, layout, stage)


def with_depth(job: Job, depth: int) -> Job:
    config = copy.deepcopy(job.architecture.config)
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if key.endswith(("_types", "no_rope_layers")) and isinstance(value, list):
            setattr(text, key, value[:depth])
    text.num_hidden_layers = depth
    return replace(job, architecture=replace(job.architecture, config=config))


def trace(job: Job, layout: Layout, rank: int = 0) -> Trace:
    config, tracker, world = job.config, MemoryTracker(), World(torch.device("cpu"), rank, job.cluster.size)
    with _fake_process_group(world):
        model, dtype = job.meta_model(), job.dtype
        cost, roles = Cost.of(model), Roles(hidden_matrices(model))
        head_trains = any(weight.requires_grad for weight in model.get_output_embeddings().parameters())
        network = Network(model, job.seq_len, embedded=model.speech.projection.into if job.has_audio else None)
        network.activation_policy = replace(layout.activation_policy, swap=False)
        requested = config.layout.model_copy(update={"tensor_overlap": False, "compiled_autograd": False})
        with tracker:
            eager = replace(layout, compile=False)
            parallel = parallelize(network, world, requested, eager, dtype, fp32_masters=job.fp32_masters)
            parallel.refresh()
            trainable = (weight for weight in parallel.weights.values() if weight.requires_grad)
            _reference_policy = [weight.detach().clone() for weight in trainable if job.needs.reference_policy]
            tracker.category = "optimizer"
            scaler = LossScaler(world.device, enabled=job.precision == "fp16")
            optimizer = Optimizer(
                parallel.weights,
                config.optimizer,
                scaler,
                True,
                parallel.grad_norm,
                roles,
                dtype,
                rounding_seed=None if job.fp32_masters else config.seed,
            )
            tracker.category, at_start = "activations", tracker.collectives

            with _disable_current_modes():
                use_fake_kernels(network, job, layout, head_trains)
                loader = Loader(world, batching_for(parallel, layout, cost, False), shard=network.sharding.divide)
                numbers = range(job.micro_batches(layout).rows)  # distinct tokens, so that rows share no prefix
                batch = loader.batch([(np.full(job.seq_len, n), np.arange(job.seq_len) > 0) for n in numbers])
            batch = batch.map(lambda real: torch.empty(real.shape, dtype=real.dtype))
            data = StepData([batch] * _traced_micro_batches(job, layout, rank * layout.pipeline // world.size))
            _register_hooks(network, optimizer, tracker)
            tracker.begin_phase("step")
            objective = LanguageModeling(config.objective)
            Engine(parallel, loader, config.seed).train_step(data, objective, optimizer, 1, 1e-3)
    peaks = tracker.peaks()
    return Trace(peaks, peaks.pop(None).total, at_start, tracker.collectives - at_start)


class _Sample(NamedTuple):
    depth: int
    recompute_blocks: int | None
    weight: float


def _samples(job: Job, sizes: Sizes, layout: Layout) -> list[_Sample]:
    """Shallow models whose weighted sum has the full model's memory. Empty if the full model has to be traced."""
    model, layers, total_checkpointed = job.config.model, sizes.cost.layers, layout.recompute_blocks
    period = layout.recompute_every if layout.recompute == "selective" and total_checkpointed is None else 1
    min_depth = 2 * _EDGE_BLOCKS + (layers - 2 * _EDGE_BLOCKS) % period
    is_linear = sizes.uniform and not (model.freeze or model.keep_trainable) and sizes.divisible.blocks == layers
    if not is_linear or layout.pipeline > 1:
        return []
    if total_checkpointed is None:
        checkpointed, deeper = None, [_Sample(min_depth + period, None, (layers - min_depth) / period)]
    else:  # checkpointed blocks and the others add different amounts of memory
        total_checkpointed = min(total_checkpointed, layers)
        checkpointed = min(total_checkpointed, max(_EDGE_BLOCKS, min_depth - (layers - total_checkpointed)))
        deeper = [
            _Sample(min_depth + 1, checkpointed + 1, total_checkpointed - checkpointed),
            _Sample(min_depth + 1, checkpointed, layers - total_checkpointed - (min_depth - checkpointed)),
        ]
    deeper = [sample for sample in deeper if sample.weight]
    samples = [_Sample(min_depth, checkpointed, 1 - sum(sample.weight for sample in deeper)), *deeper]
    return samples if layers > sum(sample.depth for sample in samples) else []


def _traced_micro_batches(job: Job, layout: Layout, stage: int) -> int:
    """Enough to reach the peak: all that the stage has in flight at once, after one that has left gradients."""
    enough = layout.pipeline - stage + 1
    if layout.pipeline_chunks > 1 or job.config.layout.pipeline_schedule == "zero_bubble":
        enough = 2 * layout.pipeline
    return min(job.micro_batches(layout).count, enough)


def _register_hooks(network: Network, optimizer: Optimizer, tracker: MemoryTracker) -> None:
    def forward(position: int | str, calls: Iterator[int], *_: Any) -> None:
        tracker.begin_phase(("forward", position, next(calls)))

    def backward(position: int | str, calls: Iterator[int], block: Any, inputs: Any, output: Any) -> None:
        hidden, phase = output[0] if isinstance(output, tuple) else output, ("backward", position, next(calls))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: tracker.begin_phase(phase))

    def before_update(gradients: Mapping[str, torch.Tensor]) -> None:
        tracker.reclassify(map(local_part, gradients.values()), "gradients")
        tracker.begin_phase("update")
        tracker.category = "optimizer"

    for weight in network.parameters():
        if weight.requires_grad:
            weight.register_hook(lambda gradient: tracker.reclassify([local_part(gradient)], "gradients"))
    depth, optimizer.before_update = len(network.blocks), before_update
    for index, block in enumerate(network.blocks):
        position = (
            index if index < _EDGE_BLOCKS else index - depth if index >= depth - _EDGE_BLOCKS else f"inner {index}"
        )
        block.register_forward_pre_hook(partial(forward, position, itertools.count()), prepend=True)
        block.register_forward_hook(partial(backward, position, itertools.count()), prepend=True)


@contextmanager
def _fake_process_group(world: World) -> Iterator[None]:
    """Act as one rank of a job whose other ranks do not exist."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=world.rank, world_size=world.size)
    try:
        with without_warnings(), torch.random.fork_rng([]):
            yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # or the next trace would get these meshes, with their destroyed groups
