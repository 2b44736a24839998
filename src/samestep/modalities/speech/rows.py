"""Rows of utterances. Their speeds and masks follow from a row's number in its source, and from nothing else."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from samestep.data.permutation import avalanche
from samestep.data.rows import RowRules, Rows
from samestep.data.sources import Indexed
from samestep.data.token_dataset import Document
from samestep.modalities.audio.clips import Clip
from samestep.modalities.speech.dataset import SpeechDataset
from samestep.schedule import derive_seed

_SCAN_ROWS = 1 << 16


class AudioSpan(NamedTuple):
    """Which audio a document begins with. Numbers, or an array of each."""

    clip: Any  # in the manifest
    first: Any  # of the clip's samples
    samples: Any
    frames: Any
    spare: Any  # places that are not needed at this speed, and that the document does without


class Utterance(Document):
    heard: AudioSpan
    recordings: SpeechDataset
    speed: float
    seed: int | None  # of the masks, if there are to be any

    @property
    def clip(self) -> Clip:
        whole = self.recordings.manifest.clip(self.heard.clip)
        return replace(whole, first=whole.first + self.heard.first, count=self.heard.samples)

    @property
    def text(self) -> str:
        return self.recordings.manifest.text(self.heard.clip)

    def frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Decodes. As they are, and with their masks."""
        clean, masked = self.recordings.front_end.frames(self.clip, self.speed, self.seed)
        return clean[: self.heard.frames], masked[: self.heard.frames]


def utterance(document: Document, speed: float = 1.0, seed: int | None = None) -> Utterance:
    assert isinstance(document.store, SpeechDataset)
    heard = AudioSpan(*map(int, _heard(document.store, document.start, document.length, speed)))
    found = Utterance(*document._replace(start=document.start + heard.spare, length=document.length - heard.spare))
    found.heard, found.recordings, found.speed, found.seed = heard, document.store, speed, seed
    return found


def _heard(store: SpeechDataset, starts: Any, lengths: Any, speeds: Any) -> AudioSpan:
    """A document that was cut or split has the same share of the samples as of the places."""
    records = store.starts.searchsorted(starts, side="right") - 1
    clips, skipped = store.clips[records], starts - store.starts[records]
    samples, rates = store.manifest.samples[clips], store.manifest.rates[clips]
    whole = store.front_end.count(samples, rates, store.slowest)
    places = np.minimum(lengths, whole - skipped)
    first, end = samples * skipped // whole, samples * (skipped + places) // whole
    frames = np.minimum(places, store.front_end.count(end - first, rates, speeds))
    return AudioSpan(clips, first, end - first, frames, places - frames)


class Utterances(Rows):
    """At their own speed and without masks, as for an evaluation."""

    def documents(self, row: int, source: int = 0) -> list[Document]:
        return [utterance(document) for document in super().documents(row, source)]

    def spans(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each document of `rows`: which of them it is in, its start, and its length with all its places."""
        low, high = (self._bounds.searchsorted(self._edges[each]) for each in (rows, rows + 1))
        owners = np.repeat(np.arange(len(rows)), high - low)
        examples = np.arange(len(owners)) + (high - (high - low).cumsum())[owners]
        return owners, self._starts[examples], self._bounds[examples + 1] - self._bounds[examples]


class Augmented(Indexed):
    def __init__(self, name: str, corpus: SpeechDataset, rules: RowRules, seed: int, shuffle: bool) -> None:
        super().__init__(name, corpus, rules, seed, shuffle)
        self.rows = self._utterances = Utterances(corpus, rules)
        self._recordings = corpus
        self._speeds, self._key = np.array(corpus.front_end.settings.speeds), np.uint64(derive_seed(seed, "augment"))

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        rows: list[list[Document]] = [[] for _ in range(count)]
        for row, start, length, speed, seed in zip(*(each.tolist() for each in self._drawn(first, count)), strict=True):
            rows[row].append(utterance(Document(start, length, self._recordings, label), speed, seed))
        return rows

    def tokens(self, first: int, count: int) -> int:
        if (self._speeds == self._recordings.slowest).all() and self._recordings.marks:
            return super().tokens(first, count)
        total = 0
        for at in range(first, first + count, _SCAN_ROWS):
            _, starts, lengths, speeds, _ = self._drawn(at, min(_SCAN_ROWS, first + count - at))
            total += int((lengths - _heard(self._recordings, starts, lengths, speeds).spare).sum())
        return total

    def _drawn(self, first: int, count: int) -> tuple[np.ndarray, ...]:
        """`Utterances.spans`, and each document's speed and seed. Stored runs depend on these."""
        order = [self._permute(np.arange(at, at + n), epoch) for epoch, at, n in self._by_epoch(first, count)]
        owners, starts, lengths = self._utterances.spans(np.concatenate(order))
        within = np.arange(len(owners)) - owners.searchsorted(owners)
        seeds = avalanche(avalanche((first + owners).astype(np.uint64) ^ self._key) + within.astype(np.uint64))
        return owners, starts, lengths, self._speeds[avalanche(seeds) % np.uint64(len(self._speeds))], seeds
