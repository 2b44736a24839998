"""Prepared data on disk, keyed by everything that went into it."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from samestep import storage
from samestep.errors import InputError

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


def content_hash(file: Path) -> str:
    def compute() -> str:
        try:
            with file.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None

    stat = file.stat()
    if stat.st_size < _REMEMBERED_FROM_BYTES:
        return compute()

    def remember(folder: Path) -> None:
        (folder / "sha256").write_text(compute())

    # No write leaves ctime as it was, so a large file need not be read at every start.
    identity = [str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return (cached("hashes", identity, remember) / "sha256").read_text()


def mapped(file: Path, dtype: type) -> np.ndarray:
    """A file of raw numbers, memory-mapped. A plain array, since slicing np.memmap is slow."""
    return np.asarray(np.memmap(file, dtype, mode="r")) if file.stat().st_size else np.zeros(0, dtype)
