"""Turns the datasets that a Trainer is given into files in the cache, which then are read as any others are."""

import datetime
import decimal
import json
import logging
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from filelock import FileLock

from samestep.config import Config, schema
from samestep.console import progress_logger
from samestep.data.cache import cache_root
from samestep.data.items import ItemDataset
from samestep.data.locations import ARGUMENT_NAMES, ITERABLE_KIND, File
from samestep.data.randomness import preserved_rng
from samestep.data.readers.iterable import LIVE, LiveIterable
from samestep.data.snapshot import sha256_of
from samestep.data.source_files import PEEKED_RECORDS
from samestep.errors import InputError, first_line, reraise_as, some
from samestep.modalities.media_records import with_portable_media

log = logging.getLogger(__name__)

_ARROW_BATCH_ROWS = 1000
_MEDIA_FEATURES = ("Image(", "Audio(", "Video(")


def items_of(name: str, data: Any) -> ItemDataset:
    """A table of pandas, Polars or Arrow becomes a list of its rows."""
    if _is_from(data, "pandas", "DataFrame"):
        if repeated := data.columns[data.columns.duplicated()].tolist():
            raise InputError(f"{name} has two columns called {repeated[0]}")
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
        data = [{key: _from_pandas(cell) for key, cell in row.items()} for row in rows]
    elif _is_from(data, "pandas", "Series"):
        data = data.tolist()
    elif _is_from(data, "polars", "DataFrame") or isinstance(data, pyarrow.Table):
        data = _without_nulls(pyarrow.table(data).to_pylist())
    elif _is_from(data, "datasets", "DatasetDict") or _is_from(data, "datasets", "IterableDatasetDict"):
        raise InputError(f"{name} has the splits {some(map(str, data))}; give one of them")
    return ItemDataset(name, data)


def is_fixed(items: ItemDataset) -> bool:
    """Whether the items are known to be the same in every epoch."""
    dataset = items.dataset
    return isinstance(dataset, list | tuple) or _is_arrow_dataset(dataset) or _is_datasets_iterable(dataset)


def first_item(items: ItemDataset, seed: int) -> Any:
    """An iterator gets it back."""
    if items.is_map_style:
        with preserved_rng():
            return items.dataset[0]
    first = items.first(1, seed)
    if items.is_iterator:
        items.dataset = chain(first, items.dataset)
    return first[0]


def with_files(config: Config, train: ItemDataset | None, sets: Mapping[str, ItemDataset]) -> tuple[Config, Any]:
    """The config with these datasets as its sources, and an object to keep for as long as the config is used."""
    changes: dict[str, Any] = {}
    stream = None
    if train:
        source, stream = _training_source(train, config)
        changes = {"train": [source], "stages": None}
    if sets:
        changes["eval"] = [schema.Source(path=_file_of(items, config.data), name=name) for name, items in sets.items()]
    return config.model_copy(update={"data": config.data.model_copy(update=changes)}), stream


def _training_source(items: ItemDataset, config: Config) -> tuple[schema.Source, LiveIterable | None]:
    """An iterable may be endless. It is streamed, unless it ends soon or the config says that it ends."""
    data, length = config.data, config.train.length
    units = {getattr(each, "unit", None) for each in getattr(length, "alternatives", [length])}
    if items.is_map_style or data.max_records or "epochs" in units or hasattr(items.dataset, "__len__"):
        return schema.Source(path=_file_of(items, data, data.max_records)), None
    lines = _JsonLines(items, data)
    remaining = iter(lines)
    block = max(data.stream_block, PEEKED_RECORDS)
    if len(first := list(islice(remaining, block + 1))) <= block:
        return schema.Source(path=_write(items.name, ".jsonl", _lines_writer(first))), None
    if length == "auto":
        raise InputError("train_data is an iterable, which may be endless; set train.length, like 500 or 2 epochs")
    log.info(f"train_data has over {block:,} records, so it is streamed, unless data.max_records is set")
    stream = LiveIterable(
        [*map(json.loads, first)], map(json.loads, remaining), None if items.is_iterator else _Parsed(lines)
    )
    # Two iterables may begin alike, so the file has this one's id. Its size is in the fingerprint, and so is fixed.
    path = _write(items.name, ITERABLE_KIND, _lines_writer([f"{id(stream):032x}".encode()]))
    LIVE[path] = stream
    return schema.Source(path=path, stream=True), stream


