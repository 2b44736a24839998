"""Assigns each shard of a checkpoint to one rank, and writes the shards and their index in torch's format."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta

from samestep.distributed import World, local_part
from samestep.errors import RunError, first_line

Shards = dict[MetadataIndex, Callable[[], Tensor]]  # A shard is copied to the CPU only when its function is called.
Positions = dict[MetadataIndex, _StorageInfo]


class ShardWriter:
    """A shard that several ranks hold is written by one of them. The assignment is reused while it stays valid."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._local_items: list[WriteItem] | None = None
        self._assigned: list[MetadataIndex] = []
        self._entries: dict[str, Any] = {}  # Only rank 0 has them.

    def assign(self, tensors: Mapping[str, Tensor]) -> dict[MetadataIndex, Tensor]:
        """The shards that this rank must write, as views of the live tensors. A collective."""
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(tensors))
        # An empty shard can have the same offset as a full one, and the planner would drop the full one as a duplicate.
        writable = {name for name, tensor in tensors.items() if local_part(tensor).numel() or not tensor.numel()}
        local_items = [item for item in planner.create_local_plan().items if item.index.fqn in writable]
        if self._world.all_reduce_max([local_items != self._local_items])[0]:
            local_plans = self._world.gather(SavePlan(local_items))
            assignments: list[list[MetadataIndex]] = []

            def make_global_plan() -> None:
                try:
                    plans, metadata = planner.create_global_plan(local_plans)
                except (ValueError, AssertionError) as error:
                    raise RunError(f"the ranks' tensors do not add up to a checkpoint: {first_line(error)}") from None
                self._entries = metadata.state_dict_metadata
                assignments.extend([item.index for item in plan.items] for plan in plans)

            self._world.on_rank0(make_global_plan)
            self._local_items, self._assigned = local_items, self._world.scatter(assignments)
        return {index: local_part(tensors[index.fqn].detach()) for index in self._assigned}

    def index(self, positions: Iterable[Positions]) -> bytes:
        """On rank 0: the content of `.metadata`, given where each rank has written its shards."""
        stored = {index: position for of_rank in positions for index, position in of_rank.items()}
        names = {index.fqn for index in stored}
        metadata = Metadata({name: entry for name, entry in self._entries.items() if name in names})
        return pickle.dumps(replace(metadata, storage_data=stored, storage_meta=StorageMeta(), version="1.0.0"))


def write_shards(shards: Shards, name: str, is_canceled: Callable[[], bool], stream: Any) -> Positions:
    positions = {}
    for index, fetch in shards.items():
        if is_canceled():
            raise InterruptedError("the save was canceled")
        shard, start = fetch(), stream.tell()
        # torch.save would write a view's entire storage.
        torch.save(shard if shard.untyped_storage().nbytes() == shard.nbytes else shard.clone(), stream)
        positions[index] = _StorageInfo(name, start, stream.tell() - start)
    return positions
