"""A model that takes images or audio through its processor, such as a vision-language model or Whisper."""

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.loader import Feed
from samestep.data.steps import StepRows
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.modalities.media_records import NAME_THE_COLUMN
from samestep.modalities.processor.collator import MediaCollator
from samestep.modalities.processor.dataset import AUDIO, IMAGE
from samestep.modalities.processor.datasets import WHEN, MediaDatasets
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.modalities.processor.sample import RandomMedia
from samestep.modalities.processor.transcripts import error_counts
from samestep.modalities.prompt_format import PromptFormat
from samestep.models.processor import Processor
from samestep.types import MediaSample, Metrics

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS, _MICRO_BATCH_ROWS = 2048, 8


class Media(Modality):
    datasets_class = MediaDatasets
    datasets: MediaDatasets
    model: ProcessorModelSpec
    when = WHEN

    def prepare(self, *, training: bool) -> list[str]:
        sets = super().prepare(training=training)
        if training and not any(dataset.kinds.any() for dataset in self.datasets.encoded):
            log.warning(f"No record has an image or a clip, so only text is trained on; {NAME_THE_COLUMN}")
        return sets

    def save_assets(self, folder: Path) -> None:
        self.model.processor.save(folder)
        self.model.architecture.save(folder)
        PromptFormat(chat_template_kwargs=self.datasets.prompt_format.chat_template_kwargs).save(folder)

    def micro_batch_limits(self) -> tuple[int, int | None]:
        """Those of runs that began before these models were planned. With one key set, the other has no default."""
        tokens, rows = self.config.layout.micro_batch_tokens, self.config.layout.micro_batch_rows
        if tokens != "auto":
            return tokens, None if rows == "auto" else rows
        if rows != "auto":
            return rows * self.datasets.seq_len * (1 + self.needs.pairs), rows
        return _MICRO_BATCH_TOKENS, _MICRO_BATCH_ROWS

    def media_sample(self, side: int) -> MediaSample | None:
        """With the kinds of media that the data has. Without any data, the model is loaded to generate."""
        processor, encoded = self.model.processor, self.datasets.encoded
        if processor.is_whisper or processor.is_text_only:
            return None
        kinds = [
            kind
            for kind, flag in (("image", IMAGE), ("audio", AUDIO))
            if (any((dataset.kinds & flag).any() for dataset in encoded) if encoded else processor.takes(kind))
        ]
        sample = RandomMedia(processor, kinds, side)
        try:
            return sample if kinds and processor.tokenizer.chat_template and len(sample.ids) else None
        except BadRecord as error:
            raise InputError(f"for a question about an {kinds[0]} file, {error}") from None

    def batch_metrics(self, module: Any, batch: Any) -> Metrics:
        has_audio = any((dataset.kinds & AUDIO).any() for dataset in self.datasets.encoded)
        return (
            error_counts(module, batch, self.model, self.datasets.seq_len) if has_audio and not self.needs.pairs else {}
        )

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        # A tokenizer keeps the padding that it was last asked for, so each loader thread needs a copy of its own.
        processor = Processor(copy.deepcopy(self.model.processor.inner))
        collator = MediaCollator(self.datasets.encoded, processor, self.config.data.audio, self.config.seed)

        def described() -> Iterator[StepRows]:
            for step in steps():
                first = step.progress.rows - len(step.rows) if step.progress.step else None
                yield replace(step, rows=collator.describe(step.rows, first))

        return Feed(described, collator, by_rows=True, workers=self.config.layout.loader_workers)
