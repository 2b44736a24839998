"""Each example's prompt followed by another example's answer, from which KTO estimates a KL divergence."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.data.cached_dataset import CachedDataset
from samestep.data.permutation import permute
from samestep.data.rows import Rows
from samestep.data.token_dataset import Document, TokenDataset
from samestep.schedule import derive_seed

_SCAN_TOKENS = 1 << 21


class MismatchedDataset(TokenDataset):
    """Has one record for each of `rows`, which must be single examples. It reads their tokens in place.

    The answers move by one place along a fixed random cycle through the rows. Neighbors in a file often have the same
    prompt, and a fixed partner needs the reference's log-probability only once, whatever the batch size.
    """

    input_settings = ()

    def __init__(self, rows: Rows) -> None:
        dataset, (starts, lengths) = rows.dataset, rows.example_spans()
        assert isinstance(dataset, CachedDataset)  # The reference takes no stream.
        cycle = permute(np.arange(len(starts)), len(starts), derive_seed("mismatched answers"))
        partners = np.empty_like(cycle)
        partners[cycle] = np.roll(cycle, 1)
        answer_starts = _first_targets(dataset.weights, starts)
        self._prompt_starts, self._prompt_lengths = starts, answer_starts - starts
        self._answer_starts = answer_starts[partners]
        # The layout is planned for the longest document, so none may be longer.
        joined = np.minimum(self._prompt_lengths + (starts + lengths - answer_starts)[partners], rows.longest_document)
        tokens, weights = (_Slices(self._joiner(values)) for values in (dataset.tokens, dataset.weights))
        origins = dataset.origins[:][dataset.records_at(starts)]
        super().__init__(tokens, weights, joined, origins, dataset.stats, dataset.files)  # type: ignore[arg-type]
        content = (dataset.fingerprint.encode(), starts, self._answer_starts, joined)
        self.fingerprint = hashlib.sha256(b"".join(content)).hexdigest()  # type: ignore[arg-type]

    def with_prompt_of(self, document: Document) -> Document | None:
        """The record that has this document's prompt, or None if the document is not one of the rows."""
        record = int(self._prompt_starts.searchsorted(document.start))
        if record == len(self._prompt_starts) or self._prompt_starts[record] != document.start:
            return None
        length = int(self.lengths[record])
        return Document(int(self._ends[record]) - length, length, self)

    def _joiner(self, values: Any) -> Callable[[slice], np.ndarray]:
        def read(span: slice) -> np.ndarray:
            record = self.records_at(span.start)
            prompt, size, answer = (
                self._prompt_starts[record],
                self._prompt_lengths[record],
                self._answer_starts[record],
            )
            return np.append(values[prompt : prompt + size], values[answer : answer + span.stop - span.start - size])

        return read


class _Slices:
    """Stands in for an array of which only entire records are read."""

    def __init__(self, read: Callable[[slice], np.ndarray]) -> None:
        self._read = read

    def __getitem__(self, span: slice) -> np.ndarray:
        return self._read(span)


def _first_targets(weights: Any, starts: np.ndarray) -> np.ndarray:
    """The first token after each of the ascending `starts` that has a weight. Every example has one."""
    found, done = np.empty_like(starts), 0
    for offset in range(0, len(weights), _SCAN_TOKENS):
        targets = offset + np.flatnonzero(weights[offset : offset + _SCAN_TOKENS])
        end = int(starts.searchsorted(targets[-1])) if len(targets) else done
        found[done:end], done = targets[targets.searchsorted(starts[done:end], side="right")], end
    return found
