"""Which files a path, folder, glob, URL or Hugging Face dataset stands for."""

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

RECORD_KINDS = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".pt")
TOKEN_KINDS = (".bin", ".npy")
_ABOUT = re.compile(r"/(readme|licen[cs]e)\.txt$", re.IGNORECASE)
_CARD_OPTIONS = ("field", "filters", "columns", "column_names", "names", "skiprows", "sample_by")
_SHOWN_BYTES = 100
_STAND_INS = {
    "a Git LFS pointer (git lfs pull fetches its file)": rb"version https://git-lfs\.github\.com/spec/",
    "a git-annex pointer": rb"(\.\./)*(\.git)?/annex/objects/",
    "a web page": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>]|\?xml )",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")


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
        """The suffix, in lower case and without that of a compression."""
        name = PurePosixPath(str(self).lower())
        return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix

    def open(self) -> BinaryIO:
        if not self.is_remote:
            return open(self.path, "rb")
        system, path = fsspec.url_to_fs(self.path)
        return reader(self.path, lambda: system.open(path, "rb"))

    def info(self) -> dict[str, Any]:
        """Its size, and whatever its file system changes on every write."""
        if not self.is_remote:
            stat = Path(self.path).stat()
            return {"size": stat.st_size, "version": [stat.st_mtime_ns, stat.st_ctime_ns]}
        system, path = fsspec.url_to_fs(self.path)
        info = retrying(self.path, lambda: system.info(path))
        marks = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")
        return {"size": info.get("size") or 0, "version": [str(info[mark]) for mark in marks if info.get(mark)]}

    def beginning(self) -> str:
        """For the end of a message on a file that may be something else than its name says."""
        with suppress(OSError, InputError), self.open() as stream:
            return begins_with(stream.read(_SHOWN_BYTES))
        return ""

    def refuse_stand_in(self, head: bytes) -> None:
        """`head` is how it begins. A failed download or checkout leaves such a file under the data's name."""
        for what, pattern in _STAND_INS.items():
            if re.match(pattern, head) and not (self.kind == ".txt" and what == "a web page"):
                raise InputError(f"{self} is {what}, not the data{begins_with(head)}")

    def bad(self, line: int, cause: object) -> InputError:
        return InputError(self.describe(line, cause))

    def describe(self, line: int, cause: object) -> str:
        unit = "line" if self.kind in RECORD_KINDS[:6] else "row"
        return f"{self}, {unit} {line}: {cause}"


def begins_with(head: bytes) -> str:
    return f"; the file begins {brief(head[:_SHOWN_BYTES].decode(errors='replace'), _SHOWN_BYTES)}"


def find_files(pattern: str) -> list[File]:
    kinds = (*RECORD_KINDS, *TOKEN_KINDS)
    paths = _remote(pattern) if "://" in pattern else _local(Path(pattern))
    # A Megatron index is read along with its .bin, and may stand for it.
    found = [File(path) for path in dict.fromkeys(re.sub(r"\.idx$", ".bin", path) for path in paths)]
    if not found:
        raise InputError(f"{File(pattern)}: no such file, or an empty folder")
    readable = [file for file in found if file.kind in kinds and (len(found) == 1 or not _ABOUT.search(file.path))]
    others = some(PurePosixPath(str(file)).name for file in sorted(set(found) - set(readable), key=str))
    if not readable:
        raise InputError(f"{File(pattern)}: cannot read {others}; the kinds of file are {', '.join(kinds)}")
    if others:
        log.warning("%s: not read, being no data of a known kind: %s", File(pattern), others)
    return readable


def _local(path: Path) -> list[str]:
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


def _remote(url: str) -> list[str]:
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
    with _loading(name) as datasets:
        kept: Iterable[dict[str, str]] = datasets.load_dataset(name, subset, split=split).cache_files
    return [File(entry["filename"]) for entry in kept]


def dataset_originals(name: str, subset: str | None, split: str) -> list[File]:
    """The repository's own files of a split, at its present commit. Nothing is downloaded."""
    with _loading(name) as datasets:
        builder = datasets.load_dataset_builder(name, subset)
    splits = builder.config.data_files or {}
    if split not in splits:
        raise InputError(f"the dataset {name} has no split {split}; its splits are {some(map(str, splits))}")
    files, defaults = [File(str(path)) for path in splits[split]], type(builder.config)()
    # The dataset's card may tell `datasets` how to read them, which samestep's readers would not follow.
    options = [key for key in _CARD_OPTIONS if getattr(builder.config, key, None) != getattr(defaults, key, None)]
    unread = [f"files like {PurePosixPath(str(file)).name}" for file in files if file.kind not in RECORD_KINDS]
    for obstacle in (*unread, *(f"the option {key}" for key in options)):
        raise InputError(f"the dataset {name} has {obstacle}, so it cannot be streamed; set data.stream=false")
    return files


@contextmanager
def _loading(name: str) -> Iterator[Any]:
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
