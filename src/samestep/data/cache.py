"""Prepared data on disk, keyed by everything that went into it."""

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

#: Part of every key. Raise it when the same input would give other files.
FORMAT = 1
_REMEMBERED_FROM_BYTES = 64 << 20


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SAMESTEP_CACHE") or user_cache / "samestep").expanduser()


def cached(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `build` fills if it is not there.

    Every rank and job may call this at once. One builds, and the others wait on a file lock, which
    has no timeout and dies with its holder.
    """
    name = hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()[:32]
    folder = cache_root() / kind / name
    if folder.is_dir():
        return folder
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
                    build(staging)
        finally:
            lock.release()
    except OSError as error:
        raise InputError(f"cannot prepare the data in {cache_root()} (set by SAMESTEP_CACHE): {error}") from None
    return folder


def content_hash(file: File) -> str:
    """Of the bytes, and of how many records are read from them."""
    if file.max_records is not None:
        return f"{content_hash(File(file.path))}:{file.max_records}"

    def compute() -> str:
        digest = hashlib.sha256()
        with file.open() as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def remember(folder: Path) -> None:
        (folder / "sha256").write_text(compute())

    try:
        info = file.info()
        if info["size"] < _REMEMBERED_FROM_BYTES or not info["version"]:
            return compute()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or first_line(error)}") from None
    # No write leaves the version as it was, so a large file need not be read at every start.
    return (cached("hashes", [file.path, info], remember) / "sha256").read_text()


def mapped(file: Path, dtype: Any, offset: int = 0) -> np.ndarray:
    """A file of raw numbers, memory-mapped. A plain array, since slicing np.memmap is slow."""
    return np.asarray(np.memmap(file, dtype, "r", offset)) if file.stat().st_size > offset else np.zeros(0, dtype)


def forget(array: Any) -> None:
    """Hand back the pages that a scan has touched, if `array` is mapped, so that memory stays flat."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
