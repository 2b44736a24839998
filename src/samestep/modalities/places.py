"""Resolves the images and audio that records refer to. A URL inside a record is never fetched."""

import base64
import binascii
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.data.snapshot import sha256_of
from samestep.errors import brief, first_line
from samestep.storage.remote import without_secrets

_MEDIA_KEYS = ("bytes", "path", "url", "image", "image_url", "audio", "audio_url")


class BadMedia(BadRecord):
    """A record's image or audio cannot be used."""


def as_file(value: Any, kind: str) -> str | bytes:
    """Return the path as the record gives it, or the file's bytes if the record holds them."""
    if isinstance(value, Mapping):
        if value.get("bytes") is None and isinstance(value.get("base64"), str):
            return _from_base64(value["base64"], kind)
        keys = ("bytes", "path", "url", kind, f"{kind}_url")
        if (inner := next((value[key] for key in keys if value.get(key) is not None), None)) is not None:
            return as_file(inner, kind)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadMedia(f"an {kind} should be a path, bytes, {{bytes, path}} or a data: URI, not {brief(value)}")
    if value.startswith("data:") and ";base64," in value[:100]:
        return _from_base64(value.partition(";base64,")[2], kind)
    if "://" in value.removeprefix("file://"):
        raise BadMedia(
            f"the {kind} {brief(without_secrets(value), 100)} is a URL, and those inside records are not fetched; "
            "download it, and give its path"
        )
    return value.removeprefix("file://")


def portable(value: Any) -> Any:
    """Convert a Python value for a JSON file in another folder: absolute paths, and bytes and images as data URIs."""
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    if isinstance(value, Mapping):
        return {key: portable(item) if key in _MEDIA_KEYS else item for key, item in value.items()}
    if hasattr(value, "getpixel"):  # a Pillow image
        image = value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else value.convert("RGB")
        image.save(stream := io.BytesIO(), "PNG", exif=value.getexif())
        value = stream.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    is_path = isinstance(value, str) and value and "://" not in value and not value.startswith("data:")
    return os.path.abspath(value) if is_path or isinstance(value, os.PathLike) else value


def beside(manifest: str, path: str) -> str:
    """A relative path starts at the manifest's folder. A manifest at a URL cannot name this machine's files."""
    if "://" in manifest:
        if "::" in path:  # fsspec's syntax for chaining file systems
            raise BadMedia(f"a path beside a manifest at a URL cannot hold '::', as {brief(path)} does")
        return f"{manifest.partition('?')[0].rpartition('/')[0]}/{path}"
    return os.path.abspath(os.path.join(os.path.dirname(manifest), path))


def stamp_of(path: str) -> tuple[str, str]:
    """A media file's SHA-256 and its version, with which `check_unchanged` need not read it again."""
    try:
        version = json.dumps(File(path).info())
        return _sha256(path, version), version
    except OSError as error:
        raise BadMedia(f"{File(path)} cannot be read: {error.strerror or first_line(error)}") from None


def check_unchanged(path: str, stamp: Sequence[str]) -> None:
    """Call it after reading the file. One that was only touched or copied over with the same bytes passes."""
    with suppress(OSError):
        if json.dumps(File(path).info()) == stamp[1]:
            return
    if stamp_of(path)[0] != stamp[0]:
        advice = "put it back as it was" + ", or delete the cache to prepare it anew" * File(path).is_remote
        raise BadMedia(f"{File(path)} has changed since the data was prepared; {advice}")


@lru_cache(64)  # many segments may share one long audio file
def _sha256(path: str, version: str) -> str:
    return sha256_of(File(path))


def _from_base64(text: str, kind: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadMedia(f"its {kind} is not valid base64") from None
