"""A config's manifests as rows. See `modalities.datasets`."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from samestep.config import Config, schema
from samestep.data.cached_dataset import CachedDataset
from samestep.data.origins import Origins
from samestep.data.rows import RowRules, Rows
from samestep.data.selection import Counts
from samestep.data.source_files import SourceFiles
from samestep.data.sources import Source
from samestep.data.splits import Split
from samestep.errors import InputError, some
from samestep.modalities.audio.extra import check_installed
from samestep.modalities.datasets import Datasets
from samestep.modalities.speech.dataset import SpeechDataset
from samestep.modalities.speech.manifest import Manifest
from samestep.modalities.speech.model_spec import SpeechModelSpec
from samestep.modalities.speech.rows import AugmentedSource, UtteranceRows
from samestep.schedule import derive_seed
from samestep.types import Needs

log = logging.getLogger(__name__)


class SpeechDatasets(Datasets):
    model_class = SpeechModelSpec
    model: SpeechModelSpec

    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        super().__init__(config, needs)
        self.transcribed = self.needs.labels == "tokens"
        data = config.data
        if data.packing == "concat":
            raise InputError("data.packing = concat would cut clips anywhere; set it to whole or none")
        if data.overlong == "split" and self.transcribed:
            raise InputError(
                "data.overlong = split would separate a transcript from its audio; set it to cut, drop or error"
            )
        check_installed()

    def _dataset(self, source: schema.Source, split: str) -> SpeechDataset:
        key = repr((source, split))
        if isinstance(known := self._datasets.get(key), SpeechDataset):
            return known
        source_files, front_end = self._files_of(source, split), self.model.front_end
        if source_files.reading.stream and split == "train":
            raise InputError("audio cannot be streamed, as its clips are checked and measured first; leave out stream")
        if source_files.reading.train_on == "all":
            raise InputError("data.train_on = all is for text; a recognizer is trained on its transcripts")
        _ = self.model.pretrained  # refuses mismatched features before the slow decoding starts
        manifest = Manifest(source_files.files, source_files.reading, self.transcribed, front_end.settings.max_seconds)
        slowest = min(1.0, *front_end.settings.speeds) if split == "train" else 1.0
        dataset = self._datasets[key] = SpeechDataset(
            manifest, front_end, slowest, self.encoder if self.transcribed else None
        )
        if dataset.filter.dropped:
            message = f"{some(map(str, source_files.files))}: of {len(manifest.hashes):,} clips, {dataset.filter}"
            if not len(dataset.lengths):
                raise InputError(message)
            log.warning(message)
        return dataset

    def _origins(self, dataset: Any, source: SourceFiles, entries: np.ndarray) -> tuple[Origins, np.ndarray]:
        manifest = dataset.manifest  # It still lists the clips that were dropped for their length.
        per_record = None if manifest.stats.skipped else 1
        origins = Origins(source.files, source.reading, manifest.origins, per_record, manifest.encode_chunk)
        return origins, dataset.clips[entries]

    def _rules(self, share: Split | None = None) -> RowRules:
        packing = "none" if self.config.data.packing == "auto" else self.config.data.packing
        return replace(super()._rules(share), packing=packing)

    def _rows(self, dataset: CachedDataset, rules: RowRules) -> Rows:
        return UtteranceRows(dataset, rules)

    def _source(self, number: int, name: str, spec: schema.Source) -> Source:
        dataset, seed = self._dataset(spec, "train"), derive_seed(self.config.seed, "source", number)
        rules = self._rules(self._share(self._share_of("eval") + self._share_of("test"), 1))
        source = AugmentedSource(name, dataset, rules, seed, self.config.data.shuffle)
        self._admit(name, [source.rows])
        filtered = dataset.filter.dropped.total()
        source.rows.counts += Counts(records=filtered, dropped=filtered)
        return source
