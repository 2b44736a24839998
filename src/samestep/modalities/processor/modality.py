"""See `modalities.base`."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.console import chose
from samestep.data.sampler import Sampler
from samestep.distributed import World
from samestep.errors import InputError
from samestep.metrics import AVERAGES
from samestep.modalities.base import check_names
from samestep.modalities.processor.collator import MediaFeeds
from samestep.modalities.processor.datasets import WHEN, MediaDatasets
from samestep.modalities.processor.loss import MediaLoss
from samestep.modalities.processor.records import NAME_THE_COLUMN
from samestep.modalities.prompt_format import PromptFormat
from samestep.modalities.text import data_fingerprint, model_fingerprint
from samestep.modalities.whole_rig import WholeRig, check_layout
from samestep.objectives.registry import for_evaluation, for_training
from samestep.types import Progress

log = logging.getLogger(__name__)


class Media:
    module = None

    def __init__(self, config: Config) -> None:
        self.config, self.inputs = config, MediaDatasets(config)

    def prepare(self, *, training: bool) -> list[str]:
        config, inputs = self.config, self.inputs
        if config.layout.recompute not in ("auto", "none", "full"):
            raise InputError(f"layout.recompute = {config.layout.recompute} is not possible {WHEN}; use full")
        check_layout(config, WHEN, also=("recompute",))
        _ = inputs.architecture, (training or config.eval.train_rows) and inputs.train, inputs.eval
        _ = training and inputs.test
        if training and not any(corpus.kinds.any() for corpus in inputs.corpora):
            log.warning(f"No record has an image or a clip, so only text is trained on; {NAME_THE_COLUMN}")
        check_names(config, list(inputs.eval))
        return list(inputs.eval)

    @property
    def tokenizer(self) -> Any:
        return self.inputs.tokenizer

    def fingerprints(self) -> dict[str, str]:
        return data_fingerprint(self.inputs) | model_fingerprint(self.inputs)

    def save_files(self, folder: Path) -> None:
        self.inputs.processor.save(folder)
        self.inputs.architecture.save(folder)
        PromptFormat(chat_template_kwargs=self.inputs.prompt_format.chat_template_kwargs).save(folder)

    def course(self, origin: Progress) -> Sampler:
        return self.inputs.train.taking_effect_at(origin)

    def assemble(self, world: World, checkpoint: Checkpoint | None, *, training: bool) -> "_Rig":
        return _Rig(self.inputs, world, checkpoint, training)


class _Rig(WholeRig):
    def __init__(self, inputs: MediaDatasets, world: World, checkpoint: Checkpoint | None, training: bool) -> None:
        config, architecture = inputs.config, inputs.architecture
        objective = for_training(config.objective, [source.name for source in inputs.train.sources] if training else [])
        feeds = MediaFeeds(inputs, world)
        chose({"layout.recompute": "none", "layout.compile": False})
        if config.layout.micro_batch_rows == config.layout.micro_batch_tokens:
            chose({"layout.micro_batch_rows": feeds.most_rows})
        super().__init__(inputs, None, lambda m: MediaLoss(m, objective, inputs), feeds, world, checkpoint, training)
        model: Any = self.module
        self._scoring = for_evaluation(config.objective)
        self.scorer = replace(self.engine, loss=MediaLoss(model, self._scoring, inputs))
        model.generation_config = architecture.generation or model.generation_config
        if training and config.layout.recompute == "full":
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        if training and getattr(architecture.text, "router_aux_loss_coef", None):
            log.warning(f"The experts get no balancing loss {WHEN}")

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"media": True}

    def evaluate(self, split: str, between: Callable[[], None]) -> Iterator[tuple[str, dict[str, float]]]:
        for name, values in super().evaluate(split, between):
            kept = {key: value for key, value in values.items() if key not in AVERAGES}
            yield name, kept | self._scoring.derive(values)
