"""The cache of prepared data. An entry is a folder of arrays, named by a hash of everything that went into it."""

import hashlib
import json
import logging
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from samestep import storage
from samestep.data.locations import File
from samestep.errors import InputError, first_line

log = logging.getLogger(__name__)

_ENTRY_FORMAT = 2
_MANIFEST = "entry.json"
_MIN_REMEMBERED_BYTES = 64 << 20

#: Writes an entry's arrays into the given folder, and returns its metadata as JSON values.
Builder = Callable[[Path], Any]


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SAMESTEP_CACHE") or user_cache / "samestep").expanduser()


def entry_folder(kind: str, key: Any) -> Path:
    return cache_root() / kind / hashlib.sha256(json.dumps([1, key], sort_keys=True).encode()).hexdigest()[:32]


class CacheEntry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata = json.loads((folder / _MANIFEST).read_text())

    def array(self, name: str, dtype: Any) -> Any:
        """Return an empty array if the builder wrote none under this name."""
        return mapped(self.folder / name, dtype) if (self.folder / name).exists() else np.zeros(0, dtype)


def cached(kind: str, key: Any, build: Builder) -> CacheEntry:
    """Open the entry for `key`, building it first if necessary.

    Every rank and job may call this at once. One builds, and the others wait on a file lock, which has no timeout
    and is released if its holder dies.
    """
    folder = entry_folder(kind, [_ENTRY_FORMAT, key])
    if folder.is_dir():
        return CacheEntry(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=5)
        except Timeout:
            log.info("Waiting for another process to prepare the data")
            lock.acquire()
        try:
            if not folder.is_dir():
                with storage.building(folder) as staging:
                    (staging / _MANIFEST).write_text(json.dumps(build(staging)))
            return CacheEntry(folder)
        finally:
            lock.release()
    except OSError as error:
        raise InputError(f"cannot prepare the data in {cache_root()} (set by SAMESTEP_CACHE): {error}") from None


def content_hash(file: File) -> str:
    """The SHA-256 of the file, followed by `max_records` if only that many records are read."""
    if file.max_records is not None:
        return f"{content_hash(File(file.path))}:{file.max_records}"

    def compute() -> str:
        digest = hashlib.sha256()
        with file.open() as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    try:
        info = file.info()
        if info["size"] < _MIN_REMEMBERED_BYTES or not info["version"]:
            return compute()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or first_line(error)}") from None
    # Every write changes a file's version, so a large file need not be read at every start.
    return cached("hashes", [file.path, info], lambda folder: compute()).metadata


def mapped(file: Path, dtype: Any, offset: int = 0) -> np.ndarray:
    """A file of raw numbers, memory-mapped. A plain array, since slicing np.memmap is slow."""
    return np.asarray(np.memmap(file, dtype, "r", offset)) if file.stat().st_size > offset else np.zeros(0, dtype)


def forget(array: Any) -> None:
    """Hand back the pages that a scan has touched, if `array` is mapped, so that memory stays flat."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
