"""Which media a source's records have. The records are read once, and the answer is cached."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from samestep.data.cache import cached, content_hash
from samestep.data.locations import TOKEN_KINDS, File
from samestep.data.readers import read_records
from samestep.data.readers.base import Request
from samestep.data.source_files import SourceFiles
from samestep.modalities.processor.records import FAULTS, ExtractedMedia

_FORMAT = 2


@dataclass(frozen=True)
class Kinds:
    in_columns: frozenset[str] = frozenset()
    in_messages: frozenset[str] = frozenset()

    @classmethod
    def of(cls, records: Iterable[ExtractedMedia]) -> "Kinds":
        columns, messages = set[str](), set[str]()
        for taken in records:
            columns.update(kind for kind, media in taken.listed.items() if media)
            messages.update(kind for kind, _ in taken.parts)
        return cls(frozenset(columns), frozenset(messages))


def glance(found: SourceFiles, records: int) -> Kinds:
    """At the beginning of the first file."""
    found = replace(found, reading=replace(found.reading, stream=True))
    return Kinds.of(_records(found, found.files[0], records))


class Listing:
    def __init__(self, found: SourceFiles) -> None:
        self._found = found
        self.key = [[[content_hash(file), file.kind, file.path] for file in found.files], asdict(found.reading)]
        self._folder = cached("media-lists", [_FORMAT, self.key], self._write)
        self.kinds = Kinds(*map(frozenset, json.loads((self._folder / "kinds.json").read_text())))

    def state(self) -> str:
        """Changes when one of the media files on this machine does."""
        digest = hashlib.sha256()
        with (self._folder / "paths.jsonl").open() as lines:
            for path in map(json.loads, lines):
                try:
                    status = os.stat(path)
                    digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns},".encode())
                except (OSError, ValueError):
                    digest.update(b",")
        return digest.hexdigest()

    def _write(self, folder: Path) -> None:
        def noted() -> Iterator[ExtractedMedia]:
            for file in self._found.files:
                for taken in _records(self._found, file):
                    media = [*(m for each in taken.listed.values() for m in each), *(m for _, m in taken.parts if m)]
                    if not file.is_remote:
                        paths.writelines(
                            f"{json.dumps(m.place(file).path)}\n" for m in media if isinstance(m.file, str)
                        )
                    yield taken

        with (folder / "paths.jsonl").open("w") as paths:
            kinds = Kinds.of(noted())
        (folder / "kinds.json").write_text(json.dumps([sorted(kinds.in_columns), sorted(kinds.in_messages)]))


def _records(found: SourceFiles, file: File, most: int | None = None) -> Iterator[ExtractedMedia]:
    """A bad record is left for whoever prepares the data, but its media count."""
    if file.kind not in (*TOKEN_KINDS, ".txt", ".pt"):
        with closing(read_records(Request(file, found.reading, lambda note: None))) as records:
            for record in islice(records, most):
                with suppress(*FAULTS):
                    yield ExtractedMedia.of(record.value, found.reading.columns, lenient=True)
