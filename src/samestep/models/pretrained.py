"""Stored weights, read one unit at a time so that no rank holds the whole model."""

import json
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samestep.errors import InputError, first_line, some
from samestep.models.conversion import Converter
from samestep.models.hub import find_file
from samestep.models.structure import aliases, stored_tensors, units

log = logging.getLogger(__name__)


def pretrained_weights(meta_model: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each stored tensor of `skeleton`, whole and in fp32, unit by unit in the model's order."""
    stored, found = StoredWeights(meta_model, name), set[str]()
    for unit in stored.units:
        tensors = stored.read(unit)
        found.update(tensors)
        while tensors:
            yield tensors.popitem()
    stored.check_complete(found)


class StoredWeights:
    """The weights files of the model `name`, under the names that `skeleton` has for their tensors."""

    def __init__(self, meta_model: Any, name: str) -> None:
        self._name, self._converter, self._tied = name, Converter(meta_model), aliases(meta_model)
        self._parameters = dict(meta_model.named_parameters()).keys()
        #: The skeleton's own tensors, for their shapes and types.
        self.expected = stored_tensors(meta_model)
        entries = {key: (file, shape) for file in _weights_files(name) for key, shape in tensor_shapes(file).items()}
        self._homes = {key: file for key, (file, _) in entries.items()}
        self._keys: dict[str, list[str]] = {}
        self._unused: set[str] = set()
        #: The tensors that a file holds just as the model does, so that any part of them can be read alone.
        self.sliceable: set[str] = set()
        for key, (target, only_renamed) in self._converter.names_in_model(list(entries)).items():
            if (target := self._tied.get(target, target)) not in self.expected:
                self._unused.add(target)
                continue
            if only_renamed and target not in self._keys and entries[key][1] == self.expected[target].shape != ():
                self.sliceable.add(target)
            else:
                self.sliceable.discard(target)
            self._keys.setdefault(target, []).append(key)
        #: Where one stored tensor is split into several of the model's, the first name stands for them all.
        self.units = list(units(meta_model, filter(self._keys.__contains__, self.expected)).values())

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Whole tensors, for names of one unit."""
        with self._opened([key for name in names for key in self._keys[name]]) as stored:
            tensors = self._converter.convert(stored)
        for alias in tensors.keys() & self._tied.keys():
            copy = tensors.pop(alias)
            if not torch.equal(tensors.setdefault(self._tied[alias], copy), copy):
                raise InputError(
                    f"{self._name} stores different values for {alias} and {self._tied[alias]}, which its config ties; "
                    "set model.overrides.tie_word_embeddings=false"
                )
        return tensors

    def read_slices(self, slices: Mapping[str, tuple[slice, ...]]) -> Iterator[tuple[str, Tensor]]:
        """Parts of `sliceable` tensors. The files are mapped, so only the pages that hold those parts are read."""
        with self._opened([self._keys[name][0] for name in slices]) as stored:
            for name, place in slices.items():
                yield name, stored[self._keys[name][0]][place].to(self.expected[name].dtype)

    def check_complete(self, found: Set[str]) -> None:
        missing = self.expected.keys() - found
        if lacking := self._converter.that_matter(missing, set())[0] or sorted(missing & self._parameters):
            raise InputError(
                f"{self._name} has no weights for {some(lacking)}; set model.init=random to start without any"
            )
        if spare := self._converter.that_matter(set(), self._unused)[1]:
            log.warning("%s holds weights that this model has no place for: %s", self._name, some(spare))

    @contextmanager
    def _opened(self, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Files are closed after each unit, so that its pages stop counting as this process's."""
        with ExitStack() as stack:
            files = {file: _open(file, stack) for file in {self._homes[key] for key in keys}}
            yield {key: files[self._homes[key]](key) for key in keys}


def with_new_tokens(per_token: Tensor, size: int) -> Tensor:
    """An added token starts as the mean of the others, so it takes next to no probability from them."""
    mean = per_token.mean(dim=0, keepdim=True)
    return torch.cat([per_token, mean.expand(size - len(per_token), *per_token.shape[1:])])


def _weights_files(name: str) -> list[Path]:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if whole := find_file(name, file):
            return [whole]
        if index := find_file(name, f"{file}.index.json"):
            shards = {
                shard: find_file(name, shard) for shard in set(json.loads(index.read_text())["weight_map"].values())
            }
            if absent := sorted(shard for shard, path in shards.items() if path is None):
                raise InputError(f"{name} lacks the weights files {some(absent)}")
            return sorted(path for path in shards.values() if path)
    raise InputError(f"{name} has no weights; set model.init=random to train from scratch")


def _load_archive(file: Path) -> dict[str, Tensor]:
    """`weights_only` admits tensors and nothing that could run."""
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"  # only the newer format can be mapped
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)


def tensor_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    try:
        if file.suffix != ".safetensors":
            return {key: tuple(getattr(value, "shape", ())) for key, value in _load_archive(file).items()}
        with safe_open(file, "pt") as stored:
            return {key: tuple(stored.get_slice(key).get_shape()) for key in stored.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"cannot read the weights in {file}: {first_line(error)}") from None


def _open(file: Path, stack: ExitStack) -> Any:
    if file.suffix != ".safetensors":
        return _load_archive(file).__getitem__
    return stack.enter_context(safe_open(file, "pt")).get_slice


def read_tensors(file: Path, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the types that the file has."""
    if file.suffix != ".safetensors":
        archive = _load_archive(file)
        yield from ((key, archive[key].clone()) for key in keys)  # tensors of an archive may share memory
    else:
        with safe_open(file, "pt") as stored:
            yield from ((key, stored.get_tensor(key)) for key in keys)
