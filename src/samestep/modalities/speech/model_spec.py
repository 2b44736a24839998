"""The language model with its speech layers: where their weights start, and how a checkpoint holds them."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.data.loader import Loader
from samestep.distributed import World, fill
from samestep.errors import InputError
from samestep.modalities import model_spec
from samestep.modalities.audio import layers
from samestep.modalities.audio.front_end import FrontEnd
from samestep.modalities.datasets import Datasets
from samestep.modalities.speech.collator import AudioCollator
from samestep.modalities.speech.export import STORED, Description, read_weights
from samestep.modalities.speech.skeleton import add_speech_layers
from samestep.models.network import Network
from samestep.models.structure import adopt_tables
from samestep.trainer.build import Assembly

log = logging.getLogger(__name__)


class Hearing(Assembly):
    def __init__(self, config: Config, workers: int) -> None:
        self.front_end = FrontEnd(config.data.audio)
        self.listener = AudioCollator(self.front_end.width, workers)

    def described(self, inputs: Datasets) -> Description | None:
        """If the run starts from a speech model."""
        spec = inputs.config.model
        found = Description.of(spec.name) if spec.name and spec.init == "pretrained" else None
        if found and (other := found.front_end.metadata.items() - self.front_end.metadata.items()):
            wanted = " ".join(f"data.audio.{key}={value}" for key, value in sorted(other))
            raise InputError(f"{spec.name} was trained on other frames; set {wanted}")
        return found

    def meta_model(self, inputs: Datasets, dtype: torch.dtype, *, training: bool) -> Any:
        model = inputs.architecture.meta_model(seed := inputs.config.seed)
        if dtype != torch.float32:
            adopt_tables(model, inputs.architecture.meta_model(seed, dtype))
        add_speech_layers(model, inputs.config, inputs.has_new_tokens, training=training)
        return model if training else model.requires_grad_(False)

    def load(self, held: Mapping[str, Tensor], inputs: Datasets, checkpoint: Checkpoint | None, world: World) -> None:
        language, speech = _apart(held)
        model_spec.load(language, inputs, checkpoint, world)
        entries = checkpoint.tensors.entries if checkpoint else {}
        stored = {STORED + name: tensor for name, tensor in speech.items() if STORED + name in entries}
        if checkpoint is not None:  # which may be that of a run with another objective, or on text
            checkpoint.tensors.load_into(stored)
        if len(stored) == len(speech):
            return
        described = self.described(inputs)
        given = ("projection",) if described and described.marks else ("projection", "labels") if described else ()
        shapes = {name: tensor.shape for name, tensor in speech.items() if name.startswith(given)}
        exported = read_weights(str(inputs.config.model.name), shapes) if shapes else {}
        for name, tensor in speech.items():
            if STORED + name not in stored:
                fresh = layers.initial_value(layers.PREFIX + name, tensor.shape, inputs.config.seed)
                fill(tensor, exported.get(name, fresh).float())
        projection = "that of model.name" if described else "new"
        if checkpoint is None or not stored:
            log.info(f"Speech: frames of {self.front_end.width} numbers; their projection is {projection}")

    def saved(self, held: Mapping[str, Tensor], inputs: Datasets) -> dict[str, Tensor]:
        language, speech = _apart(held)
        return model_spec.saved(language, inputs) | {STORED + name: tensor for name, tensor in speech.items()}

    def network(self, model: Any, longest_document: int) -> Network:
        return Network(model, longest_document, embedded=model.speech.projection.into)

    def connect(self, loader: Loader) -> None:
        loader.complete = self.listener.complete


def _apart(held: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    speech = {name.removeprefix(layers.PREFIX): t for name, t in held.items() if name.startswith(layers.PREFIX)}
    return {name: tensor for name, tensor in held.items() if not name.startswith(layers.PREFIX)}, speech
