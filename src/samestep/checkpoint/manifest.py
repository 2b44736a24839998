"""The manifest lists a checkpoint's files and checksums. It is written last, so it marks the checkpoint complete."""

import errno
import hashlib
import io
import json
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeVar

from samestep import storage
from samestep.storage import Place

T = TypeVar("T")

NAME = "manifest.json"
Files = dict[str, dict[str, Any]]  # relative name -> bytes and sha256


class _HashingWriter(io.RawIOBase):
    """Hashes the bytes on their way to the stream, so that corruption during the write is detected too."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._digest, self._size = stream, hashlib.sha256(), 0
        self.failure: Exception | None = None

    def write(self, data: Any) -> int:
        try:
            self._stream.write(data)
        except Exception as error:
            self.failure = self.failure or error
            raise
        self._digest.update(data)
        self._size += len(data)
        return len(data)

    def tell(self) -> int:
        return self._size

    def entry(self) -> dict[str, Any]:
        return {"bytes": self._size, "sha256": self._digest.hexdigest()}


def write_file(folder: Place, name: str, fill: Callable[[Any], T]) -> tuple[Files, T]:
    def write_and_hash(stream: BinaryIO) -> tuple[Files, T]:
        writer = _HashingWriter(stream)
        try:
            result = fill(writer)
        finally:
            if writer.failure is not None:  # torch.save would hide the cause behind "unexpected pos".
                raise writer.failure
        return {name: writer.entry()}, result

    return storage.create(folder / name, write_and_hash)


def write_bytes(folder: Place, name: str, content: bytes) -> Files:
    return write_file(folder, name, lambda stream: stream.write(content))[0]


def write(folder: Place, files: Files) -> None:
    storage.write_text(folder / NAME, json.dumps({"files": dict(sorted(files.items()))}, indent=1))


def read(folder: Place) -> Files | None:
    """Return None if the manifest is missing, and raise ValueError if it is damaged."""
    try:
        files = json.loads((folder / NAME).read_text(encoding="utf-8"))["files"]
        return {name: {"bytes": int(entry["bytes"]), "sha256": str(entry["sha256"])} for name, entry in files.items()}
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{NAME} is not readable") from None


def check_file(folder: Place, name: str, entry: Mapping[str, Any]) -> str | None:
    """Describe the file's damage, or return None. Errors that do not show damage, such as a timeout, are raised."""
    try:
        with (folder / name).open("rb") as stream:
            digest, size = hashlib.file_digest(stream, "sha256"), stream.tell()  # type: ignore[call-overload]
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return f"{name} is missing"
    except OSError as error:
        if error.errno != errno.EIO or isinstance(folder, storage.Url):
            raise
        return f"{name} cannot be read from the disk"
    if size != entry["bytes"]:
        return f"{name} has {size:,} bytes and should have {entry['bytes']:,}"
    return None if digest.hexdigest() == entry["sha256"] else f"{name} does not match its checksum"
