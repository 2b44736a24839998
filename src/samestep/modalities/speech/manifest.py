"""A source's clips and transcripts, each decoded once to check it, and listed in the cache.

table   int64    per clip: see `Entry`
hashes  uint64   per clip, of its file's content and its place in that
blob    bytes    per clip: its path or, if the record holds it, its file; then its transcript
facts.json
"""

import hashlib
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samestep.data.cache import cached, content_hash, mapped
from samestep.data.examples import BadRecord
from samestep.data.formats import plain_name
from samestep.data.locations import TOKEN_KINDS, File
from samestep.data.messages import as_text
from samestep.data.readers import read_records
from samestep.data.readers.base import Reading, Record, Request
from samestep.data.token_dataset import DatasetStats
from samestep.errors import InputError, brief
from samestep.modalities.audio.clips import BadAudio, Clip, locate, read_clip

log = logging.getLogger(__name__)

_FORMAT = 2
_ROLES = ("audio", "text", "offset", "duration")
_CHUNK_RECORDS, _MOST_THREADS, _PROGRESS_EVERY_SECONDS = 256, 16, 30


class Entry(NamedTuple):
    """A row of the table, or its columns."""

    file: Any
    line: Any
    rate: Any
    first: Any
    samples: Any
    inline: Any
    start: Any  # in the blob
    text_start: Any
    end: Any


