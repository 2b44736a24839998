"""Turning a dataset entry of TRL or Axolotl, which has the arguments of `datasets.load_dataset`, into a source."""

import re
from pathlib import PurePath
from typing import Any

from samestep.config.translate.translation import Translation
from samestep.errors import InputError

_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz", ".zst"}


def sources_of(source: Translation, path: str, subset: str, split: str, files: str = "") -> list[dict[str, Any]]:
    """The arguments are the keys that hold those values. The caller carries them over with the result."""
    name, data_files = source.get(path, str) or "", _files(source, files, split)
    is_local = name.startswith(("/", ".", "~")) or "://" in name or PurePath(name).suffix in _SUFFIXES
    if data_files and (name in _LOADERS or is_local):
        return [{"path": file} for file in data_files]
    if data_files:
        return [{"path": f"hf://datasets/{name}/{file}"} for file in data_files]
    entry: dict[str, Any] = {"path": name} if is_local else {"dataset": name}
    if not is_local and source.has(subset):
        entry["subset"] = source.get(subset, str)
    split_name, _, rows = (source.get(split, str) or "").partition("[")
    if not is_local and re.fullmatch(r"[\w.]+", split_name):
        entry["split"] = split_name
    if first := re.fullmatch(r"0?:([1-9]\d*)\]", rows):
        entry["max_records"] = int(first[1])
    elif rows or "+" in split_name:
        source.mark_unsupported("a source is one whole split, of which max_records takes the first records", split)
    return [entry]


def _files(source: Translation, files: str, split: str) -> list[str]:
    if not isinstance(source.get(files), dict):
        return source.names(files)
    by_split, name = source.get(files, dict[str, str | list[str]]), source.get(split, str) or "train"
    if (chosen := by_split.get(name.partition("[")[0])) is None:
        raise InputError(f"{files} has no files for the split {name!r}")
    return [chosen] if isinstance(chosen, str) else chosen
