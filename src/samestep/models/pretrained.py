"""Stored weights, read one unit at a time so that no rank holds the whole model."""

import json
import logging
import pickle
from collections.abc import Iterator
from contextlib import ExitStack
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


def pretrained_weights(skeleton: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each stored tensor of `skeleton`, whole and in fp32, unit by unit in the model's order."""
    homes = {key: file for file in _weights_files(name) for key in _keys(file)}
    converter, tied = Converter(skeleton), aliases(skeleton)
    missing = set(stored_tensors(skeleton))
    keys_of: dict[str, list[str]] = {}
    unused = set()
    for key, target in converter.names_in_model(list(homes)).items():
        if target in missing or target in tied:
            keys_of.setdefault(tied.get(target, target), []).append(key)
        else:
            unused.add(target)

    for targets in units(skeleton, filter(keys_of.__contains__, stored_tensors(skeleton))).values():
        with ExitStack() as stack:  # closed after each unit, so that its pages stop counting as this process's
            keys = [key for target in targets for key in keys_of[target]]
            files = {file: _open(file, stack) for file in {homes[key] for key in keys}}
            tensors = converter.convert({key: files[homes[key]](key) for key in keys})
            for alias in tensors.keys() & tied.keys():
                copy = tensors.pop(alias)
                if not torch.equal(tensors.setdefault(tied[alias], copy), copy):
                    raise InputError(
                        f"{name} stores different values for {alias} and {tied[alias]}, which its config ties; "
                        "set model.overrides.tie_word_embeddings=false"
                    )
            missing -= tensors.keys()
            while tensors:
                yield tensors.popitem()

    lacking = converter.that_matter(missing, set())[0] or sorted(missing & dict(skeleton.named_parameters()).keys())
    if lacking:
        raise InputError(f"{name} has no weights for {some(lacking)}; set model.init=random to start without any")
    if spare := converter.that_matter(set(), unused)[1]:
        log.warning("%s holds weights that this model has no place for: %s", name, some(spare))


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


def _keys(file: Path) -> list[str]:
    try:
        if file.suffix != ".safetensors":
            return list(_load_archive(file))
        with safe_open(file, "pt") as stored:
            return stored.keys()
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"cannot read the weights in {file}: {first_line(error)}") from None


def _open(file: Path, stack: ExitStack) -> Any:
    if file.suffix != ".safetensors":
        return _load_archive(file).__getitem__
    return stack.enter_context(safe_open(file, "pt")).get_slice


def tensor_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    keys = _keys(file)
    if file.suffix != ".safetensors":
        return {key: tuple(tensor.shape) for key, tensor in _load_archive(file).items()}
    with safe_open(file, "pt") as stored:
        return {key: tuple(stored.get_slice(key).get_shape()) for key in keys}


def read_tensors(file: Path, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the types that the file has."""
    if file.suffix != ".safetensors":
        archive = _load_archive(file)
        yield from ((key, archive[key].clone()) for key in keys)  # tensors of an archive may share memory
    else:
        with safe_open(file, "pt") as stored:
            yield from ((key, stored.get_tensor(key)) for key in keys)