def _file_of(items: ItemDataset, data: schema.Data, limit: int | None = None) -> str:
    dataset = items.dataset
    if _is_arrow_dataset(dataset) and not data.stream and not any(map(repr(dataset.features).count, _MEDIA_FEATURES)):
        columns = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
        rows = dataset.select_columns(columns).take(min(limit or len(dataset), len(dataset)))
        if not any(name.lower() in ("image", "images", "audio", "audios") for name in (*columns, *data.columns)):
            return _write(items.name, ".arrow", lambda path: _write_arrow(rows, path))
    return _write(items.name, ".jsonl", _lines_writer(islice(_JsonLines(items, data), limit)))


@dataclass(frozen=True)
class _JsonLines:
    items: ItemDataset
    data: schema.Data

    def __iter__(self) -> Iterator[bytes]:
        dataset, report = self.items.dataset, progress_logger(log)
        records = map(dataset.__getitem__, range(len(dataset))) if self.items.is_map_style else dataset
        for index, record in enumerate(records):
            record = _without_nulls(record) if _is_datasets_iterable(dataset) else record
            record = {"text": record} if isinstance(record, str) else with_portable_media(record, self.data.columns)
            try:
                yield json.dumps(record, default=_as_json).encode() + b"\n"
            except (AttributeError, TypeError) as error:
                problem = f"{self.items.name}[{index}] is not a plain record ({first_line(error)})"
                raise InputError(f"{problem}; give Trainer a collate=") from None
            report(f"Read {index + 1:,} records of {self.items.name}")


@dataclass(frozen=True)
class _Parsed:
    lines: Iterable[bytes]

    def __iter__(self) -> Iterator[Any]:
        return map(json.loads, self.lines)


def _write(name: str, suffix: str, write: Callable[[Path], None]) -> str:
    """The file is named by its hash. One that is there already is left alone, since another rank may be reading it."""
    folder = cache_root() / "given"
    with reraise_as(InputError, f"cannot write {name} to the cache {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write(draft := Path(scratch, "records"))
            digest = sha256_of(File(str(draft)))
            path = folder / f"{digest[:32]}{suffix}"
            with FileLock(folder / ".lock"):
                if not path.exists() or sha256_of(File(str(path))) != digest:
                    draft.replace(path)
    ARGUMENT_NAMES[str(path)] = name
    return str(path)


def _lines_writer(lines: Iterable[bytes]) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        with path.open("wb") as stream:
            stream.writelines(lines)

    return write


def _write_arrow(dataset: Any, path: Path) -> None:
    """The schema has the dataset's features, such as the names of its labels."""
    arrow_schema = dataset.features.arrow_schema
    with pyarrow.ipc.new_stream(str(path), arrow_schema) as writer:
        for table in dataset.with_format("arrow").iter(_ARROW_BATCH_ROWS):
            writer.write_table(table.select(arrow_schema.names).cast(arrow_schema).combine_chunks())


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
        return str(value)
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _from_pandas(cell: Any) -> Any:
    """An array of objects is a list that came through Arrow."""
    return _without_nulls(cell) if isinstance(cell, np.ndarray) and cell.dtype == object else cell


def _without_nulls(value: Any) -> Any:
    """Arrow gives a dict a null for each key that only others in its column have."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
    return list(map(_without_nulls, value)) if is_list else value


def _is_arrow_dataset(data: Any) -> bool:
    """Whether it is a `datasets.Dataset` that has no function to apply as it is read."""
    return _is_from(data, "datasets", "Dataset") and data.format["type"] != "custom"


def _is_datasets_iterable(data: Any) -> bool:
    return _is_from(data, "datasets", "IterableDataset")


def _is_from(data: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return isinstance(data, getattr(sys.modules.get(package), name, ()))
