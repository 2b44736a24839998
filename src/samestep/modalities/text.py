"""A config's language model and data. See `modalities.base`."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.data.sampler import Sampler
from samestep.data.template import single_tokens
from samestep.distributed import World
from samestep.engine.decoding import Decoding, decode
from samestep.errors import InputError, brief, some
from samestep.metrics import MetricSums
from samestep.modalities.base import TRAIN_SAMPLE, check_names
from samestep.modalities.datasets import Datasets
from samestep.modalities.prompt_format import PromptFormat, until_stop
from samestep.objectives.registry import for_evaluation, for_training
from samestep.optim.optimizer import Optimizer
from samestep.trainer import optimization
from samestep.trainer.build import Machine, assemble
from samestep.types import Progress, StepData

log = logging.getLogger(__name__)


class Language:
    module = None
    prompt_format = PromptFormat()

    def __init__(self, config: Config) -> None:
        self.config, self.inputs = config, Datasets(config)

    def prepare(self, *, training: bool) -> list[str]:
        config, inputs = self.config, self.inputs
        if config.layout.micro_batch_rows != "auto" or config.layout.loader_workers:
            raise InputError(
                "layout.micro_batch_rows and layout.loader_workers are for a model, a loss or a collate of your own; "
                "here, layout.micro_batch_tokens sizes the passes"
            )
        _ = inputs.architecture, (training or config.eval.train_rows) and inputs.train, inputs.eval
        _ = training and inputs.test
        own = PromptFormat(chat_template_kwargs=config.data.chat_template_kwargs)
        self.prompt_format = inputs.prompt_format if training else own
        self.prompts()
        if training and (spelled := [stop for stop in inputs.stops if not single_tokens(self.tokenizer, [stop])]):
            log.warning(
                f"The chat template ends an answer with {some(map(repr, spelled))}, which is not one token of the "
                "tokenizer. samestep generate stops there; any other program must be given it as a stop string"
            )
        check_names(config, list(inputs.eval))
        return list(inputs.eval)

    @property
    def tokenizer(self) -> Any | None:
        return self.inputs.tokenizer

    def prompts(self) -> list[list[int]]:
        texts, room = self.config.eval.prompts, self.room
        if texts and self.tokenizer is None:
            raise InputError("eval.prompts needs a tokenizer; set model.tokenizer")
        prompts = [self.prompt_format.prompt_ids(self.tokenizer, text) for text in texts]
        for text, ids in zip(texts, prompts, strict=True):
            if len(ids) >= room:
                raise InputError(f"eval.prompts: {brief(text)} has {len(ids)} tokens, and a row has room for {room}")
        return prompts

    @property
    def room(self) -> int:
        return min(self.inputs.seq_len, self.inputs.architecture.positions or self.inputs.seq_len)

    def fingerprints(self) -> dict[str, str]:
        return data_fingerprint(self.inputs) | model_fingerprint(self.inputs)

    def save_files(self, folder: Path) -> None:
        self.inputs.architecture.stopping_at(single_tokens(self.tokenizer, self.inputs.stops)).save(folder)
        self.inputs.prompt_format.save(folder)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def use_form_of(self, checkpoint: Checkpoint | None, training: bool) -> None:
        """An evaluation by itself reads no training data, so it takes the form of its prompts from the model."""
        if not training and self.config.eval.prompts:
            stored = PromptFormat.load(str(checkpoint.model_files.absolute() if checkpoint else self.config.model.name))
            self.prompt_format = self.prompt_format if stored == PromptFormat() else stored

    def course(self, origin: Progress) -> Sampler:
        return self.inputs.train.taking_effect_at(origin)

    def assemble(self, world: World, checkpoint: Checkpoint | None, *, training: bool) -> "LanguageRig":
        self.use_form_of(checkpoint, training)
        return LanguageRig(self, assemble(self.inputs, world, checkpoint, training=training), training)


def data_fingerprint(inputs: Datasets) -> dict[str, str]:
    plan = inputs.train
    stages = (" ".join(plan.sources[member].fingerprint[:16] for member in stage.members) for stage in plan.stages)
    return {"data.train (its tokens, after the tokenizer and template)": " | ".join(stages)}


def model_fingerprint(inputs: Datasets) -> dict[str, str]:
    return {"model.name (its config.json)": inputs.architecture.fingerprint[:16]}


def held_out(inputs: Datasets, split: str) -> tuple[dict[str, Any], int | None]:
    """The sets, and the most rows to take of each. Of a stream, the training sample is from its first block."""
    settings = inputs.config.eval
    if split == "train":
        return {TRAIN_SAMPLE: [source.rows for source in inputs.train.sources]}, settings.train_rows
    return (inputs.eval, settings.max_rows) if split == "eval" else (inputs.test, None)


class LanguageRig:
    def __init__(self, subject: Language, machine: Machine, training: bool) -> None:
        self._subject, self._config, inputs = subject, subject.config, subject.inputs
        self._machine, self.precision, self.flops = machine, machine.precision, machine.cost.flops
        names = [source.name for source in inputs.train.sources] if training else []
        self._objective = for_training(self._config.objective, names)

    def metadata(self) -> dict[str, Any]:
        return {"layout": asdict(self._machine.layout), "circumstances": self._machine.circumstances}

    def tensors(self) -> dict[str, Tensor]:
        return self._machine.tensors()

    def optimizer(self) -> Optimizer:
        return optimization.optimizer_for(self._config, self._machine)

    def steps(self, course: Sampler, start: Progress) -> Generator[StepData]:
        return self._machine.loader.training(course, start)

    def train(self, data: StepData, optimizer: Optimizer, step: int, lr: float) -> MetricSums:
        return self._machine.engine.train(data, self._objective, optimizer, step, lr)

    def evaluate(self, split: str, between: Callable[[], None]) -> Iterator[tuple[str, dict[str, float]]]:
        def announced(steps: Iterator[StepData]) -> Iterator[StepData]:
            for data in steps:
                between()
                yield data

        sets, max_rows = held_out(self._subject.inputs, split)
        for name, rows in sets.items():
            with closing(self._machine.loader.evaluation(rows, max_rows)) as steps:
                values = self._machine.engine.evaluate(announced(steps), for_evaluation(self._config.objective))
            yield name, values

    def samples(self, between: Callable[[], None]) -> list[str]:
        subject, settings, network = self._subject, self._config.eval, self._machine.network
        tokenizer: Any = subject.tokenizer
        ends = getattr(subject.inputs.architecture.generation, "eos_token_id", None)
        texts = subject.prompt_format.stops(tokenizer)
        stops = {
            tokenizer.eos_token_id,
            *single_tokens(tokenizer, texts),
            *(ends if isinstance(ends, list) else [ends]),
        }
        how = Decoding(settings.sample_tokens, subject.room, settings.temperature, stops)
        longest, network.longest_document = network.longest_document, max(network.longest_document, subject.room)
        try:
            found = decode(self._machine.engine, self._machine.loader, subject.prompts(), how, between)
        finally:
            network.longest_document = longest
        return [until_stop(tokenizer.decode(ids, skip_special_tokens=True), texts) for ids in found]
