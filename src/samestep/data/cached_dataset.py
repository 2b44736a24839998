"""A source's files, tokenised once into memory-mapped arrays.

tokens    int32    every record's tokens, end to end; absent for token files, which stay where they are
weights   float32  of predicting each token; absent while every weight is 1
lengths   int64    per record
origins   int64    per record: its file's number and its line
hashes    uint64   per record, of its tokens
facts.json

A preference pair is two records.
"""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from samestep.console import is_live, terminal
from samestep.data import tokenising
from samestep.data.cache import cached, content_hash, mapped
from samestep.data.encoder import Encoder
from samestep.data.formats import registered_shapes
from samestep.data.locations import TOKEN_KINDS, File
from samestep.data.readers import read_records
from samestep.data.readers.base import Reading, Record, Request
from samestep.data.token_dataset import DatasetStats, TokenDataset
from samestep.data.token_files import TokenFiles, index_of
from samestep.errors import InputError

log = logging.getLogger(__name__)

_FORMAT = 2  # raised whenever the same files give other tokens or weights
_PROGRESS_EVERY_SECONDS = 30
_ARRAYS = {"tokens": np.int32, "weights": np.float32, "lengths": np.int64, "origins": np.int64, "hashes": np.uint64}


class CachedDataset(TokenDataset):
    def __init__(self, files: Sequence[File], reading: Reading, encoder: Encoder) -> None:
        kinds = {file.kind in TOKEN_KINDS for file in files}
        if len(kinds) > 1:
            raise InputError(f"{files[0]} and the files with it mix token ids and records; list them as two sources")
        if reading.pairs and True in kinds:
            raise InputError(f"objective.kind = dpo needs preference pairs, and {files[0]} holds bare token ids")
        in_place = TokenFiles(files, reading) if kinds == {True} else None
        parts = [part for file in files for part in (file, index_of(file)) if part]
        key = [_FORMAT, [[content_hash(part), part.kind] for part in parts], asdict(reading), encoder.fingerprint]
        key += registered_shapes()

        def build(folder: Path) -> None:
            writer = _Writer(folder)
            if in_place:
                writer.index(in_place, files)
            else:
                writer.tokenise(tokenising.Tokeniser(files, reading, encoder))

        folder = cached("tokens", key, build)
        metadata = json.loads((folder / "facts.json").read_text())
        arrays = {name: mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()}
        found: dict[str, Any] = {
            name: Counter(value) if isinstance(value, dict) else value for name, value in metadata["found"].items()
        }
        super().__init__(
            tokens=in_place or arrays["tokens"],
            weights=arrays["weights"] if arrays["weights"].size else None,
            lengths=arrays["lengths"],
            origins=arrays["origins"].reshape(-1, 2),
            stats=DatasetStats(**found),
            files=files,
            pairs=reading.pairs,
        )
        hashes = arrays["hashes"]
        self.hashes = np.repeat(hashes[0::2] + hashes[1::2], 2) if self.pairs else hashes  # a share takes both sides
        #: Of the tokens and weights themselves: moving or re-saving a file leaves it as it is.
        self.fingerprint: str = metadata["fingerprint"]
        #: For each file, the tokens up to its end.
        self.file_ends: list[int] = metadata["file_ends"]


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._found = folder, DatasetStats()
        self._digests = {name: hashlib.sha256() for name in _ARRAYS}
        self._tokens_per_file: Counter[int] = Counter()
        self._records = self._tokens = 0
        self._weighted = False
        for name in _ARRAYS:
            (folder / name).touch()

    def tokenise(self, tokeniser: tokenising.Tokeniser) -> None:
        def records() -> Iterator[tuple[int, Record]]:
            for number, file in enumerate(tokeniser.files):
                notes: dict[str, None] = {}
                yield from ((number, r) for r in read_records(Request(file, tokeniser.reading, notes.setdefault)))
                self._found.notes += [(number, note) for note in notes]

        chunks = tokenising.in_chunks(records(), tokenising.CHUNK_RECORDS, tokenising.CHUNK_SIZE)
        with ExitStack() as stack:
            status = stack.enter_context(terminal.status("Preparing the data")) if is_live() else None
            said = time.monotonic()
            for store in stack.enter_context(closing(tokenising.on_every_core(tokeniser, chunks))):
                self._add(store)
                progress = (
                    f"Preparing the data: {self._found.shapes.total():,} records, {self._tokens:,} tokens, "
                    f"file {max(self._tokens_per_file, default=0) + 1} of {len(tokeniser.files)}"
                )
                if status:
                    status.update(progress)
                elif time.monotonic() - said > _PROGRESS_EVERY_SECONDS:
                    said = time.monotonic()
                    log.info(progress)
        self._finish(len(tokeniser.files))

    def index(self, tokens: TokenFiles, files: Sequence[File]) -> None:
        for number, file in enumerate(files):
            at = rows = previous_end = 0
            open_hash = _hash()  # of a document that goes on in the next stretch
            for part, ends in tokens.documents(number):
                for place, value in ((part.argmin(), part.min()), (part.argmax(), part.max())):
                    row = rows + int(ends.searchsorted(at + place, side="right")) + 1
                    if not 0 <= value < 2**31:
                        raise file.bad(row, f"{value} is no token id; is data.token_dtype right?")
                    self._found.add(DatasetStats(largest_id=(int(value), number, row)))
                ids, hashes = part.astype(np.int32), []
                self._digests["tokens"].update(ids.data)
                *whole, rest = np.split(ids, ends - at)
                for document in whole:
                    open_hash.update(document.data)
                    hashes.append(open_hash.digest())
                    open_hash = _hash()
                open_hash.update(rest.data)
                origins = np.stack([np.full(len(ends), number), rows + 1 + np.arange(len(ends))], axis=1)
                self._add_records(np.diff(ends, prepend=previous_end), origins, hashes)
                at, rows, previous_end = at + len(part), rows + len(ends), ends[-1] if len(ends) else previous_end
        self._found.shapes["token ids"] = self._records
        self._finish(len(files))

    def _add(self, store: TokenDataset) -> None:
        if store.weights is not None and not self._weighted:
            self._weighted = True
            for start in range(0, self._tokens, tokenising.CHUNK_SIZE):
                self._append("weights", np.ones(min(tokenising.CHUNK_SIZE, self._tokens - start)))
        if self._weighted:
            self._append("weights", np.ones(len(store.tokens)) if store.weights is None else store.weights)
        self._append("tokens", store.tokens)
        ends = store.lengths.cumsum().tolist()
        hashes = [_hash(store.tokens[start:end].data).digest() for start, end in zip([0, *ends], ends, strict=False)]
        if store.siblings is not None:  # so that a held-out share takes all of a chat's turns or none
            hashes = [hashes[last] for last in store.siblings.tolist()]
        self._add_records(store.lengths, store.origins, hashes)
        self._found.add(store.stats)

    def _add_records(self, lengths: np.ndarray, origins: np.ndarray, hashes: list[bytes]) -> None:
        self._append("lengths", lengths)
        self._append("origins", origins)
        self._append("hashes", np.frombuffer(b"".join(hashes), "<u8"))
        self._records, self._tokens = self._records + len(lengths), self._tokens + int(lengths.sum())
        for file, length in zip(origins[:, 0].tolist(), lengths.tolist(), strict=True):
            self._tokens_per_file[file] += length

    def _append(self, name: str, values: np.ndarray) -> None:
        content = values.astype(_ARRAYS[name]).tobytes()
        self._digests[name].update(content)
        with (self._folder / name).open("ab") as stream:
            stream.write(content)

    def _finish(self, files: int) -> None:
        content = b"".join(self._digests[name].digest() for name in ("tokens", "weights", "lengths"))
        metadata = {
            "fingerprint": hashlib.sha256(content).hexdigest(),
            "file_ends": np.cumsum([self._tokens_per_file[file] for file in range(files)]).tolist(),
            "found": vars(self._found),
        }
        (self._folder / "facts.json").write_text(json.dumps(metadata))


def _hash(content: Any = b"") -> Any:
    return hashlib.blake2b(content, digest_size=8)
