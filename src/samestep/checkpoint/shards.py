"""Writing torch's distributed checkpoint format: which rank writes which piece, the pieces, and their index."""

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

Pieces = dict[MetadataIndex, Callable[[], Tensor]]  # each is fetched to the CPU only when it is needed
Positions = dict[MetadataIndex, _StorageInfo]


class ShardWriter:
    """This rank's share of the writing. Of a piece that several ranks hold, one writes it."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._held: list[WriteItem] | None = None
        self._mine: list[MetadataIndex] = []
        self._entries: dict[str, Any] = {}  # on rank 0

    def of(self, tensors: Mapping[str, Tensor]) -> dict[MetadataIndex, Tensor]:
        """Called by every rank. The pieces are the live tensors."""
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(tensors))
        # An empty shard may start where a full one does, and be taken for its twin.
        items = planner.create_local_plan().items
        held = [
            item for item in items if local_part(tensors[item.index.fqn]).numel() or not tensors[item.index.fqn].numel()
        ]
        if self._world.all_reduce_max([held != self._held])[0]:
            everyones = self._world.gather(SavePlan(held))
            shares: list[list[MetadataIndex]] = []

            def divide() -> None:
                try:
                    plans, metadata = planner.create_global_plan(everyones)
                except (ValueError, AssertionError) as error:
                    raise RunError(f"the ranks' tensors do not add up to a checkpoint: {first_line(error)}") from None
                self._entries = metadata.state_dict_metadata
                shares.extend([item.index for item in plan.items] for plan in plans)

            self._world.on_rank0(divide)
            self._held, self._mine = held, self._world.scatter(shares)
        return {index: local_part(tensors[index.fqn].detach()) for index in self._mine}

    def index(self, positions: Iterable[Positions]) -> bytes:
        """On rank 0: the content of `.metadata`, for the pieces that the ranks have written."""
        stored = {index: position for each in positions for index, position in each.items()}
        names = {index.fqn for index in stored}
        metadata = Metadata({name: entry for name, entry in self._entries.items() if name in names})
        return pickle.dumps(replace(metadata, storage_data=stored, storage_meta=StorageMeta(), version="1.0.0"))


def write_pieces(pieces: Pieces, name: str, stream: Any, go_on: Callable[[], bool]) -> Positions:
    positions = {}
    for index, fetch in pieces.items():
        if not go_on():
            raise InterruptedError("it was broken off")
        piece, start = fetch(), stream.tell()
        # torch.save writes all the storage behind a view.
        torch.save(piece if piece.untyped_storage().nbytes() == piece.nbytes else piece.clone(), stream)
        positions[index] = _StorageInfo(name, start, stream.tell() - start)
    return positions
