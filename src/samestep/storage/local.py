"""Atomic writes of local files and folders."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def staging_path(path: Path) -> Path:
    """The hidden sibling folder in which `path` is built."""
    return path.with_name(f".{path.name}.partial")


def fresh_staging(path: Path) -> Path:
    """Create an empty staging folder for `path`, removing any that a killed writer left."""
    staging = staging_path(path)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def publish(path: Path) -> None:
    """Sync the staging folder to disk, then rename it to `path`."""
    staging = staging_path(path)
    for entry in (*staging.rglob("*"), staging):
        _sync(entry)
    if path.exists():
        remove(path)
    staging.rename(path)
    _sync(path.parent)


@contextmanager
def building(path: Path) -> Iterator[Path]:
    """Yield a staging folder, which replaces `path` if the block succeeds."""
    staging = fresh_staging(path)
    try:
        yield staging
        publish(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill cannot leave a partial folder under the original name."""
    renamed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(renamed, ignore_errors=True)
    path.rename(renamed)
    if renamed.is_symlink():  # never delete a link's target
        renamed.unlink()
    else:
        shutil.rmtree(renamed)


def write_text(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        staging.write_text(text, encoding="utf-8")
        _sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
