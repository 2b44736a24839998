"""The reference model's log-probabilities of a dataset's records, filled in as they are computed.

An entry is a record, or both records of a preference pair. Entries are cached in a folder to which any job may add
files. A file is named by the hash of its content.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache import cache_root, entry_folder
from samestep.data.token_dataset import Document
from samestep.errors import InputError, reraise_as

log = logging.getLogger(__name__)

_UNKNOWN = 1.0  # a log-probability is never positive


class LogprobTable:
    def __init__(self, dataset: Any, seq_len: int) -> None:
        """`dataset` is a `CachedDataset` or a `MismatchedDataset`."""
        self._lengths = lengths = dataset.lengths[:]
        self.dataset, self._starts = dataset, lengths.cumsum() - lengths
        self._longest = min(seq_len, int(lengths.max()))
        self.width = 2 if dataset.pairs else 1  # the records of an entry
        #: Identifies the scored tokens, in the cache and in checkpoints.
        self.name = f"{dataset.fingerprint[:32]}-{self._longest}{'' if dataset.pairs else '-single'}"
        self.values = np.full((len(lengths) // self.width, self.width), _UNKNOWN)
        self._stored = np.dtype([("entry", "<i8"), ("values", "<f8", (self.width,))])

    def of(self, document: Document) -> float:
        value = self.values.flat[self.dataset.records_at(document.start)]
        assert value != _UNKNOWN, "this document was never scored"
        return value

    def documents(self, entry: int) -> list[Document]:
        records = slice(self.width * entry, self.width * (entry + 1))
        spans = zip(self._starts[records].tolist(), self._lengths[records].tolist(), strict=True)
        return [Document(start, min(length, self._longest), self.dataset) for start, length in spans]

    def unknown(self, starts: Sequence[int]) -> np.ndarray:
        """The numbers of the entries that have documents at these tokens and no scores yet, in order."""
        entries = np.unique(self.dataset.records_at(starts) // self.width)
        return entries[self.values[entries, 0] == _UNKNOWN]

    def add(self, entries: np.ndarray, values: np.ndarray) -> None:
        self.values[entries] = values

    def cached(self, key: Any, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those of `entries` that are cached under `key`, and their values."""
        parts = [np.zeros(0, self._stored)]
        with self._folder(key) as folder:
            for file in sorted(folder.iterdir()):
                if _content_name(content := file.read_bytes()) == file.name:
                    parts.append(np.frombuffer(content, self._stored))
                else:
                    log.warning(f"{file} is damaged or half written, so its documents are scored again")
                    file.unlink(missing_ok=True)
        stored = np.concatenate(parts)
        stored = stored[np.isin(stored["entry"], entries)]
        return stored["entry"], stored["values"]

    def keep(self, key: Any, entries: np.ndarray) -> None:
        stored = np.zeros(len(entries), self._stored)
        stored["entry"], stored["values"] = entries, self.values[entries]
        with self._folder(key) as folder:
            (folder / _content_name(stored.tobytes())).write_bytes(stored.tobytes())

    @contextmanager
    def _folder(self, key: Any) -> Iterator[Path]:
        folder = entry_folder("scores", [key, self.name, *self.dataset.input_settings])
        problem = f"cannot keep the reference's scores in {cache_root()} (set by SAMESTEP_CACHE)"
        with reraise_as(InputError, problem, OSError):
            folder.mkdir(parents=True, exist_ok=True)
            yield folder


def _content_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
