"""File operations for local paths and fsspec URLs. Those from `local` rely on renaming, and take paths only."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from samestep.errors import InputError
from samestep.storage import local
from samestep.storage.local import building, fresh_staging, publish, remove, staging_path
from samestep.storage.remote import Url, has_secrets, without_secrets

__all__ = ["Place", "Url", "building", "fresh_staging", "publish", "remove", "staging_path"]

T = TypeVar("T")
Place: TypeAlias = Path | Url


def place(where: "str | os.PathLike[str] | Url") -> Place:
    if isinstance(where, Url):
        return where
    text = os.fspath(where).removeprefix("file://")
    if "://" not in text:
        return Path(text)
    if has_secrets(text):  # they would be saved in the config, and a query cannot have a name appended
        raise InputError(
            f"{without_secrets(text)}: a folder's URL cannot have a password or a query; "
            "give credentials in the file system's own variables or settings"
        )
    return Url(text.rstrip("/"))


def create(path: Place, fill: Callable[[BinaryIO], T]) -> T:
    """Write a file with `fill`, and make it durable. For a URL, `fill` is called again on each retry."""
    if isinstance(path, Url):
        return path.create(fill)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        result = fill(stream)
        stream.flush()
        os.fsync(stream.fileno())
    return result


def write_text(path: Place, text: str) -> None:
    """Replace a file atomically: readers see the old text or the new text."""
    if isinstance(path, Url):
        path.write_text(text)
    else:
        local.write_text(path, text)


def files(folder: Place) -> dict[str, int]:
    """The size of each file below `folder`, by its relative name."""
    if isinstance(folder, Url):
        return folder.files()
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
    return sizes


def copy(source: Place, target: Place) -> None:
    def fill(stream: BinaryIO) -> None:
        with source.open("rb") as original:
            shutil.copyfileobj(original, stream, 1 << 20)

    create(target, fill)
