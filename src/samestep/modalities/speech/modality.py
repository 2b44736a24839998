"""A causal language model on speech, with audio frames in place of some token embeddings."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from samestep.data.loader import Feed
from samestep.data.microbatch import BatchingConfig
from samestep.data.steps import StepRows
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.modalities.speech.collator import AudioCollator
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.export import Description
from samestep.modalities.speech.model_spec import SpeechModelSpec
from samestep.modalities.speech.transcripts import error_rates
from samestep.types import Generator

_MOST_THREADS = 8


class Speech(Modality):
    datasets_class = SpeechDatasets
    datasets: SpeechDatasets
    model: SpeechModelSpec

    def prepare(self, *, training: bool) -> list[str]:
        if self.config.layout.micro_batch_rows != "auto":
            raise InputError("layout.micro_batch_rows is not for this model; set layout.micro_batch_tokens")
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
        return error_rates(engine, self.datasets, self.evaluation_sets(split)[name], batching, between)

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        return Feed(steps, self._collator)

    @cached_property
    def _collator(self) -> AudioCollator:
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        threads = self.config.layout.loader_workers or max(1, min(_MOST_THREADS, cores))
        return AudioCollator(self.model.front_end.width, threads)
