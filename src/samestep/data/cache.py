"""The cache of prepared data. An entry is a folder of arrays, named by a hash of everything that went into it.

Each array's file ends with the checksums of its blocks, and the entry's manifest has the arrays' sizes. Sizes and small
arrays are checked when an entry is opened, and large arrays as they are read.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from samestep import storage
from samestep.data.checked_array import Array, CheckedArray, MappedFile, block_count, checksums_of, file_checksums
from samestep.errors import InputError, RunError

log = logging.getLogger(__name__)

_ENTRY_FORMAT = 3
_MANIFEST = "manifest"  # a line with the SHA-256 of the rest, which is JSON
_MAX_IN_MEMORY_BYTES = 4 << 20  # a larger array is memory-mapped

#: Writes an entry's arrays into the given folder, and returns its metadata as JSON values.
Builder = Callable[[Path], Any]


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SAMESTEP_CACHE") or user_cache / "samestep").expanduser()


def entry_folder(kind: str, key: Any) -> Path:
    return cache_root() / kind / hashlib.sha256(json.dumps([1, key], sort_keys=True).encode()).hexdigest()[:32]


class _Damaged(Exception):
    """Its argument is the name of an entry's file that is missing, truncated or corrupt."""


class CacheEntry:
    def __init__(self, folder: Path) -> None:
        self.folder, self._small = folder, dict[str, bytes]()
        name = _MANIFEST
        try:
            digest, _, text = (folder / name).read_bytes().partition(b"\n")
            if hashlib.sha256(text).hexdigest().encode() != digest:
                raise _Damaged(name)
            self._sizes, self.metadata = json.loads(text)
            for name, size in self._sizes.items():
                if (folder / name).stat().st_size != size + 4 * block_count(size):
                    raise _Damaged(name)
                if size <= _MAX_IN_MEMORY_BYTES:
                    content = (folder / name).read_bytes()
                    self._small[name] = content[:size]
                    if checksums_of(self._small[name]) != content[size:]:
                        raise _Damaged(name)
        except FileNotFoundError:
            raise _Damaged(name) from None

    def array(self, name: str, dtype: Any) -> Array:
        """Returns an empty array if the builder wrote none under this name."""
        if name in self._small or name not in self._sizes:
            return np.frombuffer(self._small.get(name, b""), dtype)
        path, size = self.folder / name, self._sizes[name]
        file = MappedFile(path, size + 4 * block_count(size), partial(_discard, path), may_be_deleted=True)
        file.content()  # map it now, since the cache may be deleted once a run has started
        return CheckedArray(file, dtype, size // np.dtype(dtype).itemsize)


def cached(kind: str, key: Any, build: Builder) -> CacheEntry:
    """Open the entry for `key`, building it first if it is missing or damaged.

    Every rank and job may call this at once. One builds, and the others wait on a file lock, which has no timeout
    and is released if its holder dies.
    """
    folder = entry_folder(kind, [_ENTRY_FORMAT, key])
    try:
        with suppress(_Damaged):
            return CacheEntry(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=5)
        except Timeout:
            log.info("Waiting for another process to prepare the data")
            lock.acquire()
        try:
            if folder.exists():
                try:
                    return CacheEntry(folder)
                except _Damaged as damage:
                    log.warning(f"{folder / damage.args[0]} in the cache is damaged, so the data is prepared again")
            if kind != "rows":
                _mention_old_entries(folder.parent)
            with storage.building(folder) as staging:
                _seal(staging, build(staging))
            return CacheEntry(folder)
        finally:
            lock.release()
    except (OSError, _Damaged) as error:
        cause = f"{error} was damaged as soon as it was written" if isinstance(error, _Damaged) else error
        raise InputError(f"cannot prepare the data in {cache_root()} (set by SAMESTEP_CACHE): {cause}") from None


def _seal(folder: Path, metadata: Any) -> None:
    """Append its checksums to each array, and write the manifest."""
    sizes = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    for name, size in sizes.items():
        with (folder / name).open("ab") as stream:
            stream.writelines(file_checksums(folder / name, 0, size))
    text = json.dumps([sizes, metadata]).encode()
    (folder / _MANIFEST).write_bytes(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)


def _discard(file: Path) -> RunError:
    """Remove the entry of a file that turned out to be damaged while it was in use."""
    try:
        storage.remove(file.parent)
    except OSError:
        if file.parent.exists():
            return RunError(f"{file} in the cache is damaged; delete its folder, and run the same command again")
    return RunError(f"{file} in the cache is damaged, and was removed; run the same command again to prepare it anew")


@cache
def _mention_old_entries(folder: Path) -> None:
    if any(folder.glob("*/facts.json")):
        log.info(
            f"{folder} has data that an earlier samestep prepared without checksums, which is no longer used. "
            "The folders there that hold a facts.json may be deleted"
        )
