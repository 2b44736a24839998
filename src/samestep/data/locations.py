"""Resolving a path, folder, glob, URL or Hugging Face dataset to a list of files."""

import glob
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import fsspec

from samestep.console import quiet_libraries
from samestep.errors import InputError, brief, first_line, some
from samestep.storage.remote import hub_outage, reader, retrying, without_secrets

log = logging.getLogger(__name__)

_TEXT_KINDS = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
RECORD_KINDS = (*_TEXT_KINDS, ".parquet", ".arrow", ".feather", ".pt")
#: See `readers.iterable`.
ITERABLE_KIND = ".iterable"
TOKEN_KINDS = (".bin", ".npy")
_README_OR_LICENSE = re.compile(r"/(readme|licen[cs]e)\.txt$", re.IGNORECASE)
_CARD_OPTIONS = ("field", "filters", "columns", "column_names", "names", "skiprows", "sample_by")
_SHOWN_BYTES = 100
_PLACEHOLDERS = {
    "a Git LFS pointer (git lfs pull fetches its file)": rb"version https://git-lfs\.github\.com/spec/",
    "a git-annex pointer": rb"(\.\./)*(\.git)?/annex/objects/",
    "a web page": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>]|\?xml )",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
#: By path, the argument of a Trainer that a file in the cache stands for.
ARGUMENT_NAMES: dict[str, str] = {}


@dataclass(frozen=True)
class File:
    path: str  # absolute, or a URL
    max_records: int | None = None  # if only its first records are read

    def __str__(self) -> str:
        return without_secrets(self.path) if self.is_remote else self.path

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def kind(self) -> str:
        """The file's suffix in lower case, ignoring a compression suffix such as `.gz`."""
        name = PurePosixPath(str(self).lower())
        return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix

    @property
    def has_columns(self) -> bool:
        """Whether its records can have any named columns, such as messages or media, and not only text or ids."""
        return self.kind not in (*TOKEN_KINDS, ".txt", ".pt")

    def open(self) -> BinaryIO:
        if not self.is_remote:
            return open(self.path, "rb")
        system, path = fsspec.url_to_fs(self.path)
        return reader(self.path, lambda: system.open(path, "rb"))

    def info(self) -> dict[str, Any]:
        """The file's size, and a version that changes with every write."""
        if not self.is_remote:
            stat = Path(self.path).stat()
            return {"size": stat.st_size, "version": [stat.st_mtime_ns, stat.st_ctime_ns]}
        system, path = fsspec.url_to_fs(self.path)
        info = retrying(self.path, lambda: system.info(path))
        version_keys = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")
        return {"size": info.get("size") or 0, "version": [str(info[key]) for key in version_keys if info.get(key)]}

    def beginning(self) -> str:
        """A suffix for an error message that shows the file's first bytes, in case it is not what its name says."""
        with suppress(OSError, InputError), self.open() as stream:
            return begins_with(stream.read(_SHOWN_BYTES))
        return ""

    def refuse_placeholder(self, head: bytes) -> None:
        """Refuse the placeholder that a failed download or checkout leaves. `head` is the file's first bytes."""
        for description, pattern in _PLACEHOLDERS.items():
            if re.match(pattern, head) and not (self.kind == ".txt" and description == "a web page"):
                raise InputError(f"{self} is {description}, not the data{begins_with(head)}")

    def bad(self, line: int, cause: object) -> InputError:
        return InputError(self.describe(line, cause))

    def describe(self, line: int, cause: object) -> str:
        if argument := ARGUMENT_NAMES.get(self.path):
            return f"{argument}[{line - 1}]: {cause}"
        unit = "line" if self.kind in _TEXT_KINDS else "row"
        return f"{self}, {unit} {line}: {cause}"


def begins_with(head: bytes) -> str:
    return f"; the file begins {brief(head[:_SHOWN_BYTES].decode(errors='replace'), _SHOWN_BYTES)}"