class Manifest:
    def __init__(self, files: Sequence[File], reading: Reading, transcribed: bool) -> None:
        if odd := [file for file in files if file.kind in (*TOKEN_KINDS, ".txt", ".pt")]:
            raise InputError(f"{odd[0]} is no manifest of audio, and a run on speech cannot mix in text")
        if strange := [role for role in reading.columns if role not in _ROLES]:
            raise InputError(f"data.columns: speech has no role {strange[0]}; its roles are {', '.join(_ROLES)}")
        self.files, self._reading, self._transcribed = files, reading, transcribed
        key = [_FORMAT, [[file.path, content_hash(file)] for file in files], asdict(reading), transcribed]
        paths = cached("audio-paths", key, self._list_paths) / "paths"
        folder = cached("audio", [key, _versions(paths)], self._write)
        self.name = folder.name
        self.table = Entry(*mapped(folder / "table", np.int64).reshape(-1, len(Entry._fields)).T)
        self.hashes, self._blob = mapped(folder / "hashes", np.uint64), mapped(folder / "blob", np.uint8)
        self._facts = (folder / "facts.json").read_text()

    def stats(self) -> DatasetStats:
        found: dict[str, Any] = {
            k: Counter(v) if isinstance(v, dict) else v for k, v in json.loads(self._facts).items()
        }
        return DatasetStats(**found)

    def clip(self, number: int) -> Clip:
        at = Entry(*(int(column[number]) for column in self.table))
        content, origin = self._blob[at.start : at.text_start].tobytes(), _origin(self.files[at.file], at.line)
        return Clip(content if at.inline else os.fsdecode(content), at.rate, at.first, at.samples, origin)

    def text(self, number: int) -> str:
        return self._blob[self.table.text_start[number] : self.table.end[number]].tobytes().decode()

    def _records(self, found: DatasetStats) -> Iterator[tuple[int, Record]]:
        for number, file in enumerate(self.files):
            notes: dict[str, None] = {}
            yield from ((number, record) for record in read_records(Request(file, self._reading, notes.setdefault)))
            found.notes += [(number, note) for note in notes]

    def _list_paths(self, folder: Path) -> None:
        previous = None
        with (folder / "paths").open("w") as stream:
            for file, record in self._records(DatasetStats()):
                with suppress(BadRecord, BadAudio):  # `_write` tells
                    path = locate(self._fields(record.value)[0]["audio"], self.files[file].path)
                    if isinstance(path, str) and "://" not in path and path != previous:
                        print(json.dumps(previous := path), file=stream)

    def _write(self, folder: Path) -> None:
        found, hash_of, said = DatasetStats(), lru_cache(64)(content_hash), time.monotonic()

        def check(item: tuple[int, Record]) -> Any:
            try:
                fields, unused = self._fields(item[1].value)
                text = _transcript(fields["text"]) if self._transcribed else b""
                segment = fields.get("offset"), fields.get("duration")
                clip = read_clip(fields["audio"], *segment, manifest=self.files[item[0]].path)
                clip.samples(clip.rate)
            except (BadRecord, BadAudio) as error:
                return error
            content = clip.file
            whole = hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else hash_of(File(content))
            return clip, text, unused, hashlib.sha256(f"{whole} {clip.first} {clip.count}".encode()).digest()[:8]

        records = self._records(found)
        with (
            ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads,
            (folder / "table").open("wb") as table,
            (folder / "hashes").open("wb") as hashes,
            (folder / "blob").open("wb") as blob,
        ):
            while chunk := list(islice(records, _CHUNK_RECORDS)):
                for (file, (line, *_)), result in zip(chunk, threads.map(check, chunk), strict=True):
                    if isinstance(result, Exception):
                        if self._reading.bad_records != "skip":
                            raise self.files[file].bad(line, result)
                        found.add(DatasetStats(skipped=1, first_skipped=[(file, line, str(result))]))
                        continue
                    clip, text, unused, digest = result
                    start, inline = blob.tell(), isinstance(clip.file, bytes)
                    middle = start + blob.write(os.fsencode(clip.file))
                    entry = Entry(
                        file, line, clip.rate, clip.first, clip.count, inline, start, middle, middle + len(text)
                    )
                    blob.write(text)
                    table.write(np.array(entry, np.int64).tobytes())
                    hashes.write(digest)
                    found.shapes["audio and text" if self._transcribed else "audio"] += 1
                    found.unused_columns.update(unused)
                    found.remarks.update(["the transcript is empty"] * (self._transcribed and not text))
                if time.monotonic() - said > _PROGRESS_EVERY_SECONDS:
                    said = time.monotonic()
                    log.info(f"Checking the audio: {found.shapes.total():,} clips so far")
        (folder / "facts.json").write_text(json.dumps(vars(found)))

    def _fields(self, record: Any) -> tuple[dict[str, Any], set[str]]:
        """By role, and the columns that have none."""
        if isinstance(record, BadRecord):
            raise record
        if not isinstance(record, Mapping):
            raise BadRecord(f"a record should be a JSON object, not {brief(record)}")
        values, given = {plain_name(name): value for name, value in record.items()}, self._reading.columns
        roles = [role for role in _ROLES if self._transcribed or role != "text"]
        taken = set(map(plain_name, given.values()))
        columns = {role: plain_name(given.get(role, role)) for role in roles if role in given or role not in taken}
        for role in roles:
            if columns.get(role) not in values and (role in given or role in ("audio", "text")):
                advice = ", or set objective.kind=bestrq to pretrain without transcripts" * (role == "text")
                raise BadRecord(
                    f"no column {given.get(role, role)!r}; the columns are {', '.join(map(str, record)) or '(none)'}. "
                    f"Name it like `columns: {{audio: COLUMN, text: COLUMN}}`{advice}"
                )
        fields = {role: values[column] for role, column in columns.items() if column in values}
        return fields, values.keys() - columns.values()


def _transcript(value: Any) -> bytes:
    try:
        return as_text(value, "text").encode()
    except UnicodeEncodeError:
        raise BadRecord("the text holds half a character") from None


def _origin(file: File, line: int) -> str:
    return file.describe(line, "").removesuffix(": ")


def _versions(paths: Path) -> str:
    """Changes whenever one of the audio files is written, added or removed."""
    digest = hashlib.sha256()
    with paths.open() as lines:
        for line in lines:
            try:
                digest.update(repr(File(json.loads(line)).info()).encode())
            except (OSError, ValueError):
                digest.update(b"absent")
    return digest.hexdigest()
