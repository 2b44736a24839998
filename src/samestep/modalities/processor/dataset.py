"""A source with images or audio, encoded by a transformers processor. It adds to the arrays of `data.cache_writer`:

blobs   each record's `ProcessorInput`, or nothing for a record without media. Of prompts, the record itself
kinds   uint8, per record: a sum of the flags IMAGE, AUDIO and UNANSWERED
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data import pairs
from samestep.data.cache_writer import Blobs, CacheWriter, blob_arrays, hash_array
from samestep.data.cached_dataset import CachedDataset, record_hash
from samestep.data.examples import Pair, Tokens
from samestep.data.formats import registered_formats
from samestep.data.locations import TOKEN_KINDS, File
from samestep.data.prompt_records import encode_prompt_record, prompt_dataset
from samestep.data.prompts import with_template_kwargs
from samestep.data.source_files import SourceFiles
from samestep.data.token_dataset import DatasetStats, Document, TokenDataset
from samestep.data.tokenizing import Chunk, map_records
from samestep.errors import InputError, some
from samestep.modalities.media_index import MediaIndex
from samestep.modalities.media_records import ROLES, ExtractedMedia
from samestep.modalities.processor.encoding import Encoded, MediaEncoder, ProcessorInput
from samestep.modalities.processor.prompts import ask

IMAGE, AUDIO = 1, 2
UNANSWERED = 4  # no answer follows the record's last image or clip
_FORMAT = 3  # raise it whenever the same files give other tokens or weights
_CHUNK_RECORDS = 32


class MediaDataset(CachedDataset):
    def __init__(self, source: SourceFiles, encoder: MediaEncoder) -> None:
        for file in source.files:
            if file.kind in TOKEN_KINDS:
                raise InputError(f"{file} holds bare token ids; a model with a processor trains on records")
        index, columns, audio = MediaIndex(source), source.reading.columns, encoder.audio
        for role, kind in ROLES.items():
            if role in columns and kind not in index.kinds.in_columns:
                problem = f"no record of {some(map(str, source.files))} has anything in a column {columns[role]!r}"
                raise InputError(f"data.columns.{role}: {problem}")

        def build(folder: Path) -> dict[str, Any]:
            writer = CacheWriter(folder, source.files, fingerprinted=("weights", "hashes"))
            writer.add_files(source.reading, partial(encode_chunk, source, encoder), _CHUNK_RECORDS)
            return writer.metadata()

        limits = [encoder.seq_len, encoder.overlong, audio.min_seconds, audio.max_seconds, min(1, *audio.speeds)]
        encoders = [encoder.processor.fingerprint, encoder.text.fingerprint, *registered_formats()]
        entry = index.cached("media", [_FORMAT, limits, encoders], build)
        self._open(entry, source.files, source.reading.pairs)
        self.input_settings = [encoder.processor.fingerprint]
        self.kinds = entry.array("kinds", np.uint8)[:]
        self._blobs = Blobs(entry)
        if source.reading.prompts:
            self.prompts, self.annotations = source.reading, self._blobs

    def record_of(self, document: Document) -> int:
        return int(self._ends.searchsorted(document.start, side="right"))

    def source(self, record: int) -> ProcessorInput:
        return ProcessorInput.unpacked(self._blobs[record])


def encode_chunk(source: SourceFiles, encoder: MediaEncoder, chunk: Chunk) -> TokenDataset:
    reading = source.reading
    if reading.prompts:
        return _encode_prompts(source, encoder, chunk)

    def encode(record: Any, file: File, stats: DatasetStats) -> list[Encoded]:
        parsed = ExtractedMedia.of(record, reading.columns).parse(not encoder.processor.is_whisper, reading.pairs)
        examples, remarks = [with_template_kwargs(side, reading) for side in parsed.examples], Counter(parsed.remarks)
        sides = [encoder(example, parsed.media, file, reading.train_on, remarks) for example in examples]
        if reading.pairs and not parsed.media:
            aligned = pairs.aligned(Pair(*examples), sides[0].tokens, sides[1].tokens)
            sides = [replace(side, tokens=tokens) for side, tokens in zip(sides, aligned, strict=True)]
        stats.shapes[parsed.format_name] += 1
        stats.unused_columns.update(parsed.unused_columns)
        stats.remarks.update(remarks.keys())  # once per record, even if a remark concerns both sides
        return sides

    records, origins, stats = map_records(encode, chunk, source.files, reading)
    tokens, hashes, blobs, flags = [], [], [], []
    for record in records:
        ids, weights = record.tokens.ids.astype(np.int32), record.tokens.weights
        kinds = {medium.kind for medium in record.source.media} if record.source else set()
        tokens.append(Tokens(ids, np.ones(len(ids)) if weights is None else weights))
        hashes.append(record_hash(ids.tobytes() + record.digest).digest())
        blobs.append(record.source.packed() if record.source else b"")
        flags.append(IMAGE * ("image" in kinds) + AUDIO * ("audio" in kinds) + UNANSWERED * record.unanswered)
    extra = hash_array(hashes) | blob_arrays(blobs)
    return TokenDataset.of(tokens, origins, stats, kinds=np.array(flags, np.uint8), **extra)


def _encode_prompts(source: SourceFiles, encoder: MediaEncoder, chunk: Chunk) -> TokenDataset:
    def encode(record: Any, file: File, stats: DatasetStats) -> list[tuple[tuple[Tokens, bytes], bytes, int]]:
        asked = ask(encoder, file, record, source.reading, needs_answer=False, template="chats")
        _, images, clips = asked.media() if asked.media else ("", [], [])
        encoded = encode_prompt_record(asked.request.prompt, record)
        digest = record_hash(b"".join(part.tobytes() for part in (encoded[0].ids, *images, *clips))).digest()
        stats.shapes[" and ".join(["prompt", *["image"] * bool(images), *["audio"] * bool(clips)])] += 1
        return [(encoded, digest, IMAGE * bool(images) + AUDIO * bool(clips))]

    results, origins, stats = map_records(encode, chunk, source.files, source.reading)
    kinds, hashes = np.array([kind for *_, kind in results], np.uint8), hash_array([digest for _, digest, _ in results])
    return prompt_dataset([encoded for encoded, *_ in results], origins, stats, source.reading, kinds=kinds, **hashes)
