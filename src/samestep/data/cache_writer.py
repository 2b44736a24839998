"""Writes a source's encoded records into a cache entry, for every modality. The entry's arrays are:

tokens    int32    all records' tokens, concatenated; absent for token files, which are read in place
weights   float32  each token's loss weight; absent if all are 1
lengths   int64    each record's number of tokens
origins   int64    each record's file number and line
hashes    uint64   each record's hash, which decides whether it is held out
blobs     uint8    each record's annotation, with its size in `blob_sizes`; absent if the format has none

A modality may add arrays of its own. A preference pair is two consecutive records: chosen, then rejected.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from samestep.console import is_live, progress_logger, terminal
from samestep.data import tokenizing
from samestep.data.cache import CacheEntry
from samestep.data.locations import File
from samestep.data.readers import read_records
from samestep.data.readers.base import Reading, Record, Request
from samestep.data.token_dataset import DatasetStats, TokenDataset

log = logging.getLogger(__name__)


class CacheWriter:
    """Checkpoints store the fingerprint, so a modality must never change the arrays that it is computed from."""

    def __init__(self, folder: Path, files: Sequence[File], fingerprinted: Sequence[str] = ()) -> None:
        self.stats = DatasetStats()
        self._folder, self._files, self._has_weights = folder, files, False
        self._digests: dict[str, Any] = {name: hashlib.sha256() for name in fingerprinted}
        self._sizes: dict[str, int] = defaultdict(int)
        self._tokens_per_file = np.zeros(len(files), np.int64)

    def add_files(self, reading: Reading, encode: Callable[[tokenizing.Chunk], TokenDataset], chunk_size: int) -> None:
        """Read all records, and encode them on every core in chunks of at most `chunk_size` records."""

        def records() -> Iterator[tuple[int, Record]]:
            for number, file in enumerate(self._files):
                notes: dict[str, None] = {}
                yield from ((number, record) for record in read_records(Request(file, reading, notes.setdefault)))
                self.stats.notes += [(number, note) for note in notes]

        chunks = tokenizing.in_chunks(records(), chunk_size, tokenizing.CHUNK_SIZE)
        with ExitStack() as stack:
            status = stack.enter_context(terminal.status("Preparing the data")) if is_live() else None
            report = status.update if status else progress_logger(log)
            for encoded in stack.enter_context(closing(tokenizing.on_every_core(encode, chunks))):
                self.add(encoded)
                progress = f"Preparing the data: {self.stats.shapes.total():,} records, "
                progress += f"{self._sizes['tokens']:,} tokens, " * (self._sizes["tokens"] > 0)
                progress += f"file {encoded.origins[:, 0].max(initial=0) + 1} of {len(self._files)}"
                report(progress)

    def add(self, chunk: TokenDataset, store_tokens: bool = True) -> None:
        self._has_weights |= chunk.weights is not None
        if self._has_weights:
            while missing := self._sizes["tokens"] - self._sizes["weights"]:  # earlier chunks had no weights
                self._append("weights", np.ones(min(missing, tokenizing.CHUNK_SIZE), np.float32))
            weights = np.ones(len(chunk.tokens), np.float32) if chunk.weights is None else chunk.weights[:]
            self._append("weights", weights)
        self._append("tokens", chunk.tokens, store_tokens)
        if len(chunk.annotations):
            self._digests.setdefault("blobs", hashlib.sha256())
            chunk.extra |= blob_arrays(chunk.annotations)
        for name, values in {"lengths": chunk.lengths, "origins": chunk.origins, **chunk.extra}.items():
            self._append(name, values[:])
        np.add.at(self._tokens_per_file, chunk.origins[:, 0], chunk.lengths[:])
        self.stats.add(chunk.stats)

    def metadata(self) -> dict[str, Any]:
        return {
            "fingerprint": hashlib.sha256(b"".join(digest.digest() for digest in self._digests.values())).hexdigest(),
            "file_ends": self._tokens_per_file.cumsum().tolist(),
            "stats": vars(self.stats),
        }

    def _append(self, name: str, values: np.ndarray, store: bool = True) -> None:
        content = values.tobytes()
        self._sizes[name] += values.size
        if name in self._digests:
            self._digests[name].update(content)
        if store:
            with (self._folder / name).open("ab") as stream:
                stream.write(content)


def hash_array(digests: Sequence[bytes]) -> dict[str, np.ndarray]:
    """The `hashes` array for `TokenDataset.extra`, from digests of 8 bytes."""
    return {"hashes": np.frombuffer(b"".join(digests), "<u8")}


def blob_arrays(blobs: Sequence[bytes]) -> dict[str, np.ndarray]:
    """Byte strings as arrays for `TokenDataset.extra`. `Blobs` reads them back."""
    return {"blobs": np.frombuffer(b"".join(blobs), np.uint8), "blob_sizes": np.array([*map(len, blobs)], np.int64)}


class Blobs(Sequence[bytes]):
    def __init__(self, entry: CacheEntry) -> None:
        self._content = entry.array("blobs", np.uint8)
        self._offsets = np.append(0, entry.array("blob_sizes", np.int64)[:].cumsum())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._content[self._offsets[index] : self._offsets[index + 1]].tobytes()
