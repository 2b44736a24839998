"""Which ranks work together on what.

Ranks are numbered as (pipeline, replicate, shard, context, tensor), so the axes that talk most are
the nearest. The expert axis is cut out of shard and context, and adds no ranks.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samestep.distributed import World
from samestep.parallel.collectives import Group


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
    """For weights that are split along one axis, and then sharded."""

    sharding: DeviceMesh  # ([replicate,] shard), for FSDP
    whole: DeviceMesh  # (the splitting axis, [replicate,] shard), on the device that stores the weights


class ParallelMesh:
    """Every rank makes every group, in one order."""

    def __init__(self, world: World, degrees: ParallelDims, offload: bool) -> None:
        self.degrees, self._world = degrees, world
        self._storage = "cpu" if offload else world.device.type
        d = degrees
        grid = torch.arange(world.size).view(d.pipeline, d.replicate * d.shard, d.context, d.tensor)
        #: Ranks of one `hand` get the same passes.
        self.dp_rank, self.dp_size = int((grid == world.rank).nonzero()[0, 1]), d.replicate * d.shard
        self.tensor = self._group(grid.reshape(-1, d.tensor))
        self.context = self._group(grid.transpose(2, 3).reshape(-1, d.context))
        if min(d.context, d.tensor) > 1:
            self.tokens = self._group(grid.reshape(-1, d.context * d.tensor))
        else:
            self.tokens = self.context if d.context > 1 else self.tensor
        lines = grid.flatten(1).T
        self.pipeline = self._group(lines)
        self.ends = self._group(lines[:, [0, -1]]) if d.pipeline > 2 else self.pipeline

        self.dense = self._meshes(grid.view(d.pipeline, d.replicate, -1, d.tensor).permute(0, 3, 1, 2))
        self.expert, self.sparse = Group(), self.dense
        if max(d.expert, d.tensor) > 1:
            # The experts see other tokens on each tensor rank, so to them that axis is one more to shard over.
            by_expert = grid.view(d.pipeline, d.replicate, -1, d.expert, d.tensor).permute(0, 3, 1, 2, 4).flatten(3)
            self.sparse = self._meshes(by_expert)
            self.expert = self._group(by_expert.movedim(1, -1).reshape(-1, d.expert))

    @property
    def reports(self) -> bool:
        """Whether this is the one rank of its hand whose sums count."""
        return self.tokens.rank == 0 and self.pipeline.rank == self.pipeline.size - 1

    def _group(self, members: torch.Tensor) -> Group:
        """This rank's row of `members`."""
        if members.shape[1] == 1:
            return Group()
        mine, _ = dist.new_subgroups_by_enumeration(members.tolist(), backend=self._world.backend)
        return Group() if mine is None else Group(mine, mine.group_name, mine.size(), mine.rank())

    def _meshes(self, ranks: torch.Tensor) -> Meshes:
        names: tuple[str, ...] = ("pipeline", "split", "replicate", "shard")
        sharding = names[2:] if self.degrees.replicate > 1 else names[3:]
        used = [at for at, name in enumerate(names) if name in sharding or ranks.shape[at] > 1]
        ranks, names = ranks.reshape([ranks.shape[at] for at in used]), tuple(names[at] for at in used)
        mesh = stored = self._world.mesh_of(ranks, names, self._world.device.type)
        if "split" in names and self._storage != mesh.device_type:
            stored = self._world.mesh_of(ranks, names, self._storage)
        return Meshes(mesh[sharding], stored[tuple(name for name in names if name != "pipeline")])