def find_files(pattern: str) -> list[File]:
    if pattern.endswith(ITERABLE_KIND):
        return [File(pattern)]
    kinds = (*RECORD_KINDS, *TOKEN_KINDS)
    paths = _remote_paths(pattern) if "://" in pattern else _local_paths(Path(pattern))
    # A Megatron .idx file is read together with its .bin file, and either one names the pair.
    files = [File(path) for path in dict.fromkeys(re.sub(r"\.idx$", ".bin", path) for path in paths)]
    if not files:
        raise InputError(f"{File(pattern)}: no such file, or an empty folder")
    readable = [
        file for file in files if file.kind in kinds and (len(files) == 1 or not _README_OR_LICENSE.search(file.path))
    ]
    others = some(PurePosixPath(str(file)).name for file in sorted(set(files) - set(readable), key=str))
    if not readable:
        raise InputError(f"{File(pattern)}: cannot read {others}; the supported file types are {', '.join(kinds)}")
    if others:
        log.warning("%s: skipped files of unknown type: %s", File(pattern), others)
    return readable


def _local_paths(path: Path) -> list[str]:
    if path.is_file():  # first, since a real name may hold brackets
        return [str(path)]
    if Path(f"{path}.idx").is_file():  # Megatron names a corpus without its suffix
        return [f"{path}.bin"]
    if (path / "dataset_dict.json").is_file():
        splits = some(entry.name for entry in sorted(path.iterdir()) if entry.is_dir())
        raise InputError(f"{path} holds several splits ({splits}); name the folder of one")
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():  # from save_to_disk
        return [str(path / entry["filename"]) for entry in json.loads((path / "state.json").read_text())["_data_files"]]
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    matches = glob.glob("**" if root == path else str(path.relative_to(root)), root_dir=root, recursive=True)
    return sorted(str(file) for match in matches if (file := root / match).is_file())


def _remote_paths(url: str) -> list[str]:
    try:
        system, path = fsspec.url_to_fs(url)
        with suppress(FileNotFoundError):  # fsspec's `isfile` would take an outage for a missing file
            if not re.search(r"[*\[]", path) and retrying(url, lambda: system.info(path))["type"] == "file":
                return [url]
        listing = system.glob if re.search(r"[*?\[]", path) else system.find
        # fsspec's generic listing takes a folder that it cannot read for empty, unless it is told to raise.
        options = {"on_error": "raise"} if type(system).find is fsspec.AbstractFileSystem.find else {}
        entries = retrying(url, lambda: listing(path, detail=True, **options))
    except FileNotFoundError:
        return []
    except Exception as error:  # each file system has errors of its own
        raise InputError(f"cannot list {File(url)}: {first_line(error)}") from None
    names = [name for name, entry in entries.items() if entry["type"] == "file"]
    names = sorted(name for name in names if not PurePosixPath(name).name.startswith("."))
    if system.storage_options.get("host"):  # HDFS, FTP and the like list paths without the host
        return ["/".join([*url.split("/")[:3], name.lstrip("/")]) for name in names]
    return [system.unstrip_protocol(name) for name in names]


def dataset_files(name: str, subset: str | None, split: str) -> list[File]:
    """The Arrow files in which the `datasets` package keeps a split."""
    with _datasets_library(name) as datasets:
        cache_files: Iterable[dict[str, str]] = datasets.load_dataset(name, subset, split=split).cache_files
    return [File(entry["filename"]) for entry in cache_files]


def dataset_originals(name: str, subset: str | None, split: str) -> list[File]:
    """The original files of a split, at the repository's current commit. Nothing is downloaded."""
    with _datasets_library(name) as datasets:
        builder = datasets.load_dataset_builder(name, subset)
    splits = builder.config.data_files or {}
    if split not in splits:
        raise InputError(f"the dataset {name} has no split {split}; its splits are {some(map(str, splits))}")
    files, defaults = [File(str(path)) for path in splits[split]], type(builder.config)()
    # The dataset's card may tell `datasets` how to read them, which samestep's readers would not follow.
    options = [key for key in _CARD_OPTIONS if getattr(builder.config, key, None) != getattr(defaults, key, None)]
    unreadable = [f"files like {PurePosixPath(str(file)).name}" for file in files if file.kind not in RECORD_KINDS]
    for obstacle in (*unreadable, *(f"the option {key}" for key in options)):
        raise InputError(f"the dataset {name} has {obstacle}, so it cannot be streamed; set data.stream=false")
    return files


@contextmanager
def _datasets_library(name: str) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(f"the dataset {name} needs the datasets package: pip install datasets") from None
    try:
        with quiet_libraries():
            yield datasets
    except Exception as error:
        outage = hub_outage(error)
        cause = f"the Hub is unavailable ({outage}), and the dataset is not cached" if outage else first_line(error)
        raise InputError(f"cannot load the dataset {name}: {cause}") from None
