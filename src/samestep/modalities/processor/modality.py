"""A model that takes images or audio through its processor, such as a vision-language model or Whisper."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.loader import Feed
from samestep.data.locations import File
from samestep.data.microbatch import BatchingConfig
from samestep.data.prompts import Asked, Prompt, TemplateUse
from samestep.data.readers.base import Reading
from samestep.data.steps import StepRows
from samestep.errors import InputError
from samestep.modalities.base import Modality, Question
from samestep.modalities.media_records import NAME_THE_COLUMN
from samestep.modalities.processor.collator import MediaCollator
from samestep.modalities.processor.dataset import AUDIO, IMAGE
from samestep.modalities.processor.datasets import WHEN, MediaDatasets
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.modalities.processor.prompts import ask, process_prompt, question_for, with_languages
from samestep.modalities.processor.sample import RandomMedia
from samestep.modalities.processor.transcripts import error_rates
from samestep.modalities.prompt_format import PromptFormat
from samestep.models.processor import Processor, followed_by_text
from samestep.types import Batch, GenerationRequest, Generator, MediaSample, Sampling

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS, _MICRO_BATCH_ROWS = 2048, 8


class Media(Modality):
    datasets_class = MediaDatasets
    datasets: MediaDatasets
    model: ProcessorModelSpec
    when = WHEN

    @property
    def trains_on_samples(self) -> bool:  # type: ignore[override]
        return not self.model.processor.is_whisper

    def prepare(self, *, training: bool) -> list[str]:
        sets = super().prepare(training=training)
        if training and not any(dataset.kinds.any() for dataset in self.datasets.encoded):
            log.warning(f"No record has an image or a clip, so only text is trained on; {NAME_THE_COLUMN}")
        self.set_metric_names = ("wer", "cer") * any((dataset.kinds & AUDIO).any() for dataset in self.datasets.encoded)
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

    def set_metrics(
        self, engine: Generator, split: str, name: str, batching: BatchingConfig, between: Callable[[], None]
    ) -> dict[str, float]:
        if (
            self.needs.pairs
            or self.needs.samples
            or not any((dataset.kinds & AUDIO).any() for dataset in self.datasets.encoded)
        ):
            return {}
        collator, sampling = self._collator(), self.sampling(self._configured_format)
        documents = (
            document for row in self.evaluation_sets(split)[name] for document in collator.describe([row], None)[0]
        )
        return error_rates(engine, self.datasets, collator, documents, sampling, between)

    def question(
        self, engine: Generator, prompt_format: PromptFormat, prompt: str, images: Sequence[str], audio: Sequence[str]
    ) -> Question:
        inputs = process_prompt(self.model.processor, prompt, images, audio, prompt_format.chat_template_kwargs)
        return question_for(engine, self.model, inputs)

    def completed_requests(self, engine: Generator, requests: list[GenerationRequest]) -> list[GenerationRequest]:
        return with_languages(engine, self.model, requests) if self.model.processor.is_whisper else requests

    def sampling(self, prompt_format: PromptFormat, **settings: Any) -> Sampling:
        architecture, processor = self.model.architecture, self.model.processor
        generation = architecture.generation or architecture.text
        eos = getattr(generation, "eos_token_id", None)
        stops = [self.model.stop_token, *(eos if isinstance(eos, list) else [eos])]

        def listed(key: str) -> frozenset[int]:
            return frozenset(
                token for token in getattr(generation, key, None) or () if token < architecture.text.vocab_size
            )

        return Sampling(
            stop_tokens=frozenset(token for token in stops if token is not None),
            suppressed=listed("suppress_tokens"),
            suppressed_first=listed("begin_suppress_tokens"),
            decode=lambda ids: processor.decode(ids).strip(),
            **settings,
        )

    def training_sampling(self, prompt_format: PromptFormat, **settings: Any) -> Sampling:
        """In training, the model would look for the image or the clip of a placeholder in an answer."""
        sampling, size = self.sampling(prompt_format, **settings), self.model.architecture.text.vocab_size
        placeholders = {token for token in self.model.processor.placeholders if token < size}
        return replace(sampling, suppressed=sampling.suppressed | placeholders)

    def continued(self, request: GenerationRequest, tokens: Sequence[int]) -> GenerationRequest:
        longer, inputs = super().continued(request, tokens), request.inputs
        if inputs is None:
            return longer
        return replace(longer, inputs=lambda: followed_by_text(dict(inputs()), len(request.prompt), len(tokens)))

    def with_media_of(self, prompts: Sequence[Prompt], batch: Batch, batching: BatchingConfig) -> Batch:
        return self._prompt_collator.with_media_of(prompts, batch, batching)

    @cached_property
    def _prompt_collator(self) -> MediaCollator:
        return self._collator()

    def _ask(self, file: File, record: Any, reading: Reading, needs_answer: bool, template: TemplateUse) -> Asked:
        return ask(self.datasets.media_encoder, file, record, reading, needs_answer, template)

    def _collator(self) -> MediaCollator:
        # A tokenizer keeps the padding that it was last asked for, so each loader thread needs a copy of its own.
        processor = Processor(copy.deepcopy(self.model.processor.inner))
        return MediaCollator(self.datasets.encoded, processor, self.config.data.audio, self.config.seed)

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        collator = self._collator()

        def described() -> Iterator[StepRows]:
            for step in steps():
                first = step.progress.rows - len(step.rows) if step.progress.step else None
                yield replace(step, rows=collator.describe(step.rows, first))

        return Feed(described, collator, by_rows=True, workers=self.config.layout.loader_workers)
