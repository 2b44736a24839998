"""A manifest as a store of tokens, with a place for each frame. Its arrays are those of `data.corpus`."""

import hashlib
import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.cache import cached, mapped
from samestep.data.cached_dataset import CachedDataset
from samestep.data.encoder import Encoder
from samestep.data.token_dataset import TokenDataset
from samestep.errors import InputError
from samestep.modalities.audio.filters import LengthFilter
from samestep.modalities.audio.front_end import FrontEnd
from samestep.modalities.speech.manifest import Manifest

_FORMAT, _CHUNK_CLIPS = 1, 1024
_ARRAYS = {"tokens": np.int32, "weights": np.float32, "lengths": np.int64, "clips": np.int64, "hashes": np.uint64}


@dataclass(frozen=True)
class SpecialTokens:
    """The tokens around a transcript. The first also holds the frames' places."""

    start: int
    end: int

    @classmethod
    def of(cls, tokenizer: Any | None) -> "SpecialTokens":
        if tokenizer is None or tokenizer.eos_token_id is None:
            raise InputError("transcripts need a tokenizer with an end token; set model.tokenizer to one, or to bytes")
        end = tokenizer.eos_token_id
        return cls(end if tokenizer.bos_token_id is None else tokenizer.bos_token_id, end)


class SpeechDataset(CachedDataset):
    """Each record has room for its frames at the `slowest` speed. Without an `encoder` it has no transcript."""

    def __init__(self, manifest: Manifest, front_end: FrontEnd, slowest: float, encoder: Encoder | None) -> None:
        self.manifest, self.front_end, self.slowest = manifest, front_end, slowest
        self.marks = None if encoder is None else SpecialTokens.of(encoder.tokenizer)
        self.filter = LengthFilter(settings := front_end.settings)
        words = encoder and self.marks and [encoder.fingerprint, astuple(self.marks)]
        key = [_FORMAT, manifest.name, front_end.metadata, slowest, settings.min_seconds, settings.max_seconds, words]
        folder = cached("audio-tokens", key, lambda to: self._write(to, encoder and encoder.tokenizer))
        metadata = json.loads((folder / "facts.json").read_text())
        arrays = {name: mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()}
        self.clips, self.hashes = arrays["clips"], arrays["hashes"]  # each record's number in the manifest, and hash
        self.fingerprint, self.filter.dropped = metadata["fingerprint"], Counter(metadata["dropped"])
        stats, table, lengths = manifest.stats(), manifest.table, arrays["lengths"]
        stats.largest_id = metadata["largest_id"]
        origins = np.stack([table.file[self.clips], table.line[self.clips]], axis=1)
        TokenDataset.__init__(self, arrays["tokens"], arrays["weights"], lengths, origins, stats, manifest.files)
        self.starts = lengths.cumsum() - lengths
        self.file_ends = np.bincount(origins[:, 0], lengths, len(self.files)).cumsum().astype(int).tolist()

    def _write(self, folder: Path, tokenizer: Any) -> None:
        table, marks, largest = self.manifest.table, self.marks, (-1, 0, 0)
        digests = {name: hashlib.sha256() for name in ("tokens", "lengths", "hashes")}
        with ExitStack() as stack:
            streams = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}

            def append(**arrays: Any) -> None:
                for name, values in arrays.items():
                    streams[name].write(content := np.asarray(values, _ARRAYS[name]).tobytes())
                    if name in digests:
                        digests[name].update(content)

            for first in range(0, len(table.file), _CHUNK_CLIPS):
                chunk = range(first, min(first + _CHUNK_CLIPS, len(table.file)))
                if not (kept := [at for at in chunk if self.filter.keeps(table.samples[at] / table.rate[at])]):
                    continue
                counts = self.front_end.count(table.samples[kept], table.rate[kept], self.slowest).tolist()
                append(clips=kept, hashes=self.manifest.hashes[kept])
                if marks is None:
                    append(tokens=np.zeros(sum(counts)), weights=np.ones(sum(counts)), lengths=counts)
                    continue
                texts = tokenizer([*map(self.manifest.text, kept)], add_special_tokens=False, verbose=False).input_ids
                for at, frames, text in zip(kept, counts, texts, strict=True):
                    ids = [marks.start] * (frames + 1) + text + [marks.end]
                    append(tokens=ids, weights=np.arange(len(ids)) > frames, lengths=[len(ids)])
                    if max(ids) > largest[0]:
                        largest = max(ids), int(table.file[at]), int(table.line[at])
        fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest()
        metadata = {"fingerprint": fingerprint, "dropped": self.filter.dropped, "largest_id": largest}
        (folder / "facts.json").write_text(json.dumps(metadata))
