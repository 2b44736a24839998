"""A source with media as a store. Beside the arrays of `data.corpus` it has

sources   bytes   each record's `encoding.ProcessorInput`, end to end
sizes     int64   per record, of its source
kinds     uint8   per record: 1 if it has an image, plus 2 if it has audio, plus 4 if no answer follows the last
"""

import hashlib
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.data.cache import cached, mapped
from samestep.data.cached_dataset import CachedDataset
from samestep.data.formats import registered_shapes
from samestep.data.locations import TOKEN_KINDS
from samestep.data.readers import read_records
from samestep.data.readers.base import Record, Request
from samestep.data.source_files import SourceFiles
from samestep.data.token_dataset import DatasetStats, Document, TokenDataset
from samestep.data.tokenising import CHUNK_SIZE, Chunk, in_chunks, on_every_core, with_template_kwargs
from samestep.errors import InputError, some
from samestep.modalities.processor.encoding import Encoded, MediaEncoder, ProcessorInput
from samestep.modalities.processor.listing import Listing
from samestep.modalities.processor.records import FAULTS, ROLES, ExtractedMedia, cause_of

log = logging.getLogger(__name__)

IMAGE, AUDIO, UNANSWERED = 1, 2, 4
_FORMAT, _CHUNK_RECORDS, _PROGRESS_EVERY_SECONDS = 3, 32, 30
_ARRAYS = {
    "tokens": np.int32, "weights": np.float32, "lengths": np.int64, "origins": np.int64, "hashes": np.uint64,
    "sources": np.uint8, "sizes": np.int64, "kinds": np.uint8,
}  # fmt: skip


class MediaDataset(CachedDataset):
    def __init__(self, found: SourceFiles, encoder: MediaEncoder) -> None:
        for file in (file for file in found.files if file.kind in TOKEN_KINDS):
            raise InputError(f"{file} holds bare token ids; a model with a processor trains on records")
        listing, columns, audio = Listing(found), found.reading.columns, encoder.audio
        for role in (role for role, kind in ROLES.items() if role in columns and kind not in listing.kinds.in_columns):
            files = some(map(str, found.files))
            raise InputError(f"data.columns.{role}: no record of {files} has anything in a column {columns[role]!r}")
        limits = [encoder.seq_len, encoder.overlong, audio.min_seconds, audio.max_seconds, min(1, *audio.speeds)]
        makers = [encoder.processor.fingerprint, encoder.text.fingerprint, *registered_shapes()]
        key = [_FORMAT, listing.key, listing.state(), limits, makers]
        folder = cached("media", key, lambda to: _write(to, _Preparing(found, encoder)))
        metadata = json.loads((folder / "facts.json").read_text())
        arrays = {name: mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()}
        noted: dict[str, Any] = {
            name: Counter(v) if isinstance(v, dict) else v for name, v in metadata["found"].items()
        }
        lengths, origins = arrays["lengths"], arrays["origins"].reshape(-1, 2)
        TokenDataset.__init__(
            self, arrays["tokens"], arrays["weights"], lengths, origins, DatasetStats(**noted), found.files
        )
        self.hashes, self.kinds, self.fingerprint = arrays["hashes"], arrays["kinds"], metadata["fingerprint"]
        self.file_ends = np.bincount(origins[:, 0], lengths, len(self.files)).cumsum().astype(int).tolist()
        self._ends, self._sources = lengths.cumsum(), arrays["sources"]
        self._bounds = np.append(0, arrays["sizes"].cumsum())

    def record_of(self, document: Document) -> int:
        return int(self._ends.searchsorted(document.start, side="right"))

    def source(self, record: int) -> ProcessorInput:
        return ProcessorInput.unpacked(self._sources[self._bounds[record] : self._bounds[record + 1]].tobytes())


@dataclass(frozen=True)
class _Preparing:
    found: SourceFiles
    encoder: MediaEncoder
    parent: int = field(default_factory=os.getpid)

    def __call__(self, chunk: Chunk) -> Any:
        """The arrays of `chunk`, and its findings."""
        if os.getpid() != self.parent:
            torch.set_num_threads(1)  # the parent's pool of threads does not survive the fork
        reading, stats, arrays = self.found.reading, DatasetStats(), {name: list[Any]() for name in _ARRAYS}
        for file, (line, value, _) in chunk:
            try:
                taken = ExtractedMedia.of(value, reading.columns)
                example, shape, unused = taken.example(as_chat=not self.encoder.processor.is_whisper)
                example = with_template_kwargs(example, reading)
                encoded = self.encoder(taken, example, self.found.files[file], reading.train_on, stats.remarks)
            except FAULTS as fault:
                if reading.bad_records != "skip":
                    raise self.found.files[file].bad(line, cause_of(fault)) from None
                stats.add(DatasetStats(skipped=1, first_skipped=[(file, line, cause_of(fault))]))
                continue
            largest = int(encoded.tokens.ids.max(initial=-1)), file, line
            stats.add(DatasetStats(Counter([shape]), unused_columns=Counter(unused), largest_id=largest))
            for name, values in (_entries(encoded) | {"origins": [file, line]}).items():
                arrays[name].append(np.asarray(values, _ARRAYS[name]).tobytes())
        return {name: b"".join(parts) for name, parts in arrays.items()}, stats


def _entries(encoded: Encoded) -> dict[str, Any]:
    ids, weights, source = encoded.tokens.ids.astype(np.int32), encoded.tokens.weights, encoded.source
    packed, kinds = (source.packed(), {medium.kind for medium in source.media}) if source else (b"", set())
    return {
        "tokens": ids,
        "weights": np.ones(len(ids)) if weights is None else weights,
        "lengths": [len(ids)],
        "hashes": np.frombuffer(hashlib.blake2b(ids.tobytes() + encoded.digest, digest_size=8).digest(), "<u8"),
        "sources": np.frombuffer(packed, np.uint8),
        "sizes": [len(packed)],
        "kinds": [IMAGE * ("image" in kinds) + AUDIO * ("audio" in kinds) + UNANSWERED * encoded.unanswered],
    }


def _write(folder: Path, preparing: _Preparing) -> None:
    found, digests = DatasetStats(), {name: hashlib.sha256() for name in ("weights", "hashes")}

    def records() -> Iterator[tuple[int, Record]]:
        for number, file in enumerate(preparing.found.files):
            notes: dict[str, None] = {}
            yield from ((number, r) for r in read_records(Request(file, preparing.found.reading, notes.setdefault)))
            found.notes += [(number, note) for note in notes]

    with ExitStack() as stack:
        streams = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        done: Any = on_every_core(preparing, in_chunks(records(), _CHUNK_RECORDS, CHUNK_SIZE))
        said = time.monotonic()
        for arrays, stats in stack.enter_context(closing(done)):
            found.add(stats)
            for name, content in arrays.items():
                streams[name].write(content)
                if name in digests:
                    digests[name].update(content)
            if time.monotonic() - said > _PROGRESS_EVERY_SECONDS:
                said = time.monotonic()
                log.info(f"Preparing the data: {found.shapes.total():,} records")
    fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest()
    (folder / "facts.json").write_text(json.dumps({"fingerprint": fingerprint, "found": vars(found)}))
