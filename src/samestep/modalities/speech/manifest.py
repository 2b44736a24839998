"""A source's clips and transcripts. Each clip is decoded once, to check it, and then listed in the cache.

This is cached apart from the tokens, so that another tokenizer or other features need no second decoding. The entry has
no tokens, and adds to the arrays of `data.cache_writer`:

clips   int64, per clip: its sample rate, its first sample and its number of samples
blobs   two per clip: JSON with its path, stamp and transcripts, then the audio file itself if the record held it
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache_writer import Blobs, CacheWriter, blob_arrays, hash_array
from samestep.data.examples import BadRecord, Tokens
from samestep.data.formats import OBJECTIVE_FOR, column_key
from samestep.data.locations import File
from samestep.data.messages import as_text
from samestep.data.readers.base import Reading
from samestep.data.source_files import SourceFiles
from samestep.data.token_dataset import DatasetStats, TokenDataset
from samestep.data.tokenizing import Chunk, map_records
from samestep.errors import InputError, brief
from samestep.modalities.audio.clips import Clip, read_clip
from samestep.modalities.media_index import MediaIndex
from samestep.modalities.places import stamp_of

_FORMAT = 3
_CHUNK_RECORDS = 64


class Manifest:
    """A clip that is longer than `max_seconds` is listed from its header alone, since it is going to be dropped."""

    def __init__(
        self, files: Sequence[File], reading: Reading, transcribed: bool, max_seconds: float | None = None
    ) -> None:
        if text_files := [file for file in files if not file.has_columns]:
            raise InputError(f"{text_files[0]} is no manifest of audio, and a run on speech cannot mix in text")
        text_roles = ("chosen", "rejected") if reading.pairs else ("text",)
        roles = ("audio", *text_roles, "offset", "duration")
        if unknown := [role for role in reading.columns if role not in roles]:
            raise InputError(f"data.columns: speech has no role {unknown[0]}; its roles are {', '.join(roles)}")
        self.files, self.reading, self._text_roles = files, reading, text_roles if transcribed else ()
        self._max_seconds, index = max_seconds or math.inf, MediaIndex(SourceFiles(list(files), reading))
        entry = index.cached("audio", [_FORMAT, transcribed, max_seconds], self._build)
        self.name, self.stats = entry.folder.name, DatasetStats.from_json(entry.metadata["stats"])
        table = entry.array("clips", (np.int64, 3))[:]
        self.rates, self.firsts, self.samples = table[:, 0], table[:, 1], table[:, 2]
        self.origins = entry.array("origins", (np.int64, 2))
        self.hashes, self._blobs = entry.array("hashes", np.uint64), Blobs(entry)

    def clip(self, number: int) -> Clip:
        file, line = self.origins[number].tolist()
        fields = json.loads(self._blobs[2 * number])
        segment = int(self.rates[number]), int(self.firsts[number]), int(self.samples[number])
        origin = self.files[file].describe(line, "").removesuffix(": ")
        return Clip(fields["path"] or self._blobs[2 * number + 1], *segment, origin, fields["stamp"])

    def texts(self, number: int) -> list[str]:
        """The clip's transcript, or a pair's chosen and rejected one."""
        return json.loads(self._blobs[2 * number])["texts"]

    def _build(self, folder: Path) -> dict[str, Any]:
        writer = CacheWriter(folder, self.files)
        writer.add_files(self.reading, self.encode_chunk, _CHUNK_RECORDS)
        return writer.metadata()

    def encode_chunk(self, chunk: Chunk) -> TokenDataset:
        records, origins, stats = map_records(self._check_record, chunk, self.files, self.reading)
        table, hashes, blobs = [], [], []
        for clip, texts in records:
            path, content = (None, clip.file) if isinstance(clip.file, bytes) else (clip.file, b"")
            file_hash = clip.stamp[0] if clip.stamp else hashlib.sha256(content).hexdigest()
            table.append([clip.rate, clip.first, clip.count])
            hashes.append(hashlib.sha256(f"{file_hash} {clip.first} {clip.count}".encode()).digest()[:8])
            blobs += [json.dumps({"path": path, "stamp": clip.stamp, "texts": texts}).encode(), content]
        extra = {"clips": np.array(table, np.int64)} | hash_array(hashes) | blob_arrays(blobs)
        return TokenDataset.of([Tokens(np.zeros(0, np.int32))] * len(records), origins, stats, **extra)

    def _check_record(self, record: Any, file: File, stats: DatasetStats) -> list[tuple[Clip, list[str]]]:
        fields, unused = self._fields(record)
        texts = [_transcript(fields[role], role) for role in self._text_roles]
        clip = read_clip(fields["audio"], fields.get("offset"), fields.get("duration"), manifest=file.path)
        if clip.seconds <= self._max_seconds:
            clip.check()
            clip = replace(clip, stamp=stamp_of(clip.file)) if isinstance(clip.file, str) else clip
        stats.shapes[("audio", "audio and text", "audio and pair")[len(texts)]] += 1
        stats.unused_columns.update(unused)
        stats.remarks.update(["the transcript is empty"] * ("" in texts))
        if self.reading.pairs and texts[0] == texts[1]:
            stats.remarks["chosen and rejected are the same, so neither is preferred"] += 1
        return [(clip, texts)]

    def _fields(self, record: Any) -> tuple[dict[str, Any], set[str]]:
        """Return the record's values by role, and the columns that have no role."""
        if not isinstance(record, Mapping):
            raise BadRecord(f"a record should be a JSON object, not {brief(record)}")
        values, named = {column_key(name): value for name, value in record.items()}, self.reading.columns
        required = ("audio", *self._text_roles)
        roles = (*required, "offset", "duration")
        claimed = set(map(column_key, named.values()))
        columns = {role: column_key(named.get(role, role)) for role in roles if role in named or role not in claimed}
        for role in roles:
            if columns.get(role) not in values and (role in named or role in required):
                problem = "this objective needs preference pairs, and there is " * (role in ("chosen", "rejected"))
                example = ", ".join(f"{name}: COLUMN" for name in required)
                kind = OBJECTIVE_FOR["audio alone"]
                advice = f", or set objective.kind={kind} to pretrain without transcripts" * (role == "text")
                raise BadRecord(
                    f"{problem}no column {named.get(role, role)!r}; the columns are "
                    f"{', '.join(map(str, record)) or '(none)'}. Name it like `columns: {{{example}}}`{advice}"
                )
        fields = {role: values[column] for role, column in columns.items() if column in values}
        return fields, values.keys() - columns.values()


def _transcript(value: Any, role: str) -> str:
    try:
        return as_text(value, role).encode().decode()
    except UnicodeEncodeError:
        raise BadRecord("the text holds half a character") from None
