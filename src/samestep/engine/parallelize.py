"""Placing a model on the job's devices.

`parallelize` shards a meta-device model's weights for the tensor and expert axes, drops the blocks of other pipeline
stages, and gives the rest to FSDP. For a user's module, `replicate` keeps the full model on every rank, and
`shard_module` gives the blocks that the user has named to FSDP.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.config import schema
from samestep.console import record_auto_values
from samestep.data.microbatch import BatchingConfig
from samestep.devices import accelerator_type, backend_for
from samestep.distributed import World
from samestep.engine.divisibility import Divisible
from samestep.engine.layout import Layout
from samestep.engine.parallel_model import ParallelModel
from samestep.engine.prefixes import prefix_sharing
from samestep.errors import InputError
from samestep.models.classifier import is_classifier
from samestep.models.cost import Cost, block_flops
from samestep.models.eager_network import EagerNetwork
from samestep.models.network import Kernels, Network
from samestep.models.quantize import pack_layers
from samestep.models.structure import aliases, experts_in, stored_tensors
from samestep.optim.exact import exact_norm
from samestep.optim.norm import Norm, norm_over_stages, total_norm
from samestep.parallel.context import ContextParallel
from samestep.parallel.deferred import DeferredWeightGradients
from samestep.parallel.experts import shard_experts
from samestep.parallel.filling import fill_from_rank0
from samestep.parallel.fsdp import DataParallel, FSDPPolicy
from samestep.parallel.mesh import ParallelMesh
from samestep.parallel.ordered import sum_like_ordered
from samestep.parallel.pipeline import Pipeline
from samestep.parallel.pipeline_schedule import balance
from samestep.parallel.replicated import Replicated
from samestep.parallel.sequence_sharding import ModelParallelSharding
from samestep.parallel.sequential import SequentialRunner
from samestep.parallel.sharded_module import ShardedModule
from samestep.parallel.sharding import WeightSharder
from samestep.parallel.single import SingleDevice
from samestep.parallel.stages import Stages
from samestep.parallel.tensor import TensorParallel
from samestep.parallel.vocabulary import VocabParallel
from samestep.parallel.weights import ReplicatedWeights, SplitWeights
from samestep.types import Batch, Runner

log = logging.getLogger(__name__)

_COMPILED_ACTIVATION_BUDGET = 0.5  # of what the compiler would keep by itself


def replicate(network: EagerNetwork, world: World, layout: Layout) -> ParallelModel:
    model = network.model
    if is_empty := any(weight.is_meta for weight in model.parameters()):
        pack_layers(model, torch.float32)
        SingleDevice(model, world.device, torch.float32)  # which allocates the weights
    replicated = Replicated(model, world, layout.replicate, layout.shard, has_values=not is_empty)
    if layout.bitwise:
        replicated.sum_in_order()
    return ParallelModel(
        network, world, replicated, partial(replicated.run, network), replicated.stored, _norm(layout),
        in_lockstep=False, ordered_sums=replicated.ordered_sums,
    )  # fmt: skip


def shard_module(
    network: EagerNetwork, original: nn.Module | None, world: World, layout: Layout, dtype: torch.dtype
) -> ParallelModel:
    """`network` has a meta-device copy of the user's module, whose weights have this `dtype`, or the config's model."""
    policy = FSDPPolicy(world.device, dtype, torch.promote_types(dtype, torch.float32), layout.reshard, offload=False)
    mesh = ParallelMesh(world, layout.degrees, False)
    sharded = ShardedModule(network, original, mesh, world, policy)
    if original is not None:
        fill_from_rank0(sharded.stored(), original.state_dict(), world)
    return ParallelModel(
        network, world, sharded, sharded.run, sharded.stored, in_lockstep=False, write_back=sharded.write_back
    )


def batching_for(model: ParallelModel, layout: Layout, cost: Cost | None, keep_rows_together: bool) -> BatchingConfig:
    """Call it once the network has its kernels."""
    network, mesh, world = model.network, model.mesh, model.world
    ranks = (mesh.dp_rank, mesh.dp_size) if mesh else (world.rank, world.size)
    batching = BatchingConfig("padded", layout.micro_batch_tokens, layout.micro_batch_rows, *ranks, keep_rows_together)
    if layout.fixed_tokens:
        batching = replace(batching, max_tokens=layout.fixed_tokens, bitwise=True)
    if not model.in_lockstep or cost is None:
        overhead = getattr(network, "overhead_tokens", None)
        return replace(batching, equal_counts=isinstance(model.placement, ShardedModule), overhead_tokens=overhead)
    return replace(
        batching,
        format=network.kernels.batch_format,
        count_multiple=layout.pipeline,
        pair_cost=cost.flops_per_pair / max(1.0, cost.flops_per_token + cost.flops_per_target),
        token_multiple=network.kernels.token_multiple * network.sharding.token_multiple,
        longest_document=network.longest_document,
    )


def parallelize(
    network: Network,
    world: World,
    requested: schema.Layout,
    layout: Layout,
    dtype: torch.dtype,
    expects_prefixes: bool = False,
    fp32_masters: bool = True,
) -> ParallelModel:
    _check_options(requested, layout, world, dtype)
    model = network.model
    backward: Callable[..., None] = _compiled_backward(network) if requested.compiled_autograd else Tensor.backward
    network.sharding = prefix_sharing(network, expects_prefixes)
    if world.size == 1 and not layout.offload:
        pack_layers(model, dtype)
        single = SingleDevice(model, world.device, dtype, fp32_masters)
        sequential = SequentialRunner(network, single, backward=backward)
        if layout.bitwise:
            finish = sum_like_ordered(network.sharded_blocks, list(single.weights.values()))
            sequential = replace(sequential, after_last_backward=finish)
        runner = _wrapped(sequential, requested, layout, None, None)
        return ParallelModel(
            network, world, single, runner, (stored_tensors(model) | single.weights).copy, _norm(layout)
        )
    if not dist.is_initialized():  # offloading is FSDP's, which needs a group even for one process
        backend = backend_for(torch.device(accelerator_type()))  # it stays, for later runs too
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    mesh, tied = ParallelMesh(world, layout.degrees, layout.offload), aliases(model)
    notes: list[str] = []
    dense, sparse, stages = WeightSharder(model), WeightSharder(model), None
    experts = experts_in(model) if max(layout.expert, layout.tensor) > 1 else []
    in_experts = {weight for module in experts for weight in module.parameters()}
    dense_names = [name for name, weight in model.named_parameters() if weight not in in_experts]
    if layout.degrees.splits_the_model:
        divisible, cost = Divisible.of(model, requested), Cost.of(model)
        layers = model.get_submodule(divisible.layers) if divisible.layers else torch.nn.ModuleList()
        costs = [block_flops(block, model) for block in layers]
        refuses_flex = layout.bitwise and world.device.type == "cuda"
        network.sharding = _shard_sequences(model, divisible, requested, mesh, dense, notes, refuses_flex)
        for module in experts if layout.expert > 1 else ():
            shard_experts(module, mesh.expert, sparse)
        if layout.pipeline > 1:
            spans = balance(costs, cost.flops_per_target, layout.pipeline * layout.pipeline_chunks)
            stages = Stages(model, layers, spans, mesh.pipeline, dtype)
            notes.append(f"stages of {', '.join(str(len(span)) for span in spans)} blocks")

    pack_layers(model, dtype)
    on_stage = set(model.modules())
    blocks = [block for block in network.sharded_blocks if block in on_stage]
    experts = [module for module in experts if module in on_stage]
    reduce_dtype = torch.float32 if requested.reduce_dtype == "fp32" else torch.bfloat16
    policy = FSDPPolicy(world.device, dtype, reduce_dtype, layout.reshard, layout.offload, fp32_masters)
    sharded = DataParallel(network, model, blocks, experts, mesh, policy)
    sharded.allow_unused(network.optional_weights, world)
    if layout.bitwise:
        sharded.sum_in_order(mesh)
    shards = {name: (shard, mesh.dense.full) for name, shard in dense.shards.items()}
    unsharded = [name for name in dense_names if name not in shards]
    copies = [ReplicatedWeights(unsharded, mesh.tensor)] if layout.tensor > 1 else []
    shards |= {name: (shard, mesh.sparse.full) for name, shard in sparse.shards.items()}
    if stages:
        copies += [
            ReplicatedWeights(stages.everywhere, mesh.pipeline, some_idle=True),
            ReplicatedWeights(stages.tied, mesh.ends),
        ]
    weights = SplitWeights(sharded, tied, shards, copies)
    stored = {tied.get(name, name): tensor for name, tensor in stored_tensors(model).items()} | weights.weights
    after_last_backward: Callable[[], None] = weights.after_last_backward
    if requested.compiled_autograd:
        sharded.defer_reductions()
        backward = _then(backward, sharded.after_compiled_backward)
        after_last_backward = _then(partial(sharded.flush_gradients, last=True), after_last_backward)
    wrap = partial(_wrapped, requested=requested, layout=layout, mesh=mesh, sharded=sharded)
    placed = partial(ParallelModel, mesh=mesh, notes=notes, ordered_sums=sharded.ordered_sums)
    if stages is None:
        runner = wrap(SequentialRunner(network, weights, after_last_backward, backward))
        return placed(network, world, weights, runner, stored.copy, _norm(layout))

    def empty_hidden_state(batch: Batch) -> Tensor:
        rows, tokens = batch.own().input_ids.shape
        shape = rows, tokens // network.sharding.sequence_shards(network.kernels.batch_format), stages.width
        return torch.empty(shape, dtype=dtype, device=world.device)

    mesh.pipeline.all_reduce_(torch.zeros(1, device=world.device))  # NCCL's first call needs all of the group
    deferred = DeferredWeightGradients(stages.blocks) if requested.pipeline_schedule == "zero_bubble" else None
    runner = wrap(Pipeline(network, weights, stages, mesh.pipeline, deferred, empty_hidden_state, backward))
    counted_elsewhere = {*stages.everywhere, *stages.tied} if mesh.pipeline.rank else set()
    device = "cpu" if layout.offload else world.device
    norm = partial(norm_over_stages, _norm(layout), counted_elsewhere, mesh.pipeline.all_reduce_, device)
    return placed(network, world, weights, runner, stored.copy, norm)


def _norm(layout: Layout) -> Norm:
    return exact_norm if layout.bitwise else total_norm


def _shard_sequences(
    model: Any,
    divisible: Divisible,
    requested: schema.Layout,
    mesh: ParallelMesh,
    sharder: WeightSharder,
    notes: list[str],
    refuses_flex: bool,
) -> ModelParallelSharding:
    tensor = vocabulary = context = None
    if mesh.tensor.size > 1:
        assert divisible.plan is not None
        tensor = TensorParallel(model, model.get_submodule(divisible.layers), divisible.plan, mesh.tensor, sharder)
        vocabulary = VocabParallel(model, mesh.tensor, sharder, shards_head=not is_classifier(model))
        if requested.tensor_plan:
            notes.append("your own tensor_plan, which only `samestep verify` can check")
    if mesh.context.size > 1:
        exchange, key_heads = requested.context_exchange, divisible.heads_per_rank(mesh.tensor.size)[1]
        if exchange == "auto":
            exchange = "gather" if key_heads % mesh.context.size else "heads"
        if refuses_flex and exchange != "heads":
            raise InputError(
                f"train.bitwise does not work with layout.context_exchange = {exchange} on a GPU, "
                "where it compiles FlexAttention; set it to heads"
            )
        context = ContextParallel(model, mesh.context, exchange)
        notes.append(f"context_exchange {exchange}")
        record_auto_values({"layout.context_exchange": exchange})
    return ModelParallelSharding(mesh, tensor, vocabulary, context, requested.sequence_parallel is not False)


def _check_options(requested: schema.Layout, layout: Layout, world: World, dtype: torch.dtype) -> None:
    if requested.reduce_dtype == "bf16" and dtype != torch.bfloat16:
        raise InputError("layout.reduce_dtype = bf16 is for a run that computes in bf16; set layout.reduce_dtype=fp32")
    if requested.tensor_overlap and layout.tensor > 1 and world.device.type != "cuda":
        raise InputError("layout.tensor_overlap needs CUDA devices; set it to false")
    if requested.compiled_autograd and layout.reshard and (world.size > 1 or layout.offload):
        raise InputError("layout.compiled_autograd reduces gradients once a step; set layout.reshard=false")
    if requested.offload and world.device.type == "mps":
        raise InputError("layout.offload does not work on mps, which shares the host's memory; set it to false")
    if world.device.type == "cpu" and (requested.offload or requested.swap_activations):
        log.warning("On a CPU, layout.offload and layout.swap_activations run but save no memory")
    if requested.compiled_autograd and (world.device.type != "cuda" or dtype == torch.float32):
        log.warning("Here layout.compiled_autograd may compile again when the number of documents changes")
    # A config may be meant for more devices than this job has, so these are no errors.
    needs: Mapping[str, tuple[str, ...]] = {
        "tensor": ("tensor_plan", "sequence_parallel", "tensor_overlap"),
        "context": ("context_exchange",),
        "pipeline": ("pipeline_schedule", "pipeline_chunks"),
    }
    for axis, keys in needs.items():
        for key in keys:
            if getattr(layout, axis) == 1 and getattr(requested, key) != getattr(schema.Layout(), key):
                log.warning(f"layout.{key} has no effect, as layout.{axis} is 1")


def _then(first: Callable[..., None], second: Callable[[], None]) -> Callable[..., None]:
    def both(*args: Any) -> None:
        first(*args)
        second()

    return both


def _compiled_backward(network: Network) -> Callable[..., None]:
    from torch._dynamo import config

    compiled = config.patch(compiled_autograd=True)(lambda *args: torch.compile(_backward)(*args))

    def backward(output: Tensor, gradient: Tensor | None = None) -> None:
        plain = network.kernels == Kernels()  # what the probe compares with
        (_backward if plain else compiled)(output, gradient)

    return backward


def _backward(output: Tensor, gradient: Tensor | None) -> None:
    output.backward(gradient)


def _wrapped(
    runner: Runner, requested: schema.Layout, layout: Layout, mesh: ParallelMesh | None, sharded: DataParallel | None
) -> Runner:
    """Applies the compiler's settings, which are global to the process, only while micro-batches run."""
    patches: list[Callable[[], Any]] = []
    if layout.compile and layout.recompute == "operations":
        from torch._functorch import config as autograd_config

        patches.append(partial(autograd_config.patch, activation_memory_budget=_COMPILED_ACTIVATION_BUDGET))
    if requested.tensor_overlap and mesh is not None and layout.tensor > 1:
        from samestep.parallel.overlap import overlapping  # which imports the compiler

        patches.append(partial(overlapping, mesh.tensor))

    def run(*args: Any, **kwargs: Any) -> list[Any]:
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch())
            try:
                return runner(*args, **kwargs)
            except Exception:
                if sharded is not None:  # so that the run can go on after a failed probe or running out of memory
                    sharded.reset_after_error()
                raise

    return run if patches or sharded is not None else runner
