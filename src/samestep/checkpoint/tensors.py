"""Reads torch's distributed checkpoint format. Any layout can read what any other has written."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from samestep.errors import InputError, RunError, first_line, some
from samestep.storage import Place

_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "BytesStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}  # fmt: skip


class _IndexUnpickler(pickle.Unpickler):
    """torch stores the index as a pickle. A run folder may come from anyone, so only data classes are allowed."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return Path
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which is not allowed")
        return super().find_class(module, name)


class _FileSystem:
    """The two methods that torch's reader needs, for both paths and URLs."""

    def concat_path(self, folder: Place, name: str) -> Place:
        return folder / name

    def create_stream(self, path: Place, mode: str) -> BinaryIO:
        return path.open("rb")


class StoredTensors(dcp.FileSystemReader):
    def __init__(self, folder: Place) -> None:
        super().__init__(".")
        vars(self).update(fs=_FileSystem(), path=folder)
        self._folder = folder
        try:
            with (folder / ".metadata").open("rb") as stream:
                self._index = _IndexUnpickler(stream).load()
            self.entries: dict[str, Any] = self._index.state_dict_metadata
        except Exception as error:  # A damaged pickle can raise any exception.
            raise self._damaged(first_line(error)) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index

    def load_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Each rank reads the shards that it holds, without any communication."""
        mismatched = [
            name for name, t in tensors.items() if name not in self.entries or self.entries[name].size != t.shape
        ]
        if mismatched:
            raise InputError(f"{self._folder.parent} is from another model: {some(mismatched)} do not fit")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
                dcp.load({name: tensor.detach() for name, tensor in tensors.items()}, storage_reader=self, no_dist=True)
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise self._damaged(first_line(cause)) from None

    def read(self, names: list[str]) -> dict[str, Tensor]:
        """Full tensors, on the CPU."""
        stored = {name: self.entries[name] for name in names}
        tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
        self.load_into(tensors)
        return tensors

    def minimum_file_sizes(self) -> dict[str, int]:
        """The size that each file must have at least, according to the index."""
        sizes: dict[str, int] = {}
        for shard in self._index.storage_data.values():
            sizes[shard.relative_path] = max(sizes.get(shard.relative_path, 0), shard.offset + shard.length)
        return sizes

    def _damaged(self, cause: str) -> RunError:
        return RunError(
            f"cannot read the checkpoint {self._folder.parent}: {cause}; move it away to use an earlier one"
        )
