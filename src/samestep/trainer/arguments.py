"""Checking the objects that a Trainer is given beside its config."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from samestep.callbacks.base import Callback
from samestep.config import Config, schema
from samestep.config.registry import REGISTERED
from samestep.data.cache import cache_root
from samestep.data.items import ItemDataset
from samestep.errors import InputError, first_line, reraise_as
from samestep.modalities.custom import UserComponents
from samestep.modalities.media_records import with_portable_media


def components_of(model: Any, train_data: Any, eval_data: Any, **functions: Any) -> UserComponents:
    if not isinstance(model, nn.Module | None):
        raise InputError(
            f"model should be a torch.nn.Module, and is a {type(model).__name__}; a name goes in model.name"
        )
    weights = () if model is None else model.parameters()
    if any(weight.is_meta or isinstance(weight, nn.UninitializedParameter) for weight in weights):
        raise InputError("the model has parameters without values, on the meta device or in a lazy module")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} should be a function, and is a {type(function).__name__}")
    named = {} if eval_data is None else eval_data if isinstance(eval_data, Mapping) else {"eval": eval_data}
    sets = {
        str(name): ItemDataset(f"eval_data[{name!r}]", list(data) if isinstance(data, Iterator) else data)
        for name, data in named.items()
    }
    train = None if train_data is None else ItemDataset("train_data", train_data)
    return UserComponents(model, train, sets, **functions)


def as_files(config: Config, components: UserComponents) -> tuple[Config, UserComponents]:
    """Turn datasets of plain records into files, if nothing else was given. They then train on every layout."""
    datasets = [items for items in (components.train, *components.sets.values()) if items]
    has_only_data = replace(components, train=None, sets={}) == UserComponents()
    if not (datasets and has_only_data and all(map(_has_records, datasets))):
        return config, components
    by_rows = config.layout.micro_batch_rows != "auto" or config.layout.loader_workers
    if by_rows and all("input_ids" in items.dataset[0] for items in datasets):
        return config, components
    changes: dict[str, Any] = {}
    if components.train:
        changes = {"train": [schema.Source(path=_write_to_cache(components.train, config.data))], "stages": None}
    if components.sets:
        changes["eval"] = [
            schema.Source(path=_write_to_cache(items, config.data), name=name)
            for name, items in components.sets.items()
        ]
    return config.model_copy(update={"data": config.data.model_copy(update=changes)}), UserComponents()


def callbacks_of(config: Config, callbacks: Sequence[Any]) -> tuple[list[Callback], list[Any]]:
    """The samestep callbacks and the transformers callbacks. In each list, those of the config come first."""
    from_config = []
    for name, options in config.callbacks.items():
        with reraise_as(InputError, f"callbacks.{name}", TypeError):
            from_config.append(REGISTERED["callback"][name](**options or {}))
    members = [member() if isinstance(member, type) else member for member in (*from_config, *callbacks)]
    from_transformers = [member for member in members if not isinstance(member, Callback)]
    for member in from_transformers:
        if "TrainerCallback" not in (kind.__name__ for kind in type(member).__mro__):
            raise InputError(f"a callback is a samestep.Callback or a TrainerCallback, not a {type(member).__name__}")
    return [member for member in members if isinstance(member, Callback)], from_transformers


def _has_records(items: ItemDataset) -> bool:
    return items.is_map_style and isinstance(items.dataset[0], Mapping | str)


def _write_to_cache(items: ItemDataset, data: schema.Data) -> str:
    """Write the records to the cache as JSON Lines, in a file that is named by their hash."""
    folder, digest = cache_root() / "given", hashlib.sha256()
    with reraise_as(InputError, f"cannot write {items.name} to the cache {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with (draft := Path(scratch, "records")).open("wb") as stream:
                for index in range(items.size or 0):
                    record = with_portable_media(items.dataset[index], data.columns)
                    stream.write(line := _json_line(record, f"{items.name}[{index}]"))
                    digest.update(line)
            os.replace(draft, path := folder / f"{digest.hexdigest()[:32]}.jsonl")
    return str(path)


def _json_line(item: Any, title: str) -> bytes:
    def plain(value: Any) -> Any:
        return dict(value) if isinstance(value, Mapping) else value.tolist()

    try:
        return json.dumps({"text": item} if isinstance(item, str) else item, default=plain).encode() + b"\n"
    except (AttributeError, TypeError) as error:
        raise InputError(f"{title} is not a plain record ({first_line(error)}); give Trainer a collate=") from None
