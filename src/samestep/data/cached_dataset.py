"""A source that is tokenized once and then memory-mapped from the cache. See `cache_writer` for its arrays."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data import tokenizing
from samestep.data.cache import CacheEntry
from samestep.data.cache_writer import Blobs, CacheWriter, hash_array
from samestep.data.encoder import Encoder
from samestep.data.formats import registered_formats
from samestep.data.locations import TOKEN_KINDS, File
from samestep.data.readers.base import Reading
from samestep.data.snapshot import Snapshot
from samestep.data.token_dataset import DatasetStats, TokenDataset
from samestep.data.token_files import TokenFiles, index_of
from samestep.errors import InputError

_FORMAT = 2  # raise it whenever the same files give other tokens or weights

record_hash = partial(hashlib.blake2b, digest_size=8)


class CachedDataset(TokenDataset):
    """A source of text or token ids. Subclasses for media build their own entry and pass it to `_open`."""

    #: Settings that change the model's inputs and are not in the fingerprint, such as how audio features are computed.
    input_settings: Sequence[Any] = ()

    def __init__(self, files: Sequence[File], reading: Reading, encoder: Encoder) -> None:
        is_token_file = [file.kind in TOKEN_KINDS for file in files]
        if any(is_token_file) != all(is_token_file):
            raise InputError(f"{files[0]} and the files with it mix token ids and records; list them as two sources")
        if (reading.pairs or reading.scored or reading.prompts or reading.feedback) and any(is_token_file):
            needed = "preference pairs" if reading.pairs else "prompts" if reading.prompts else "labels"
            raise InputError(f"this objective needs {needed}, and {files[0]} holds bare token ids")
        token_files = TokenFiles(files, reading) if any(is_token_file) else None
        snapshot = Snapshot([part for file in files for part in (file, index_of(file)) if part])

        def build(folder: Path) -> dict[str, Any]:
            writer = CacheWriter(folder, files, fingerprinted=("tokens", "weights", "lengths"))
            if token_files:
                for number, file in enumerate(files):
                    for chunk in _index(token_files, number, file):
                        writer.add(chunk, store_tokens=False)
                token_files.write_checksums(folder / "checksums")
            else:
                tokenize = tokenizing.RecordTokenizer(files, reading, encoder)
                writer.add_files(reading, lambda chunk: _with_hashes(tokenize(chunk)), tokenizing.CHUNK_RECORDS)
            return writer.metadata()

        entry = snapshot.cached(
            "tokens", [_FORMAT, reading.cache_key, encoder.fingerprint, *registered_formats()], build
        )
        self._open(entry, files, reading.pairs)
        self.scored, self.annotations = reading.scored, Blobs(entry)
        self.prompts = reading if reading.prompts else None
        if token_files:
            self.tokens, token_files.checksums = token_files, entry.array("checksums", "<u4")

    def _open(self, entry: CacheEntry, files: Sequence[File], pairs: bool) -> None:
        weights, hashes = entry.array("weights", np.float32), entry.array("hashes", np.uint64)
        super().__init__(
            tokens=entry.array("tokens", np.int32),
            weights=weights if len(weights) else None,
            lengths=entry.array("lengths", np.int64),
            origins=entry.array("origins", (np.int64, 2)),
            stats=DatasetStats.from_json(entry.metadata["stats"]),
            files=files,
            pairs=pairs,
        )
        #: Both sides of a pair get the same hash, so that they are held out together.
        self.hashes = hashes[:].reshape(-1, 2).sum(axis=1).repeat(2) if pairs else hashes
        #: A hash of the encoded records, so moving or re-saving a file does not change it.
        self.fingerprint: str = entry.metadata["fingerprint"]
        #: For each file, the number of tokens up to its end.
        self.file_ends: list[int] = entry.metadata["file_ends"]


def _with_hashes(chunk: TokenDataset) -> TokenDataset:
    bounds = pairwise([0, *chunk.lengths[:].cumsum().tolist()])
    hashes = [record_hash(chunk.tokens[start:end].data).digest() for start, end in bounds]
    if chunk.siblings is not None:  # so that a chat's turns, or a pair's sides, are held out together
        hashes = [hashes[last] for last in chunk.siblings.tolist()]
    chunk.extra = hash_array(hashes)
    return chunk


def _index(token_files: TokenFiles, number: int, file: File) -> Iterator[TokenDataset]:
    """Scan a token file. Each chunk has a run of its tokens, and the records of the documents that end in that run."""
    position = previous_end = records = 0
    running_hash = record_hash()
    for tokens, ends in token_files.documents(number):
        for index in (tokens.argmin(), tokens.argmax()):
            row = records + int(ends.searchsorted(position + index, side="right")) + 1
            if not 0 <= tokens[index] < 2**31:
                raise file.bad(row, f"{tokens[index]} is no token id; is data.token_dtype right?")
        stats = DatasetStats(largest_id=(int(tokens[index]), number, row))
        stats.shapes["token ids"] = len(ends)
        ids, hashes = tokens.astype(np.int32), []
        *finished, unfinished = np.split(ids, ends - position)
        for document in finished:
            running_hash.update(document.data)
            hashes.append(running_hash.digest())
            running_hash = record_hash()
        running_hash.update(unfinished.data)
        origins = np.stack([np.full(len(ends), number), records + 1 + np.arange(len(ends))], axis=1).astype(np.int64)
        lengths = np.diff(ends, prepend=previous_end).astype(np.int64)
        yield TokenDataset(ids, None, lengths, origins, stats, extra=hash_array(hashes))
        position, records, previous_end = position + len(ids), records + len(ends), previous_end + lengths.sum()
