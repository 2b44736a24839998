"""An index of the images and audio files that a source's records name. It is built once and cached."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache import Builder, CacheEntry
from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.data.readers import read_records
from samestep.data.readers.base import Request
from samestep.data.snapshot import Snapshot
from samestep.data.source_files import SourceFiles
from samestep.errors import InputError, some
from samestep.modalities.media_records import ExtractedMedia

_FORMAT = 2


@dataclass(frozen=True)
class MediaKinds:
    """Which of "image" and "audio" occur in the records' own columns, and which in their messages."""

    in_columns: frozenset[str] = frozenset()
    in_messages: frozenset[str] = frozenset()

    @classmethod
    def of(cls, records: Iterable[ExtractedMedia]) -> "MediaKinds":
        columns, messages = set[str](), set[str]()
        for record in records:
            columns.update(kind for kind, media in record.listed.items() if media)
            messages.update(kind for kind, _ in record.parts)
        return cls(frozenset(columns), frozenset(messages))


def kinds_in_first_records(source: SourceFiles, records: int) -> MediaKinds:
    """The kinds of media in the first `records` records of the first file."""
    source = replace(source, reading=replace(source.reading, stream=True))
    return MediaKinds.of(_records(source, source.files[0], records))


class MediaIndex:
    def __init__(self, source: SourceFiles) -> None:
        self._source, self._snapshot = source, Snapshot(source.files)
        self._paths = [file.path for file in source.files]  # part of each key, since relative media paths start there
        key = [_FORMAT, self._paths, replace(source.reading, pairs=False, prompts=False, tools=()).cache_key]
        self._entry = self._snapshot.cached("media-lists", key, self._build)
        self.kinds = MediaKinds(*map(frozenset, self._entry.metadata))

    def cached(self, kind: str, key: Any, build: Builder) -> CacheEntry:
        """`cache.cached` for an entry that is built from the records and their media, and is stale once one changes."""
        versions = self._versions()

        def checked_build(folder: Path) -> Any:
            metadata = build(folder)
            if self._versions() != versions:
                raise InputError(
                    f"an image or audio file that {some(map(str, self._source.files))} names changed while the data "
                    "was being prepared, so nothing was cached; run again once nothing writes to them"
                )
            return metadata

        return self._snapshot.cached(kind, [self._paths, self._source.reading.cache_key, versions, key], checked_build)

    def _versions(self) -> str:
        """A hash that changes whenever one of the local media files is written, created or removed."""
        digest = hashlib.sha256()
        for line in self._entry.array("paths", np.uint8)[:].tobytes().splitlines():
            try:
                digest.update(repr(File(json.loads(line)).info()).encode())
            except (OSError, ValueError):
                digest.update(b"absent")
        return digest.hexdigest()

    def _build(self, folder: Path) -> list[list[str]]:
        def list_paths() -> Iterator[ExtractedMedia]:
            previous = None  # consecutive segments often share one audio file
            for file in self._source.files:
                for record in _records(self._source, file):
                    for medium in () if file.is_remote else record.named_files():
                        if (path := medium.place(file).path) != previous:
                            print(json.dumps(previous := path), file=paths)
                    yield record

        with (folder / "paths").open("w") as paths:
            kinds = MediaKinds.of(list_paths())
        return [sorted(kinds.in_columns), sorted(kinds.in_messages)]


def _records(source: SourceFiles, file: File, limit: int | None = None) -> Iterator[ExtractedMedia]:
    """Bad records are not reported here, but when the data is prepared. Their media still count."""
    if file.has_columns:
        with closing(read_records(Request(file, source.reading, lambda note: None))) as records:
            for record in islice(records, limit):
                with suppress(BadRecord):
                    yield ExtractedMedia.of(record.value, source.reading.columns, lenient=True)
