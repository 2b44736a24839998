"""A causal language model on text, chats or token ids."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from samestep.checkpoint.store import Checkpoint
from samestep.data.template import single_tokens
from samestep.errors import InputError, brief, some
from samestep.modalities.base import Modality
from samestep.modalities.prompt_format import PromptFormat
from samestep.types import Generator

log = logging.getLogger(__name__)


class TextModality(Modality):
    trains_on_samples = True
    _trains = False

    def prepare(self, *, training: bool) -> list[str]:
        self._check_layout_keys()
        datasets, sets, tokenizer = self.datasets, super().prepare(training=training), self.model.tokenizer
        self._trains, self.example_prompt = training, None if tokenizer is None else '"Hello"'
        self._prompts(datasets.prompt_format if training else self._configured_format)
        if training and (several := [stop for stop in datasets.stops if not single_tokens(tokenizer, [stop])]):
            log.warning(
                f"The chat template ends an answer with {some(map(repr, several))}, which is not one token of the "
                "tokenizer. samestep generate stops there; any other program must be given it as a stop string"
            )
        return sets

    def save_assets(self, folder: Path) -> None:
        super().save_assets(folder)
        self.model.architecture.stopping_at(single_tokens(self.model.tokenizer, self.datasets.stops)).save(folder)
        self.datasets.prompt_format.save(folder)

    def samples(self, engine: Generator, checkpoint: Checkpoint | None, between: Callable[[], None]) -> list[str]:
        settings, prompt_format, room = self.config.eval, self.prompt_format(checkpoint), self.datasets.max_positions
        requests = [
            replace(self.request(ids), row=row, max_new_tokens=min(settings.sample_tokens, room - len(ids)))
            for row, ids in enumerate(self._prompts(prompt_format))
        ]
        sampling = self.sampling(prompt_format, temperature=settings.temperature)
        return [sampling.text(completion) for (completion,) in engine.generate(requests, sampling, between)]

    def prompt_format(self, checkpoint: Checkpoint | None) -> PromptFormat:
        """An evaluation outside a run reads no training data, so it takes the format that is stored with the model."""
        return self.datasets.prompt_format if self._trains else super().prompt_format(checkpoint)

    def _check_layout_keys(self) -> None:
        if self.config.layout.micro_batch_rows != "auto" or self.config.layout.loader_workers:
            raise InputError(
                "layout.micro_batch_rows and layout.loader_workers are for a model, a loss or a collate of your own; "
                "here, layout.micro_batch_tokens sets the size of micro-batches"
            )
        if self.config.eval.micro_batch_rows:
            raise InputError(f"eval.micro_batch_rows does not apply {self.when}; set eval.micro_batch_tokens")

    def _prompts(self, prompt_format: PromptFormat) -> list[list[int]]:
        texts, tokenizer, room = self.config.eval.prompts, self.model.tokenizer, self.datasets.max_positions
        if texts and tokenizer is None:
            raise InputError("eval.prompts needs a tokenizer; set model.tokenizer")
        prompts = [prompt_format.prompt_ids(tokenizer, text) for text in texts]
        for text, ids in zip(texts, prompts, strict=True):
            if len(ids) >= room:
                raise InputError(f"eval.prompts: {brief(text)} has {len(ids)} tokens, and a row has room for {room}")
        return prompts
