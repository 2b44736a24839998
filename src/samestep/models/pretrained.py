"""Reads pretrained weights one unit (a block) at a time, so that no rank holds the full model."""

import json
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from samestep.errors import InputError, first_line, some
from samestep.kernels.four_bit import BLOCK_SIZES
from samestep.models import classifier
from samestep.models.conversion import Converter
from samestep.models.hub import find_file, missing_file_error
from samestep.models.quantized_files import FileFormat
from samestep.models.structure import aliases, stored_tensors, units

log = logging.getLogger(__name__)


def pretrained_weights(meta_model: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yields each stored tensor of `meta_model`, in full and in fp32, unit by unit in the model's order."""
    stored, loaded = StoredWeights(meta_model, name), set[str]()
    for unit in stored.units:
        tensors = stored.read(unit)
        loaded.update(tensors)
        while tensors:
            yield tensors.popitem()
    stored.check_complete(loaded)


class StoredWeights:
    """The weights files of the model `name`, with tensors named as in `meta_model`."""

    def __init__(self, meta_model: Any, name: str) -> None:
        self._name, self._converter, self._tied = name, Converter(meta_model), aliases(meta_model)
        self._parameters = dict(meta_model.named_parameters()).keys()
        #: The meta-device tensors, for their shapes and dtypes.
        self.expected = stored_tensors(meta_model)
        entries = {key: (file, shape) for file in weights_files(name) for key, shape in tensor_shapes(file).items()}
        self._file_of = {key: file for key, (file, _) in entries.items()}
        self._format = FileFormat.of(name)
        self._parts = self._format.parts(entries)
        self._conv1d = {f"{path}.weight" for path, layer in meta_model.named_modules() if isinstance(layer, Conv1D)}
        self._keys: dict[str, list[str]] = {}
        self._unused: set[str] = set()
        #: The tensors that need no conversion, so that a slice of them can be read on its own.
        self.sliceable: set[str] = set()
        head = classifier.head_parameters(meta_model)
        replaced = [] if not head or meta_model.keeps_head else [f"{classifier.output_layer(meta_model)}."]
        self._body = f"{meta_model.base_model_prefix}." if head else ""
        for key, (target, only_renamed) in self._converter.names_in_model(list(self._parts)).items():
            if (target := self._tied.get(target, target)) not in self.expected:
                self._unused.add(target)
                continue
            if target.startswith(tuple(replaced)):
                continue
            is_plain = only_renamed and self._format.kind is None
            if is_plain and target not in self._keys and entries[key][1] == self.expected[target].shape != ():
                self.sliceable.add(target)
            else:
                self.sliceable.discard(target)
            self._keys.setdefault(target, []).append(key)
        #: The weights of a score head that the files lack, or have for other labels. They start at random.
        self.new = [name for name in head if name not in self._keys]
        #: If a stored tensor is split into several of the model's, only the first of their names is listed.
        self.units = list(units(meta_model, filter(self._keys.__contains__, self.expected)).values())

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Reads full tensors. All `names` belong to one unit."""
        with self._opened(names) as stored:
            weights = {key: self._weight(name, key, stored[key]) for name in names for key in self._keys[name]}
            tensors = self._converter.convert(weights)
        for alias in tensors.keys() & self._tied.keys():
            copy = tensors.pop(alias)
            if not torch.equal(tensors.setdefault(self._tied[alias], copy), copy):
                raise InputError(
                    f"{self._name} stores different values for {alias} and {self._tied[alias]}, which its config ties; "
                    "set model.overrides.tie_word_embeddings=false"
                )
        return tensors

    def read_slices(self, slices: Mapping[str, tuple[slice, ...]]) -> Iterator[tuple[str, Tensor]]:
        """Reads slices of `sliceable` tensors. The files are memory-mapped, so only the needed pages are read."""
        with self._opened(list(slices)) as stored:
            for name, index in slices.items():
                yield name, stored[self._keys[name][0]][""][index].to(self.expected[name].dtype)

    def four_bit_kinds(self) -> dict[str, str]:
        """Names the weights that the files have in a 4-bit format which samestep can hold too, with that format."""
        with self._opened(list(self._keys)) as stored:
            kinds = {name: {self._format.four_bit_kind(stored[k]) for k in keys} for name, keys in self._keys.items()}
        # Stacking separate experts must not move the borders between blocks.
        aligned = (n for n in kinds if len(self._keys[n]) == 1 or not self.expected[n].shape[-1] % BLOCK_SIZES["nf4"])
        return {name: kind for name in aligned if len(kinds[name]) == 1 and (kind := kinds[name].pop())}

    def check_complete(self, loaded: Set[str]) -> None:
        missing = self.expected.keys() - loaded - set(self.new)
        if required := self._converter.without_ignorable(missing, set())[0] or sorted(missing & self._parameters):
            raise InputError(
                f"{self._name} has no weights for {some(required)}; set model.init=random to start without any"
            )
        # A classifier is meant to leave out the stored model's own head.
        in_body = {name for name in self._unused if name.startswith(self._body)}
        if unused := self._converter.without_ignorable(set(), in_body)[1]:
            log.warning("%s holds weights that this model has no place for: %s", self._name, some(unused))

    def _weight(self, name: str, key: str, parts: Mapping[str, Any]) -> Any:
        if self._format.kind is None:
            return parts[""]
        weight = self._format.dequantize(key, {suffix: part[...] for suffix, part in parts.items()})
        return weight.T if len(parts) > 1 and name in self._conv1d else weight  # quantizers store it as a Linear's

    @contextmanager
    def _opened(self, names: Sequence[str]) -> Iterator[dict[str, dict[str, Any]]]:
        """Yields the parts of the stored weights that make up `names`, as slices of their files.

        Files are closed after each unit, so that their pages stop counting toward this process's memory.
        """
        parts = {key: self._parts[key] for name in names for key in self._keys[name]}
        with ExitStack() as stack:
            open_once = cache(lambda file: _open(file, stack))
            yield {
                key: {suffix: open_once(self._file_of[part])(part) for suffix, part in by_suffix.items()}
                for key, by_suffix in parts.items()
            }


def with_new_tokens(embedding: Tensor, shape: Sequence[int]) -> Tensor:
    """Adds rows for new tokens. Each is the mean of the others, so it takes almost no probability from them."""
    for axis, size in enumerate(shape):  # BART's bias on the logits has its tokens on the second axis
        if (missing := size - embedding.shape[axis]) > 0:
            mean = embedding.mean(dim=axis, keepdim=True)
            embedding = torch.cat([embedding, mean.repeat_interleave(missing, dim=axis)], dim=axis)
    return embedding


def stores_different(name: str, first: str, second: str) -> bool:
    """Whether the model `name` has weights files with both of these tensors, and they differ in their first rows."""
    try:
        file_of = {key: file for file in weights_files(name) for key in tensor_shapes(file)}
    except InputError:  # which loading the weights reports
        return False
    if first not in file_of or second not in file_of:
        return False
    with ExitStack() as stack:
        return not torch.equal(*(_open(file_of[key], stack)(key)[:16] for key in (first, second)))


def weights_files(name: str) -> list[Path]:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if single_file := find_file(name, file):
            return [single_file]
        if index := find_file(name, f"{file}.index.json"):
            shards = {
                shard: find_file(name, shard) for shard in set(json.loads(index.read_text())["weight_map"].values())
            }
            if absent := sorted(shard for shard, path in shards.items() if path is None):
                raise missing_file_error(name, f"{name} lacks the weights files {some(absent)}")
            return sorted(path for path in shards.values() if path)
    raise missing_file_error(name, f"{name} has no weights; set model.init=random to train from scratch")


def _load_archive(file: Path) -> dict[str, Tensor]:
    """Loads a pickled checkpoint. `weights_only` admits tensors and no code."""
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
    """Yields tensors with the names and dtypes that the file has."""
    if file.suffix != ".safetensors":
        archive = _load_archive(file)
        yield from ((key, archive[key].clone()) for key in keys)  # tensors of an archive may share memory
    else:
        with safe_open(file, "pt") as stored:
            yield from ((key, stored.get_tensor(key)) for key in keys)
