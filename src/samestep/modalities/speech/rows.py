"""Rows of utterances. Their augmentation depends only on the seed and the row's number in its source."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from samestep.data.permutation import avalanche
from samestep.data.rows import RowRules, Rows
from samestep.data.sources import IndexedSource
from samestep.data.token_dataset import Document
from samestep.modalities.audio.clips import Clip
from samestep.modalities.speech.dataset import SpeechDataset
from samestep.schedule import derive_seed

_SCAN_ROWS = 1 << 16


class AudioSpan(NamedTuple):
    """The audio that a document begins with. The fields are numbers, or arrays for many documents."""

    clip: Any  # its number in the manifest
    first: Any  # the first sample, counted from the clip's start
    samples: Any
    frames: Any
    spare: Any  # placeholders that this speed does not need, and that are cut from the document


class Utterance(Document):
    dataset: SpeechDataset
    audio: AudioSpan
    speed: float
    seed: int | None  # for SpecAugment; None in an evaluation

    @property
    def clip(self) -> Clip:
        full = self.dataset.manifest.clip(self.audio.clip)
        return replace(full, first=full.first + self.audio.first, count=self.audio.samples)

    @property
    def text(self) -> str:
        return self.dataset.manifest.texts(self.audio.clip)[0]

    def frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Decode the clip, and return its frames without and with masks."""
        clean, masked = self.dataset.front_end.frames(self.clip, self.speed, self.seed)
        return clean[: self.audio.frames], masked[: self.audio.frames]


def utterance(document: Document, speed: float = 1.0, seed: int | None = None) -> Utterance:
    assert isinstance(document.dataset, SpeechDataset)
    audio = AudioSpan(*map(int, _audio_span(document.dataset, document.start, document.length, speed)))
    result = Utterance(*document._replace(start=document.start + audio.spare, length=document.length - audio.spare))
    result.audio, result.speed, result.seed = audio, speed, seed
    return result


def _audio_span(dataset: SpeechDataset, starts: Any, lengths: Any, speeds: Any) -> AudioSpan:
    """A document that was cut or split gets the same fraction of the samples as of the placeholders."""
    records = dataset.starts.searchsorted(starts, side="right") - 1
    clips, skipped = dataset.clips[records], starts - dataset.starts[records]
    samples, rates = dataset.manifest.samples[clips], dataset.manifest.rates[clips]
    full = dataset.front_end.count(samples, rates, dataset.slowest)
    placeholders = np.minimum(lengths, full - skipped)
    first, end = samples * skipped // full, samples * (skipped + placeholders) // full
    frames = np.minimum(placeholders, dataset.front_end.count(end - first, rates, speeds))
    return AudioSpan(clips, first, end - first, frames, placeholders - frames)


class UtteranceRows(Rows):
    """Rows without augmentation, as an evaluation needs them."""

    def documents(self, row: int, source: int = 0) -> list[Document]:
        return [utterance(document) for document in super().documents(row, source)]

    def spans(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each document of `rows`: its row's index in `rows`, its start, and its length with all placeholders."""
        low, high = (self._bounds.searchsorted(self._edges[values]) for values in (rows, rows + 1))
        owners = np.repeat(np.arange(len(rows)), high - low)
        examples = np.arange(len(owners)) + (high - (high - low).cumsum())[owners]
        return owners, self._starts[examples], self._bounds[examples + 1] - self._bounds[examples]


class AugmentedSource(IndexedSource):
    def __init__(self, name: str, dataset: SpeechDataset, rules: RowRules, seed: int, shuffle: bool) -> None:
        super().__init__(name, dataset, rules, seed, shuffle)
        self.rows = self._utterances = UtteranceRows(dataset, rules)
        self._speech = dataset
        self._speeds, self._key = np.array(dataset.front_end.settings.speeds), np.uint64(derive_seed(seed, "augment"))

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        rows: list[list[Document]] = [[] for _ in range(count)]
        columns = [values.tolist() for values in self._draw(first, count)]
        for row, start, length, speed, seed in zip(*columns, strict=True):
            rows[row].append(utterance(Document(start, length, self._speech, label), speed, seed))
        return rows

    def tokens(self, first: int, count: int) -> int:
        if (self._speeds == self._speech.slowest).all() and self._speech.special_tokens:
            return super().tokens(first, count)
        total = 0
        for start in range(first, first + count, _SCAN_ROWS):
            _, starts, lengths, speeds, _ = self._draw(start, min(_SCAN_ROWS, first + count - start))
            total += int((lengths - _audio_span(self._speech, starts, lengths, speeds).spare).sum())
        return total

    def _draw(self, first: int, count: int) -> tuple[np.ndarray, ...]:
        """`UtteranceRows.spans`, and each document's speed and seed. Stored runs depend on these."""
        order = [self._permute(np.arange(start, start + n), epoch) for epoch, start, n in self._by_epoch(first, count)]
        owners, starts, lengths = self._utterances.spans(np.concatenate(order))
        within = np.arange(len(owners)) - owners.searchsorted(owners)
        within //= 1 + self._speech.pairs  # both sides of a pair get the same audio
        seeds = avalanche(avalanche((first + owners).astype(np.uint64) ^ self._key) + within.astype(np.uint64))
        return owners, starts, lengths, self._speeds[avalanche(seeds) % np.uint64(len(self._speeds))], seeds
