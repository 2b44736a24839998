"""Replicated and sharded data parallelism, and both at once, on FSDP2.

Plain replication is the mesh whose shard axis has size 1, so every layout runs the same code and
overlaps its reduction with the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samestep.mesh import World


class DataParallel:
    """`root` wraps `model`. Its own group holds all that is in no block, so tied weights share a group.

    Without `reshard`, a rank keeps whole weights and gradients through a step's passes, and they
    travel once a step. With it they travel at every pass, except between replicas.
    """

    def __init__(
        self,
        root: nn.Module,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        world: World,
        *,
        replicate: int,
        dtype: torch.dtype,
        reshard: bool,
    ) -> None:
        shard = world.size // replicate
        mesh = world.mesh(shard=shard) if replicate == 1 else world.mesh(replicate=replicate, shard=shard)
        # Inputs stay as the model made them, as on one device: loss weights and RoPE's angles may be fp32.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for frozen in model.parameters():
            if not frozen.requires_grad and frozen.is_floating_point():
                frozen.data = frozen.data.to(dtype)
        self._reshard, self._all_gathered_once = reshard, False
        self._groups: list[Any] = [
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard and module is not root)
            for module in (*blocks, root)
        ]
        for group in self._groups:  # each one: a group that is left out averages, without a word
            group.set_gradient_divide_factor(1.0)
            group.set_force_sum_reduction_for_comms(True)

        buffers = dict(model.named_buffers(remove_duplicate=False))
        root.to_empty(device=world.device)  # which wipes the buffers too
        for name, buffer in model.named_buffers(remove_duplicate=False):
            buffer.copy_(buffers[name])
        self.weights: dict[str, nn.Parameter] = dict(model.named_parameters())

    def before_pass(self, last: bool) -> None:
        if not last and not self._all_gathered_once:
            # FSDP fails to hold back the gradients of a group that never ran, such as a vision tower's.
            self._all_gathered_once = True
            for group in self._groups:
                group.unshard()
                group.reshard()
        for group in self._groups:
            group.set_requires_gradient_sync(last or self._reshard, recurse=False)
            group.set_requires_all_reduce(last, recurse=False)
            group.set_reshard_after_backward(last or self._reshard, recurse=False)

    def refresh(self) -> None:
        for group in self._groups:
            group.reshard()
