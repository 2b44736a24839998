"""A config's language model on speech. See `modalities.base`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.distributed import World
from samestep.errors import InputError
from samestep.modalities.base import check_names
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.export import Description
from samestep.modalities.speech.transcripts import error_rates
from samestep.modalities.text import Language, LanguageRig, held_out
from samestep.optim.optimizer import Optimizer
from samestep.trainer import optimization
from samestep.trainer.build import assemble


class Speech(Language):
    inputs: SpeechDatasets

    def __init__(self, config: Config) -> None:
        self.config, self.inputs = config, SpeechDatasets(config)

    def prepare(self, *, training: bool) -> list[str]:
        config, inputs = self.config, self.inputs
        if config.layout.micro_batch_rows != "auto":
            raise InputError(
                "layout.micro_batch_rows is not for this model: layout.micro_batch_tokens sizes its passes"
            )
        if config.eval.prompts:
            raise InputError("eval.prompts is for a model of text; `samestep generate` transcribes a file")
        _ = inputs.architecture, (training or config.eval.train_rows) and inputs.train, inputs.eval
        _ = training and inputs.test
        check_names(config, list(inputs.eval))
        return list(inputs.eval)

    def save_files(self, folder: Path) -> None:
        super().save_files(folder)
        marks = SpecialTokens.of(self.tokenizer) if self.inputs.transcribed else None
        Description(self.inputs.assembly.front_end, marks).save(folder)

    def assemble(self, world: World, checkpoint: Checkpoint | None, *, training: bool) -> "_SpeechRig":
        return _SpeechRig(self, assemble(self.inputs, world, checkpoint, training=training), training)


class _SpeechRig(LanguageRig):
    _subject: Speech

    def optimizer(self) -> Optimizer:
        """Groups may name the speech layers."""
        inputs = self._subject.inputs
        whole = partial(inputs.assembly.meta_model, inputs, torch.float32, training=True)
        return optimization.optimizer_for(self._config, self._machine, whole)

    def evaluate(self, split: str, between: Callable[[], None]) -> Iterator[tuple[str, dict[str, float]]]:
        inputs = self._subject.inputs
        sets, max_rows = held_out(inputs, split)
        room = max(self._subject.room, inputs.longest_document)  # rotary embeddings take more than their positions
        for name, values in super().evaluate(split, between):
            if inputs.transcribed:
                values |= error_rates(self._machine, inputs, sets[name], max_rows, room, between)
            yield name, values
