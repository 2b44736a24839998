"""The process groups and device meshes of the parallel axes.

Ranks are laid out as (pipeline, replicate, shard, context, tensor), so the axes that communicate most have the nearest
ranks. The expert axis reuses ranks of the shard and context axes, and adds none.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samestep.distributed import World
from samestep.parallel.collectives import Group
from samestep.parallel.ordered import Ranks

MODEL_AXES = ("tensor", "context", "pipeline", "expert")  # those that split the model or its micro-batches


@dataclass(frozen=True)
class ParallelDims:
    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1

    @property
    def splits_the_model(self) -> bool:
        return max(self.tensor, self.context, self.pipeline, self.expert) > 1


@dataclass(frozen=True)
class Meshes:
    """The meshes for weights that are split along the tensor or expert axis, and then sharded by FSDP."""

    sharding: DeviceMesh  # ([replicate,] shard), for FSDP
    full: DeviceMesh  # (tensor or expert, [replicate,] shard), on the device that stores the weights
    members: torch.Tensor  # the ranks of each `sharding` mesh, as (meshes, replicate, shard)


class ParallelMesh:
    """Creating a group is a collective call, so every rank creates all groups in the same order."""

    def __init__(self, world: World, degrees: ParallelDims, offload: bool) -> None:
        self.degrees, self._world = degrees, world
        self._storage = "cpu" if offload else world.device.type
        d = degrees
        grid = torch.arange(world.size).view(d.pipeline, d.replicate * d.shard, d.context, d.tensor)
        #: Ranks in one tensor, context or pipeline group share their `dp_rank`, and get the same micro-batches.
        self.dp_rank, self.dp_size = int((grid == world.rank).nonzero()[0, 1]), d.replicate * d.shard
        self.tensor = self._group(grid.reshape(-1, d.tensor))
        self.context = self._group(grid.transpose(2, 3).reshape(-1, d.context))
        if min(d.context, d.tensor) > 1:
            self.tokens = self._group(grid.reshape(-1, d.context * d.tensor))
        else:
            self.tokens = self.context if d.context > 1 else self.tensor
        pipelines = grid.flatten(1).T
        self.pipeline = self._group(pipelines)
        self.ends = self._group(pipelines[:, [0, -1]]) if d.pipeline > 2 else self.pipeline

        self.dense = self._meshes(grid.view(d.pipeline, d.replicate, -1, d.tensor).permute(0, 3, 1, 2))
        self.expert, self.sparse = Group(), self.dense
        if max(d.expert, d.tensor) > 1:
            # Each tensor rank sends different tokens to the experts, so for them it is one more axis to shard over.
            by_expert = grid.view(d.pipeline, d.replicate, -1, d.expert, d.tensor).permute(0, 3, 1, 2, 4).flatten(3)
            self.sparse = self._meshes(by_expert)
            self.expert = self._group(by_expert.movedim(1, -1).reshape(-1, d.expert))

    @property
    def reports(self) -> bool:
        """Whether this rank reports metrics for all ranks with its `dp_rank`, so that they are counted once."""
        return self.tokens.rank == 0 and self.pipeline.rank == self.pipeline.size - 1

    def summing_ranks(self, meshes: Meshes) -> Ranks:
        """The ranks that add their gradients of the weights on `meshes`. It may create groups."""
        mesh, (replicas, shards) = meshes.sharding, meshes.members.shape[1:]
        replica_group = mesh.get_group("replicate") if replicas > 1 else None
        if replicas > 1 and shards > 1:
            return Ranks(replicas, shards, self._group(meshes.members.flatten(1)).processes, replica_group)
        return Ranks(replicas, shards, replica_group or mesh.get_group("shard"), replica_group)

    def _group(self, members: torch.Tensor) -> Group:
        """Creates a group for each row of `members`, and returns this rank's."""
        if members.shape[1] == 1:
            return Group()
        group, _ = dist.new_subgroups_by_enumeration(members.tolist(), backend=self._world.backend)
        return Group() if group is None else Group(group, group.group_name, group.size(), group.rank())

    def _meshes(self, ranks: torch.Tensor) -> Meshes:
        names: tuple[str, ...] = ("pipeline", "split", "replicate", "shard")
        members = ranks.flatten(0, 1)
        sharding = names[2:] if self.degrees.replicate > 1 else names[3:]
        used = [dim for dim, name in enumerate(names) if name in sharding or ranks.shape[dim] > 1]
        ranks, names = ranks.reshape([ranks.shape[dim] for dim in used]), tuple(names[dim] for dim in used)
        mesh = stored = self._world.mesh_of(ranks, names, self._world.device.type)
        if "split" in names and self._storage != mesh.device_type:
            stored = self._world.mesh_of(ranks, names, self._storage)
        return Meshes(mesh[sharding], stored[tuple(name for name in names if name != "pipeline")], members)
