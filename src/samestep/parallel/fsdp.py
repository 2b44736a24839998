"""Replicated and sharded data parallelism, and both at once, on FSDP2.

Plain replication is the mesh whose shard axis has size 1, so every layout runs the same code and
overlaps its reduction with the backward pass.
"""

from collections.abc import Sequence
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

from samestep.parallel.mesh import ParallelMesh


@dataclass(frozen=True)
class Policy:
    """Without `reshard`, a rank keeps whole weights and gradients through a step's passes, and they
    travel once a step. With it they travel at every pass, except between replicas.
    """

    device: torch.device
    dtype: torch.dtype
    reduce_dtype: torch.dtype
    reshard: bool
    offload: bool


class DataParallel:
    """`root` wraps `model`. Its own group holds all that is in no block, so tied weights share a group."""

    def __init__(
        self,
        root: Any,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        experts: Sequence[nn.Module],
        axes: ParallelMesh,
        policy: Policy,
    ) -> None:
        """`experts` are sharded over other ranks than the rest of their blocks."""
        for frozen in model.parameters():
            if not frozen.requires_grad and frozen.is_floating_point():
                frozen.data = frozen.data.to(policy.dtype)
        with_policy = partial(
            fully_shard,
            # Inputs stay as the model made them, as on one device: loss weights and RoPE's angles may be fp32.
            mp_policy=MixedPrecisionPolicy(policy.dtype, policy.reduce_dtype, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(policy.device.type == "cuda") if policy.offload else OffloadPolicy(),
            reshard_after_forward=policy.reshard,
        )

        def shard(module: nn.Module, mesh: Any, **options: Any) -> Any:
            return with_policy(module, mesh=mesh, shard_placement_fn=partial(_dim_for, mesh["shard"].size()), **options)

        self._groups: list[Any] = [
            *(shard(module, axes.sparse.sharding) for module in experts),
            *(shard(block, axes.dense.sharding) for block in blocks),
            shard(root, axes.dense.sharding, reshard_after_forward=False),
        ]
        for group in self._groups:  # each one: a group that is left out averages, without a word
            group.set_gradient_divide_factor(1.0)
            group.set_force_sum_reduction_for_comms(True)

        buffers = dict(model.named_buffers(remove_duplicate=False))
        root.to_empty(device="cpu" if policy.offload else policy.device)  # which wipes the buffers too
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer.to(policy.device))
        self._root, self._reshard, self._all_gathered_once = root, policy.reshard, False
        self._held_back = False
        # On CUDA, torch 2.11's FSDP fails on a forward method that has no argument.
        root.idle = lambda _: torch.zeros((), device=policy.device, requires_grad=True) * 1
        register_fsdp_forward_method(root, "idle")
        with torch.no_grad():  # FSDP may move the shards at its first forward, and others are about to point at them
            root.idle(None)
        self.refresh()
        self.weights: dict[str, nn.Parameter] = dict(model.named_parameters())

    def before_pass(self, last: bool) -> None:
        self._expect(reduce=(last and not self._held_back) or self._reshard, all_reduce=last)

    def before_interleaved_passes(self) -> None:
        """For a pipeline, where no backward pass is the last for all blocks. `settle` ends the step."""
        self._expect(reduce=self._reshard, all_reduce=True)

    def settle(self, last: bool) -> None:
        """An empty pass. At its end FSDP takes up gradients that were made outside one, and if `last` reduces all."""
        self._expect(reduce=last, all_reduce=True)
        self._root.idle(None).backward()

    def refresh(self) -> None:
        for group in self._groups:
            group.reshard()

    def abandon(self) -> None:
        """After a pass has raised."""
        for group in self._end_backward():
            group._partial_reduce_output = None
            for weight in group.fsdp_params:
                weight.unsharded_accumulated_grad = weight.sharded_param.grad = None
                if hasattr(weight, "_unsharded_param"):
                    weight.unsharded_param.grad = None
        self.refresh()

    def hold_back(self) -> None:
        """For compiled autograd, which runs FSDP's hooks before the gradients are there.

        From now on those reduce nothing, and `after_compiled_backward` and `settle` do their work.
        """
        self._held_back = True

    def after_compiled_backward(self) -> None:
        self._end_backward()
        self.settle(last=False)

    def _end_backward(self) -> list[Any]:
        """Or FSDP would wait for that pass to end, and never reduce a gradient again. Returns its groups of weights."""
        root = fully_shard.state(self._root)  # type: ignore[attr-defined]
        idle, found = type(root._training_state).IDLE, []
        root._state_ctx.post_backward_final_callback_queued, root._state_ctx.iter_forward_root = False, None
        root._comm_ctx.post_forward_order.clear()
        for state in root._state_ctx.all_states:
            state._training_state = idle
            # torch 2.11 has one group or none.
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                group._training_state = idle
                group.finalize_backward()
                found.append(group)
        return found

    def _expect(self, reduce: bool, all_reduce: bool) -> None:
        if not reduce and not self._all_gathered_once:
            # FSDP fails to hold back the gradients of a group that never ran, such as a vision tower's.
            self._all_gathered_once = True
            for group in self._groups:
                group.unshard()
                group.reshard()
        for group in self._groups:
            group.set_requires_gradient_sync(reduce, recurse=False)
            group.set_requires_all_reduce(all_reduce, recurse=False)
            group.set_reshard_after_backward(reduce, recurse=False)


def _dim_for(shards: int, weight: nn.Parameter) -> Shard:
    """There may be fewer stacked experts than shards, and FSDP would pad them."""
    even = (dim for dim, size in enumerate(weight.shape) if size % shards == 0)
    return Shard(next(even, 0) if weight.ndim == 3 else 0)
