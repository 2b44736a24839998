"""Presents model-parallel weights to the optimizer and to checkpoints by their global names and full shapes.

Tensor and expert shards are wrapped as DTensors without a copy. Weights that several tensor or pipeline ranks hold
cost one coalesced all-reduce of their gradients per step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from samestep.distributed import local_part
from samestep.parallel.collectives import Group
from samestep.parallel.fsdp import DataParallel
from samestep.parallel.sharding import WeightShard


@dataclass(frozen=True)
class ReplicatedWeights:
    """Weights that every rank of `group` holds, so that their gradients must be summed over it."""

    names: Sequence[str]
    group: Group
    some_idle: bool = False  # whether a rank may hold one that it does not use


class SplitWeights:
    def __init__(
        self,
        sharded: DataParallel,
        aliases: Mapping[str, str],
        shards: Mapping[str, tuple[WeightShard, DeviceMesh]],
        replicas: Sequence[ReplicatedWeights],
    ) -> None:
        self.before_micro_batch, self.flush_gradients = sharded.before_micro_batch, sharded.flush_gradients
        self._sharded = sharded
        self.before_interleaved_micro_batches = sharded.before_interleaved_micro_batches
        self.refresh, self.bytes_to_gather, self.gathered = sharded.refresh, sharded.bytes_to_gather, sharded.gathered
        # The last stage knows a tied weight only by its output layer's name.
        self._local = {aliases.get(name, name): weight for name, weight in sharded.weights.items()}
        self._shards, self._replicas = {name: shard for name, shard in shards.items() if name in self._local}, replicas
        self.weights = self._local | {
            name: nn.Parameter(self._as_global(name, self._local[name]), self._local[name].requires_grad)
            for name in self._shards
        }
        for name in self._shards:
            self.weights[name].grad_dtype = self._local[name].grad_dtype

    @torch.no_grad()
    def after_last_backward(self) -> None:
        self._sharded.after_last_backward()
        for replicas in self._replicas:
            weights = [w for name in replicas.names if (w := self._local.get(name)) is not None and w.requires_grad]
            if replicas.some_idle and weights:
                # All ranks must reduce the same tensors, so agree on which were used. The rest keep no gradient.
                used = torch.tensor([int(weight.grad is not None) for weight in weights], device="cpu")
                for weight, users in zip(weights, replicas.group.all_reduce_(used).tolist(), strict=True):
                    if users and weight.grad is None:
                        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
            gradients = [local_part(weight.grad) for weight in weights if weight.grad is not None]
            replicas.group.all_reduce_coalesced_(gradients, in_rank_order=self._sharded.ordered_sums is not None)
        for name in self._shards:
            if (gradient := self._local[name].grad) is not None:
                self.weights[name].grad, self._local[name].grad = self._as_global(name, gradient), None

    def _as_global(self, name: str, local: Tensor) -> DTensor:
        """Wraps the same memory. FSDP shards the tensor or expert shard, so the placements nest in that order."""
        assert isinstance(local, DTensor)
        shard, mesh = self._shards[name]
        stride = torch.empty(shard.full_shape, device="meta").stride()
        placements = (Shard(shard.dim), *local.placements)
        return DTensor.from_local(local_part(local.detach()), mesh, placements, shape=shard.full_shape, stride=stride)
