"""The reference model's log-probabilities of a dataset's preference pairs, filled in as they are computed.

They are cached in a folder to which any job may add files. A file is named by the hash of its content.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache import cache_root, entry_folder
from samestep.data.cached_dataset import CachedDataset
from samestep.data.token_dataset import Document
from samestep.errors import InputError, reraise_as

log = logging.getLogger(__name__)

_UNKNOWN = 1.0  # a log-probability is never positive
_ENTRY = np.dtype([("pair", "<i8"), ("values", "<f8", 2)])


class LogprobTable:
    def __init__(self, dataset: CachedDataset, seq_len: int) -> None:
        self._lengths = lengths = dataset.lengths[:]
        self.dataset, self._starts = dataset, lengths.cumsum() - lengths
        self._longest = min(seq_len, int(lengths.max()))
        #: Identifies the scored tokens, in the cache and in checkpoints.
        self.name = f"{dataset.fingerprint[:32]}-{self._longest}"
        self.values = np.full((len(dataset.lengths) // 2, 2), _UNKNOWN)

    def of(self, document: Document) -> float:
        value = self.values.flat[self._records(document.start)]
        assert value != _UNKNOWN, "this pair was never scored"
        return value

    def documents(self, pair: int) -> list[Document]:
        sides = ((int(self._starts[side]), int(self._lengths[side])) for side in (2 * pair, 2 * pair + 1))
        return [Document(start, min(length, self._longest), self.dataset) for start, length in sides]

    def unknown(self, starts: Sequence[int]) -> np.ndarray:
        """The numbers of the pairs that begin at these tokens and have no scores yet, in order."""
        pairs = np.unique(self._records(starts) // 2)
        return pairs[self.values[pairs, 0] == _UNKNOWN]

    def add(self, pairs: np.ndarray, values: np.ndarray) -> None:
        self.values[pairs] = values

    def cached(self, key: Any, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those of `pairs` that are cached under `key`, and their values."""
        parts = [np.zeros(0, _ENTRY)]
        with self._folder(key) as folder:
            for file in sorted(folder.iterdir()):
                if _content_name(content := file.read_bytes()) == file.name:
                    parts.append(np.frombuffer(content, _ENTRY))
                else:
                    log.warning(f"{file} is damaged or half written, so its pairs are scored again")
                    file.unlink(missing_ok=True)
        entries = np.concatenate(parts)
        entries = entries[np.isin(entries["pair"], pairs)]
        return entries["pair"], entries["values"]

    def keep(self, key: Any, pairs: np.ndarray) -> None:
        entries = np.zeros(len(pairs), _ENTRY)
        entries["pair"], entries["values"] = pairs, self.values[pairs]
        with self._folder(key) as folder:
            (folder / _content_name(entries.tobytes())).write_bytes(entries.tobytes())

    def _records(self, starts: Any) -> Any:
        return self._starts.searchsorted(starts, side="right") - 1  # skips empty records at the same offset

    @contextmanager
    def _folder(self, key: Any) -> Iterator[Path]:
        folder = entry_folder("scores", [key, self.name, *self.dataset.input_settings])
        problem = f"cannot keep the reference's scores in {cache_root()} (set by SAMESTEP_CACHE)"
        with reraise_as(InputError, problem, OSError):
            folder.mkdir(parents=True, exist_ok=True)
            yield folder


def _content_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
