"""A manifest as tokens: one placeholder per audio frame, then the transcript.

It adds to the arrays of `data.cache_writer` each record's clip number in the manifest, as `clips`.
"""

from collections import Counter
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache import cached
from samestep.data.cache_writer import CacheWriter
from samestep.data.cached_dataset import CachedDataset
from samestep.data.encoder import Encoder
from samestep.data.examples import Tokens
from samestep.data.token_dataset import DatasetStats, TokenDataset
from samestep.errors import InputError
from samestep.modalities.audio.filters import LengthFilter
from samestep.modalities.audio.front_end import FrontEnd
from samestep.modalities.speech.manifest import Manifest

_FORMAT, _CHUNK_CLIPS = 1, 1024


@dataclass(frozen=True)
class SpecialTokens:
    """The tokens before and after a transcript. `start` is also the placeholder for audio frames."""

    start: int
    end: int

    @classmethod
    def of(cls, tokenizer: Any | None) -> "SpecialTokens":
        if tokenizer is None or tokenizer.eos_token_id is None:
            raise InputError("transcripts need a tokenizer with an end token; set model.tokenizer to one, or to bytes")
        end = tokenizer.eos_token_id
        return cls(end if tokenizer.bos_token_id is None else tokenizer.bos_token_id, end)


class SpeechDataset(CachedDataset):
    """A record has placeholders for its frames at the `slowest` speed. Without an `encoder` it has no transcript."""

    def __init__(self, manifest: Manifest, front_end: FrontEnd, slowest: float, encoder: Encoder | None) -> None:
        self.manifest, self.front_end, self.slowest = manifest, front_end, slowest
        self.special_tokens = None if encoder is None else SpecialTokens.of(encoder.tokenizer)
        self.filter = LengthFilter(settings := front_end.settings)
        text = encoder and self.special_tokens and [encoder.fingerprint, astuple(self.special_tokens)]
        key = [_FORMAT, manifest.name, front_end.metadata, slowest, settings.min_seconds, settings.max_seconds, text]
        entry = cached("audio-tokens", key, lambda folder: self._build(folder, encoder and encoder.tokenizer))
        self._open(entry, manifest.files, manifest.reading.pairs)
        self.clips, self.filter.dropped = entry.array("clips", np.int64)[:], Counter(entry.metadata["dropped"])
        self.input_settings = [front_end.metadata]
        self.starts = self.lengths[:].cumsum() - self.lengths[:]

    def _build(self, folder: Path, tokenizer: Any) -> dict[str, Any]:
        manifest, special = self.manifest, self.special_tokens
        writer = CacheWriter(folder, manifest.files, fingerprinted=("tokens", "lengths", "hashes"))
        writer.stats.add(manifest.stats)
        kept = np.flatnonzero([*map(self.filter.keeps, manifest.samples / manifest.rates)]).astype(np.int64)
        for first in range(0, len(kept), _CHUNK_CLIPS):
            chunk = kept[first : first + _CHUNK_CLIPS]
            clips = chunk.repeat(2 if manifest.reading.pairs else 1)  # both sides of a pair have the same clip
            frame_counts = self.front_end.count(manifest.samples[clips], manifest.rates[clips], self.slowest).tolist()
            if special is None:
                records = [Tokens(np.zeros(frames, np.int32), np.ones(frames)) for frames in frame_counts]
            else:
                transcripts = [text for clip in chunk for text in manifest.texts(clip)]
                texts = tokenizer(transcripts, add_special_tokens=False, verbose=False).input_ids
                records = []
                for frames, text in zip(frame_counts, texts, strict=True):
                    ids = np.array([special.start] * (frames + 1) + text + [special.end], np.int32)
                    records.append(Tokens(ids, np.arange(len(ids)) > frames))
            extra = {"clips": clips, "hashes": manifest.hashes[clips]}
            writer.add(TokenDataset.of(records, manifest.origins[clips], DatasetStats(), **extra))
        return writer.metadata() | {"dropped": self.filter.dropped}
