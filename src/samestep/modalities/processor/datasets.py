"""The sets of a model that takes images or audio through its processor."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from samestep.config import Config, schema
from samestep.config.schema.audio import FRONT_END, Audio
from samestep.data.origins import Origins
from samestep.data.rows import RowRules
from samestep.data.source_files import SourceFiles
from samestep.data.splits import Split
from samestep.data.template import ChatTemplate
from samestep.errors import InputError
from samestep.modalities.audio import extra
from samestep.modalities.datasets import Datasets
from samestep.modalities.processor.dataset import AUDIO, MediaDataset, encode_chunk
from samestep.modalities.processor.encoding import MediaEncoder
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.types import Needs

WHEN = "with a model that takes images or audio through its processor"


class MediaDatasets(Datasets):
    model_class = ProcessorModelSpec
    model: ProcessorModelSpec

    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        super().__init__(config, needs)
        _check_data(config.data)
        self.encoded: list[MediaDataset] = []

    @property
    def chat_template(self) -> ChatTemplate:
        return self.media_encoder.text.template

    @cached_property
    def media_encoder(self) -> MediaEncoder:
        return MediaEncoder(self.model.processor, self.config.data.audio, self.seq_len, self.config.data.overlong)

    def _dataset(self, source: schema.Source, split: str) -> MediaDataset:
        key = repr((source, split))
        if isinstance(known := self._datasets.get(key), MediaDataset):
            return known
        dataset = self._datasets[key] = MediaDataset(self._files_of(source, split), self.media_encoder)
        self.encoded.append(dataset)
        if (dataset.kinds & AUDIO).any():
            extra.check_installed()
        return dataset

    def _origins(self, dataset: Any, source: SourceFiles, entries: np.ndarray) -> tuple[Origins, np.ndarray]:
        return Origins.of(dataset, source.reading, partial(encode_chunk, source, self.media_encoder)), entries

    def _rules(self, share: Split | None = None) -> RowRules:
        return replace(super()._rules(share), packing="none")


def _check_data(data: schema.Data) -> None:
    if data.packing not in ("auto", "none"):
        raise InputError(f"data.packing = {data.packing} is not possible {WHEN}, where a row is one record")
    if data.overlong == "split":
        raise InputError(f"data.overlong = split is not possible {WHEN}; use cut, drop or error")
    if any(data.stream if s.stream is None else s.stream for stage in data.training_stages for s in stage.train):
        raise InputError(f"data.stream is not possible {WHEN}; media files are read as they are needed in any case")
    for key in (key for key in FRONT_END if getattr(data.audio, key) != getattr(Audio(), key)):
        raise InputError(f"data.audio.{key} does not apply {WHEN}, which makes the features; see model.processor")
