"""Data parallelism on FSDP2: replicated (DDP), sharded (FSDP), or both (HSDP).

Replication is a mesh whose shard axis has size 1, so every layout runs the same code and overlaps its reductions with
the backward pass. Without `reshard`, a rank keeps full weights and gradients during a step, which costs one all-gather
and one reduce-scatter of the model per step. With it, every micro-batch costs two all-gathers and a reduce-scatter.
Gradients are summed, never averaged.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard

from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.parallel.mesh import ParallelMesh
from samestep.parallel.ordered import Bucket, OrderedSums
from samestep.parallel.sharding import set_tensor
from samestep.parallel.unused import UnusedWeights


@dataclass(frozen=True)
class FSDPPolicy:
    device: torch.device
    dtype: torch.dtype
    reduce_dtype: torch.dtype
    reshard: bool
    offload: bool
    fp32_masters: bool = True  # otherwise the shards of trainable weights are in `dtype` too


class DataParallel:
    """`root` wraps `model`. Its FSDP group holds all weights outside the blocks, so tied weights share a group."""

    def __init__(
        self,
        root: Any,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        experts: Sequence[nn.Module],
        axes: ParallelMesh,
        policy: FSDPPolicy,
        ignored: set[nn.Parameter] | None = None,
    ) -> None:
        """`experts` are sharded over another mesh than the rest of their blocks. `ignored` weights stay replicated."""
        for weight in model.parameters():
            if weight.is_floating_point() and not (weight.requires_grad and policy.fp32_masters):
                weight.data = weight.data.to(policy.dtype)
        with_policy = partial(
            fully_shard,
            # Inputs are not cast, to match a single device: loss weights and RoPE's angles may be fp32.
            mp_policy=MixedPrecisionPolicy(policy.dtype, policy.reduce_dtype, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(is_gpu(policy.device)) if policy.offload else OffloadPolicy(),
            reshard_after_forward=policy.reshard,
            ignored_params=ignored,
        )

        @_parameters_start_frozen()
        def shard(module: nn.Module, mesh: Any, **options: Any) -> Any:
            placement = partial(_shard_dim, mesh["shard"].size())
            return with_policy(module, mesh=mesh, shard_placement_fn=placement, **options)

        self._groups: list[Any] = [
            *(shard(module, axes.sparse.sharding) for module in experts),
            *(shard(block, axes.dense.sharding) for block in blocks),
            shard(root, axes.dense.sharding, reshard_after_forward=False),
        ]
        for group in self._groups:  # any group that is left out would silently average its gradients
            group.set_gradient_divide_factor(1.0)
            group.set_force_sum_reduction_for_comms(True)

        buffers = dict(model.named_buffers(remove_duplicate=False))
        root.to_empty(device="cpu" if policy.offload else policy.device)  # this also wipes the buffers
        for name, buffer in buffers.items():
            set_tensor(model, name, buffer.to(policy.device))
        self._root, self._reshard, self._all_gathered_once = root, policy.reshard, False
        self._model, self._dtype, self._reductions_deferred = model, policy.dtype, False
        self._unused: UnusedWeights | None = None
        self.ordered_sums: OrderedSums | None = None
        # On CUDA, torch 2.11's FSDP fails on a forward method that has no argument.
        root.idle = lambda _: torch.zeros((), device=policy.device, requires_grad=True) * 1
        register_fsdp_forward_method(root, "idle")
        for group in self._param_groups():
            # FSDP chooses its dtypes again at every explicit `unshard`.
            group._init_mp_dtypes = partial(_choose_dtypes, group, policy.fp32_masters)
            group._init_mp_dtypes()
        # FSDP may move the shards in its first forward, so run that before anyone keeps a reference.
        with torch.no_grad():
            root.idle(None)
        self.refresh()
        self.weights: dict[str, nn.Parameter] = dict(model.named_parameters())

    def allow_unused(self, names: Sequence[str], world: World) -> None:
        """Lets ranks differ in which of these weights they use. `after_last_backward` then has to end each step."""
        group_of = {weight: group for group in reversed(self._groups) for weight in group.parameters()}
        by_group: dict[nn.Module, list[str]] = {}
        for name in names:
            by_group.setdefault(group_of[self.weights[name]], []).append(name)
        self._unused = UnusedWeights(self._model, by_group, world) if names else None

    def sum_in_order(self, axes: ParallelMesh) -> None:
        """Replaces FSDP's reductions by `OrderedSums`. `after_last_backward` then has to end each step."""
        self.ordered_sums = OrderedSums()
        all_meshes = [axes.dense] if axes.sparse is axes.dense else [axes.dense, axes.sparse]
        ranks = {meshes.sharding: axes.summing_ranks(meshes) for meshes in all_meshes}
        for group in self._param_groups():
            if params := [param for param in group.fsdp_params if param.sharded_param.requires_grad]:
                weights = [param.sharded_param for param in params]
                bucket = Bucket(weights, ranks[weights[0].device_mesh])
                group.post_backward = partial(_send_gradients, self.ordered_sums, bucket, group, params)

    def after_last_backward(self) -> None:
        if self.ordered_sums:
            self.ordered_sums.finish()
        if self._unused:
            self._unused.drop_gradients(self.weights)

    def before_micro_batch(self, last: bool) -> None:
        self._set_gradient_sync(reduce=(last and not self._reductions_deferred) or self._reshard, all_reduce=last)

    def before_interleaved_micro_batches(self) -> None:
        """For a pipeline, where no backward pass is the last for all blocks. `flush_gradients` ends the step."""
        self._set_gradient_sync(reduce=self._reshard, all_reduce=True)

    def flush_gradients(self, last: bool) -> None:
        """Runs an empty backward pass, in which FSDP collects pending gradients, and reduces them if `last`."""
        self._set_gradient_sync(reduce=last, all_reduce=True)
        self._root.idle(None).backward()

    def refresh(self) -> None:
        for group in self._groups:
            group.reshard()
        for group in self._param_groups():  # FSDP records every forward pass, and only a backward pass clears that
            group.comm_ctx.post_forward_order.clear()
            group._post_forward_indices.clear()

    def bytes_to_gather(self) -> int:
        if not self._reshard:
            return 0
        sizes = ((w.numel(), self._dtype if w.is_floating_point() else w.dtype) for w in self.weights.values())
        return sum(elements * dtype.itemsize for elements, dtype in sizes)

    @contextmanager
    def gathered(self, keep: bool) -> Iterator[None]:
        """Without `keep`, only the root's weights stay gathered, and a block gathers its own for each forward pass."""
        *inner, root = self._groups
        for group in inner if keep else ():
            group.set_reshard_after_forward(False, recurse=False)
            group.unshard()
        root.unshard()
        try:
            yield
        finally:
            for group in inner if keep else ():
                group.set_reshard_after_forward(self._reshard, recurse=False)
            self.refresh()

    def reset_after_error(self) -> None:
        """Discards all gradients and FSDP's progress after a micro-batch has raised."""
        for group in self._end_backward():
            group._partial_reduce_output = None
            for weight in group.fsdp_params:
                weight.unsharded_accumulated_grad = weight.sharded_param.grad = None
                if hasattr(weight, "_unsharded_param"):
                    weight.unsharded_param.grad = None
        if self._unused:
            self._unused.reset()
        if self.ordered_sums:
            self.ordered_sums.reset()
        self.refresh()

    def defer_reductions(self) -> None:
        """Leaves all reductions to `flush_gradients`, as compiled autograd runs FSDP's hooks before gradients exist."""
        self._reductions_deferred = True

    def after_compiled_backward(self) -> None:
        self._end_backward()
        self.flush_gradients(last=False)

    def _end_backward(self) -> list[Any]:
        """Marks the backward pass as ended, or FSDP would never reduce again. Returns FSDP's parameter groups."""
        root = fully_shard.state(self._root)  # type: ignore[attr-defined]
        idle, param_groups = type(root._training_state).IDLE, self._param_groups()
        root._state_ctx.post_backward_final_callback_queued, root._state_ctx.iter_forward_root = False, None
        root._comm_ctx.post_forward_order.clear()
        for state in root._state_ctx.all_states:
            state._training_state = idle
        for group in param_groups:
            group._training_state = idle
            group.finalize_backward()
        return param_groups

    def _param_groups(self) -> list[Any]:
        root, param_groups = fully_shard.state(self._root), list[Any]()  # type: ignore[attr-defined]
        root._lazy_init()
        for state in root._state_ctx.all_states:
            # torch 2.11 has one group or none.
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            param_groups += filter(None, groups)
        return param_groups

    def _set_gradient_sync(self, reduce: bool, all_reduce: bool) -> None:
        if not reduce and not self._all_gathered_once:
            # FSDP fails to accumulate gradients for a group that was never gathered, such as an unused vision tower.
            self._all_gathered_once = True
            for group in self._groups:
                group.unshard()
                group.reshard()
        for group in self._groups:
            group.set_requires_gradient_sync(reduce, recurse=False)
            group.set_requires_all_reduce(all_reduce, recurse=False)
            group.set_reshard_after_backward(reduce, recurse=False)


