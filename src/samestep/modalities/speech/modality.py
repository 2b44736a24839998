"""A causal language model on speech, with audio frames in place of some token embeddings."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.formats import to_example
from samestep.data.loader import Feed
from samestep.data.locations import File
from samestep.data.microbatch import BatchingConfig
from samestep.data.prompts import TRANSCRIPT_FORMATS, Asked, TemplateUse
from samestep.data.readers.base import Reading
from samestep.data.steps import StepRows
from samestep.errors import InputError
from samestep.modalities.audio.clips import read_clip
from samestep.modalities.base import Modality, Question
from samestep.modalities.media_records import ExtractedMedia
from samestep.modalities.prompt_format import PromptFormat
from samestep.modalities.speech.collator import AudioCollator
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.export import Description
from samestep.modalities.speech.model_spec import SpeechModelSpec
from samestep.modalities.speech.transcripts import error_rates, prompt_inputs
from samestep.types import GenerationRequest, Generator, Sampling

_MOST_THREADS = 8


class Speech(Modality):
    datasets_class = SpeechDatasets
    datasets: SpeechDatasets
    model: SpeechModelSpec
    set_metric_names = ("wer", "cer")
    foreign_generation_keys = frozenset({"repetition_penalty", "no_repeat_ngram_size", "num_beams"})

    def prepare(self, *, training: bool) -> list[str]:
        if self.config.layout.micro_batch_rows != "auto":
            raise InputError("layout.micro_batch_rows is not for this model; set layout.micro_batch_tokens")
        if self.config.eval.micro_batch_rows:
            raise InputError("eval.micro_batch_rows is not for this model; set eval.micro_batch_tokens")
        if self.config.eval.prompts:
            raise InputError("eval.prompts is for a model of text; `samestep generate` transcribes a file")
        self.example_prompt = "recording.wav" if self.datasets.transcribed else None
        return super().prepare(training=training)

    def save_assets(self, folder: Path) -> None:
        super().save_assets(folder)
        self.datasets.prompt_format.save(folder)
        tokens = SpecialTokens.of(self.model.tokenizer) if self.datasets.transcribed else None
        Description(self.model.front_end, tokens).save(folder)

    def set_metrics(
        self, engine: Generator, split: str, name: str, batching: BatchingConfig, between: Callable[[], None]
    ) -> dict[str, float]:
        if not self.datasets.transcribed or self.needs.pairs:
            return {}
        sampling = self.sampling(self._configured_format)
        return error_rates(engine, self.datasets, self.evaluation_sets(split)[name], sampling, batching, between)

    def question(
        self, engine: Generator, prompt_format: PromptFormat, prompt: str, images: Sequence[str], audio: Sequence[str]
    ) -> Question:
        if images or audio:
            raise InputError("this model has no processor for images or audio; give the audio file as the PROMPT")
        frames, _ = self.model.front_end.frames(read_clip(prompt))
        if (positions := self.model.architecture.positions) and len(frames) + 2 > positions:
            raise InputError(f"{prompt} makes {len(frames)} frames, and the model has {positions} positions; split it")
        ids = [SpecialTokens.of(self.model.tokenizer).start] * (len(frames) + 1)
        return Question(GenerationRequest(ids, inputs=lambda: prompt_inputs(frames)), is_audio=True)

    def sampling(self, prompt_format: PromptFormat, **settings: Any) -> Sampling:
        tokenizer: Any = self.model.tokenizer
        decode = partial(tokenizer.decode, skip_special_tokens=True)
        return Sampling(stop_tokens=frozenset({SpecialTokens.of(tokenizer).end}), decode=decode, **settings)

    def _ask(self, file: File, record: Any, reading: Reading, needs_answer: bool, template: TemplateUse) -> Asked:
        extracted, front_end = ExtractedMedia.of(record, reading.columns), self.model.front_end
        if len(media := extracted.listed.get("audio", [])) != 1:
            raise BadRecord("this model transcribes records of one clip; name its column in data.columns.audio")
        transcript: Any = to_example(extracted.rest, extracted.columns, TRANSCRIPT_FORMATS)[0]
        clip = media[0].clip(file)
        ids = [SpecialTokens.of(self.model.tokenizer).start] * (int(front_end.count(clip.count, clip.rate)) + 1)
        request = GenerationRequest(ids, inputs=lambda: prompt_inputs(front_end.frames(clip)[0]))
        return Asked(request, "", transcript.text if needs_answer else None, is_audio=True)

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        return Feed(steps, self._collator)

    @cached_property
    def _collator(self) -> AudioCollator:
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        threads = self.config.layout.loader_workers or max(1, min(_MOST_THREADS, cores))
        return AudioCollator(self.model.front_end.width, threads)
