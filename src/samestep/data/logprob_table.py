"""A log-probability for each side of a corpus's pairs, as far as they are known.

In the cache they are a folder to which any job may add files, each named by the hash of its content.
"""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.data.cache import cache_root, cached
from samestep.data.cached_dataset import CachedDataset
from samestep.data.token_dataset import Document
from samestep.errors import InputError

log = logging.getLogger(__name__)

_UNKNOWN = 1.0  # which no log-probability is
_ENTRY = np.dtype([("pair", "<i8"), ("values", "<f8", 2)])


class LogprobTable:
    def __init__(self, store: CachedDataset, seq_len: int) -> None:
        self.store, self._longest = store, min(seq_len, int(store.lengths.max()))
        self._starts = store.lengths.cumsum() - store.lengths
        #: Stands for the tokens that are scored.
        self.name = f"{store.fingerprint[:32]}-{self._longest}"
        self.values = np.full((len(store.lengths) // 2, 2), _UNKNOWN)

    def of(self, document: Document) -> float:
        value = self.values.flat[self._records(document.start)]
        assert value != _UNKNOWN, "this pair's scores were never required"
        return value

    def documents(self, pair: int) -> list[Document]:
        sides = ((int(self._starts[at]), int(self.store.lengths[at])) for at in (2 * pair, 2 * pair + 1))
        return [Document(start, min(length, self._longest), self.store) for start, length in sides]

    def unknown(self, starts: Sequence[int]) -> np.ndarray:
        """The numbers of the pairs that begin at these tokens and have no scores yet, in order."""
        pairs = np.unique(self._records(starts) // 2)
        return pairs[self.values[pairs, 0] == _UNKNOWN]

    def add(self, pairs: np.ndarray, values: np.ndarray) -> None:
        self.values[pairs] = values

    def cached(self, key: Any, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of `pairs` that the cache has under `key`, and their values."""
        parts = [np.zeros(0, _ENTRY)]
        try:
            for file in sorted(self._folder(key).iterdir()):
                if _name(content := file.read_bytes()) == file.name:
                    parts.append(np.frombuffer(content, _ENTRY))
                else:
                    log.warning(f"{file} is damaged or half written, so its pairs are scored again")
                    file.unlink(missing_ok=True)
        except OSError as error:
            raise _unusable(error) from None
        entries = np.concatenate(parts)
        entries = entries[np.isin(entries["pair"], pairs)]
        return entries["pair"], entries["values"]

    def keep(self, key: Any, pairs: np.ndarray) -> None:
        entries = np.zeros(len(pairs), _ENTRY)
        entries["pair"], entries["values"] = pairs, self.values[pairs]
        try:
            (self._folder(key) / _name(entries.tobytes())).write_bytes(entries.tobytes())
        except OSError as error:
            raise _unusable(error) from None

    def _records(self, starts: Any) -> Any:
        return self._starts.searchsorted(starts, side="right") - 1  # past any empty records that begin there too

    def _folder(self, key: Any) -> Any:
        return cached("scores", [key, self.name], lambda folder: None)


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _unusable(error: OSError) -> InputError:
    return InputError(f"cannot keep the reference's scores in {cache_root()} (set by SAMESTEP_CACHE): {error}")
