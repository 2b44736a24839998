"""A run with a user's module, data or loss. See `modalities.base`."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.data.items import Items
from samestep.data.nested import collate_items
from samestep.distributed import World
from samestep.errors import InputError
from samestep.modalities.base import Course, check_names
from samestep.modalities.datasets import Datasets
from samestep.modalities.feeds import Feeds, ItemCourse
from samestep.modalities.text import data_fingerprint, model_fingerprint
from samestep.modalities.whole_rig import WholeRig, check_layout
from samestep.models import custom_adapter, custom_model
from samestep.models.cost import cost_if_known
from samestep.objectives.custom import OwnLoss
from samestep.types import Progress

_WHEN = "with a model, a loss, a collate or a dataset of your own"


@dataclass(frozen=True)
class UserComponents:
    """What a Trainer was given beside its config."""

    model: nn.Module | None = None
    train: Items | None = None
    sets: dict[str, Items] = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    count: Callable[[Any], Any] | None = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None


class Own:
    def __init__(self, config: Config, parts: UserComponents) -> None:
        self.config, self.parts, self.module, self.inputs = config, parts, parts.model, Datasets(config)

    def prepare(self, *, training: bool) -> list[str]:
        config, parts, inputs = self.config, self.parts, self.inputs
        _check_config(config, parts)
        if training or config.eval.train_rows:
            _ = self.course(Progress()).timeline.total_steps
        if parts.model is None:
            _ = inputs.architecture
        names = list(parts.sets or inputs.eval)
        _ = training and inputs.test
        check_names(config, names)
        return names

    @property
    def tokenizer(self) -> Any | None:
        return self.inputs.tokenizer

    def fingerprints(self) -> dict[str, str]:
        found = (
            {"train_data (its size)": str(train.size)} if (train := self.parts.train) else data_fingerprint(self.inputs)
        )
        if self.module is None:
            return found | model_fingerprint(self.inputs)
        shapes = repr([(name, tuple(weight.shape)) for name, weight in self.module.named_parameters()])
        return found | {"model (its parameters' names and shapes)": hashlib.sha256(shapes.encode()).hexdigest()[:16]}

    def save_files(self, folder: Path) -> None:
        if self.module is None:
            self.inputs.architecture.save(folder)
        elif custom_adapter.is_adapted(self.module):
            custom_adapter.save_files(self.module, folder)
        else:
            custom_model.save_files(self.module, folder)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def course(self, origin: Progress) -> Course:
        if self.parts.train is None:
            return self.inputs.train.taking_effect_at(origin)
        return ItemCourse(self.config, self.parts.train, origin)

    def assemble(self, world: World, checkpoint: Checkpoint | None, *, training: bool) -> WholeRig:
        def loss(module: nn.Module) -> OwnLoss:
            return OwnLoss(module, parts.loss, parts.count, parts.metrics)

        parts = self.parts
        feeds = Feeds(self.inputs, parts.train, parts.sets, parts.collate or collate_items, world)
        rig = WholeRig(self.inputs, parts.model, loss, feeds, world, checkpoint, training)
        rig.cost = cost_if_known(rig.module) if parts.loss is None else None
        return rig


def _check_config(config: Config, parts: UserComponents) -> None:
    """No key is ignored."""
    check_layout(config, _WHEN)
    asked = {
        "the objective section": config.objective != schema.Objective(),
        "model.lora": parts.model is not None and config.model.lora,
        "model.overrides": parts.model is not None and config.model.overrides,
        "layout.micro_batch_tokens": parts.train and config.layout.micro_batch_tokens != "auto",
        "data.max_records": parts.train and config.data.max_records,
        "checkpoint.after = file": parts.train and "file" in config.checkpoint.after,
    }
    for key in (key for key, given in asked.items() if given):
        raise InputError(f"{key} does not apply {_WHEN}; leave it out")
    if parts.collate and not (parts.train or parts.sets):
        raise InputError("collate is for the items of train_data and eval_data, and neither is given")
    if parts.train and parts.train.once and config.eval.train_rows:
        raise InputError("train_data can be read only once, so eval.train_rows cannot take a sample of it")
    if parts.train and any(isinstance(share, float) for share in (config.data.eval, config.data.test)):
        raise InputError("a share cannot be taken from train_data; split it yourself, and give eval_data")
