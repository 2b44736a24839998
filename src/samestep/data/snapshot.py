"""Identifies a source's files by their content, and notices when they change."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec

from samestep.data.cache import Builder, CacheEntry, cached
from samestep.data.locations import File
from samestep.errors import InputError, first_line

_MIN_REMEMBERED_BYTES = 1 << 20


def sha256_of(file: File) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def file_info(file: File, refresh: bool = False) -> dict[str, Any]:
    """`File.info`, with a message if it fails. `refresh` bypasses the listing that fsspec may have cached."""
    try:
        if refresh and file.is_remote:
            system, path = fsspec.url_to_fs(file.path)
            system.invalidate_cache(path)
        return file.info()
    except OSError as error:
        raise _unreadable(file, error) from None


class Snapshot:
    """The content hashes of `files`. Every write changes a file's version, so they are cached under the versions."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files, self._infos = files, [file_info(file) for file in files]
        is_large = sum(info["size"] for info in self._infos) >= _MIN_REMEMBERED_BYTES
        self._remembered = is_large and all(info["version"] for info in self._infos)
        if self._remembered:
            key = [[file.path for file in files], self._infos]
            self._digests = cached("hashes", key, self._checking(self._hash_settled_files)).metadata
        else:
            self._digests = self._hash_files()
        #: For cache keys: each file's hash, its format, and how many of its records are read.
        self.key = [[digest, file.kind, file.max_records] for file, digest in zip(files, self._digests, strict=True)]

    def cached(self, kind: str, key: Any, build: Builder) -> CacheEntry:
        """`cache.cached` for an entry that is built from these files. Nothing is cached if one changes meanwhile."""
        return cached(kind, [self.key, key], self._checking(build))

    def _checking(self, build: Builder) -> Builder:
        def checked_build(folder: Path) -> Any:
            try:
                metadata = build(folder)
            except InputError:  # a bad record may only be a half-written one
                self._check_unchanged()
                raise
            self._check_unchanged()
            return metadata

        return checked_build

    def _check_unchanged(self) -> None:
        changed = [file_info(file, refresh=True) != info for file, info in zip(self._files, self._infos, strict=True)]
        if not self._remembered and not any(changed):
            changed = [now != before for now, before in zip(self._hash_files(), self._digests, strict=True)]
        if any(changed):
            raise InputError(
                f"{self._files[changed.index(True)]} changed while it was being prepared, so nothing was cached; "
                "run again once nothing writes to it"
            ) from None

    def _hash_settled_files(self, folder: Path) -> list[str]:
        """Two writes within one tick of the file system's clock get the same version, so wait for that tick to end."""
        local = [info["version"] for file, info in zip(self._files, self._infos, strict=True) if not file.is_remote]
        if local:
            changed_ns = max(version[-1] for version in local)
            tick = 0.02 if changed_ns % 10**9 else 2.0
            time.sleep(min(tick, max(0.0, changed_ns / 1e9 + tick - time.time())))
        return self._hash_files()

    def _hash_files(self) -> list[str]:
        digests = []
        for file in self._files:
            try:
                digests.append(sha256_of(file))
            except OSError as error:
                raise _unreadable(file, error) from None
        return digests


def _unreadable(file: File, error: OSError) -> InputError:
    return InputError(f"cannot read {file}: {error.strerror or first_line(error)}")