def _send_gradients(sums: OrderedSums, bucket: Bucket, group: Any, params: Sequence[Any], *_: Any) -> None:
    """FSDP's own hook then finds no gradient, and only frees the gathered weights."""
    gathered = [getattr(param, "_unsharded_param", None) for param in params]
    gradients = [None if weight is None else weight.grad for weight in gathered]
    for weight in gathered:
        if weight is not None:
            weight.grad = None
    type(group).post_backward(group)
    if any(gradient is not None for gradient in gradients):
        sums.add(bucket, gradients)


def _choose_dtypes(group: Any, fp32_masters: bool) -> None:
    type(group)._init_mp_dtypes(group)
    if not fp32_masters:  # FSDP would round each reduced gradient to its weight's dtype
        group._orig_dtype = torch.float32
    for param in group.fsdp_params:
        if not param.sharded_param.is_floating_point():
            param.param_dtype = None  # torch 2.11 would cast the bytes of a packed weight
        elif not fp32_masters and param.sharded_param.grad_dtype != torch.float32:
            param.sharded_param.grad_dtype = torch.float32


@contextmanager
def _parameters_start_frozen() -> Iterator[None]:
    """torch 2.11's FSDP makes each shard trainable before it copies `requires_grad`, which fails for packed bytes."""
    constructor = nn.Parameter.__new__
    defaults, constructor.__defaults__ = constructor.__defaults__, (None, False)
    try:
        yield
    finally:
        constructor.__defaults__ = defaults


def _shard_dim(shards: int, weight: nn.Parameter) -> Shard:
    """Shards stacked experts along a dimension that divides evenly, since FSDP would pad too few experts."""
    even = (dim for dim, size in enumerate(weight.shape) if size % shards == 0)
    return Shard(next(even, 0) if weight.ndim == 3 else 0)
