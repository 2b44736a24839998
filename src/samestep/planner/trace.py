"""One rank's real step, on fake tensors and a fake process group. The process must have no group of its own.

Time goes by the number of blocks, whatever their size. So a deep model of like blocks is traced at
two or three small depths, and the peak of each phase of the step is extended linearly from them.
"""

import copy
import itertools
import logging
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
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import Memory
from samestep.planner.memory_tracker import MemoryTracker
from samestep.types import StepData

_EDGE = 2  # blocks at either end. Between them memory rises or falls evenly, so no peak lies there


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
    """Of a rank of that pipeline stage."""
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


def work(job: Job, sizes: Sizes, layout: Layout, stage: int) -> int:
    """The passes through a block that `traced_memory` makes."""
    blocks = sum(sample.depth for sample in _samples(job, sizes, layout)) or sizes.blocks_by_rank(layout)[stage]
    return blocks * _passes(job, layout, stage)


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
    with _alone(world):
        model = job.meta_model()
        cost, roles = Cost.of(model), Roles(hidden_matrices(model))
        network = Network(model, job.seq_len, embedded=model.speech.projection.into if job.has_audio else None)
        network.activation_policy = replace(layout.activation_policy, swap=False)
        asked = config.layout.model_copy(update={"tensor_overlap": False, "compiled_autograd": False})
        with tracker:
            placed = parallelize(network, world, asked, replace(layout, compile=False), job.dtype)
            placed.refresh()
            tracker.category = "optimizer"
            scaler = LossScaler(world.device, enabled=job.precision == "fp16")
            optimizer = Optimizer(placed.weights, config.optimizer, scaler, True, placed.grad_norm, roles, job.dtype)
            tracker.category, at_start = "activations", tracker.collectives

            with _disable_current_modes():
                use_fake_kernels(network, job, layout)
                loader = Loader(world, batching_for(placed, layout, cost, False), network.spread.divide)
                numbers = range(job.passes(layout).rows)  # rows that began alike would share their work
                batch = loader.batch([(np.full(job.seq_len, n), np.arange(job.seq_len) > 0) for n in numbers])
            batch = batch.map(lambda real: torch.empty(real.shape, dtype=real.dtype))
            data = StepData([batch] * _passes(job, layout, rank * layout.pipeline // world.size))
            _mark_phases(network, optimizer, tracker)
            tracker.begin_phase("step")
            objective = LanguageModeling(config.objective)
            Engine(placed, loader, config.seed).train_step(data, objective, optimizer, 1, 1e-3)
    peaks = tracker.peaks()
    return Trace(peaks, peaks.pop(None).total, at_start, tracker.collectives - at_start)


class _Sample(NamedTuple):
    depth: int
    recompute_blocks: int | None
    weight: float


def _samples(job: Job, sizes: Sizes, layout: Layout) -> list[_Sample]:
    """Shallow models whose weighted sum has the whole model's memory. None if the whole model has to be traced."""
    model, layers, first = job.config.model, sizes.cost.layers, layout.recompute_blocks
    period = layout.recompute_every if layout.recompute == "selective" and first is None else 1
    low = 2 * _EDGE + (layers - 2 * _EDGE) % period
    plain = sizes.alike and not (model.freeze or model.keep_trainable) and sizes.divisible.blocks == layers
    if not plain or layout.pipeline > 1:
        return []
    if first is None:
        few, deeper = None, [_Sample(low + period, None, (layers - low) / period)]
    else:  # checkpointed blocks and the others each add memory at a rate of their own
        first = min(first, layers)
        few = min(first, max(_EDGE, low - (layers - first)))
        deeper = [_Sample(low + 1, few + 1, first - few), _Sample(low + 1, few, layers - first - (low - few))]
    deeper = [sample for sample in deeper if sample.weight]
    samples = [_Sample(low, few, 1 - sum(sample.weight for sample in deeper)), *deeper]
    return samples if layers > sum(sample.depth for sample in samples) else []


def _passes(job: Job, layout: Layout, stage: int) -> int:
    """Enough to reach the peak: a stage's fill of passes, beside the gradients of an earlier one."""
    enough = layout.pipeline - stage + 1
    if layout.pipeline_chunks > 1 or job.config.layout.pipeline_schedule == "zero_bubble":
        enough = 2 * layout.pipeline
    return min(job.passes(layout).count, enough)


def _mark_phases(network: Network, optimizer: Optimizer, tracker: MemoryTracker) -> None:
    def forward(place: int | str, calls: Iterator[int], *_: Any) -> None:
        tracker.begin_phase(("forward", place, next(calls)))

    def backward(place: int | str, calls: Iterator[int], block: Any, inputs: Any, output: Any) -> None:
        hidden, phase = output[0] if isinstance(output, tuple) else output, ("backward", place, next(calls))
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
        place = index if index < _EDGE else index - depth if index >= depth - _EDGE else f"inner {index}"
        block.register_forward_pre_hook(partial(forward, place, itertools.count()), prepend=True)
        block.register_forward_hook(partial(backward, place, itertools.count()), prepend=True)


@contextmanager
def _alone(world: World) -> Iterator[None]:
    """As that rank, with no other there. What a run would say while it starts is not said."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=world.rank, world_size=world.size)
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        logging.disable(before)
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # which would hand these meshes, and their dead groups, to the next trace
