"""The sets of a model that takes images or audio through its processor."""

from dataclasses import replace
from functools import cached_property

from samestep.config import Config, schema
from samestep.config.schema.audio import FRONT_END, Audio
from samestep.data.rows import RowRules
from samestep.data.splits import Split
from samestep.errors import InputError
from samestep.modalities.audio import extra
from samestep.modalities.datasets import Datasets
from samestep.modalities.processor.dataset import AUDIO, MediaDataset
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
        self.corpora: list[MediaDataset] = []

    @cached_property
    def _media_encoder(self) -> MediaEncoder:
        return MediaEncoder(self.model.processor, self.config.data.audio, self.seq_len, self.config.data.overlong)

    def _corpus(self, source: schema.Source, split: str) -> MediaDataset:
        key = repr((source, split))
        if key not in self._corpora:
            self.corpora.append(MediaDataset(self._files_of(source, split), self._media_encoder))
            self._corpora[key] = self.corpora[-1]
            if (self.corpora[-1].kinds & AUDIO).any():
                extra.check_installed()
        return next(corpus for corpus in self.corpora if corpus is self._corpora[key])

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
