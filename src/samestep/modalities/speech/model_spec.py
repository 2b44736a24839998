"""The language model with its speech layers: where their weights start, and how a checkpoint holds them."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.data.locations import File
from samestep.data.snapshot import sha256_of
from samestep.distributed import World, fill
from samestep.errors import InputError
from samestep.modalities.audio import layers
from samestep.modalities.audio.front_end import FrontEnd
from samestep.modalities.model_spec import ModelSpec
from samestep.modalities.speech.export import STORED, WEIGHTS_FILE, Description, read_weights
from samestep.models.hub import find_file
from samestep.models.network import Network
from samestep.models.trainable import choose_trainable
from samestep.types import Batch, Needs

log = logging.getLogger(__name__)


class SpeechModelSpec(ModelSpec):
    @cached_property
    def front_end(self) -> FrontEnd:
        return FrontEnd(self.config.data.audio)

    @cached_property
    def pretrained(self) -> Description | None:
        """The description of the speech model that the run starts from, or None if it starts from a text model."""
        spec = self.config.model
        description = Description.of(spec.source.named) if spec.name and spec.init == "pretrained" else None
        if description and (other := description.front_end.metadata.items() - self.front_end.metadata.items()):
            wanted = " ".join(f"data.audio.{key}={value}" for key, value in sorted(other))
            raise InputError(f"{spec.name} was trained on other frames; set {wanted}")
        return description

    def network(self, model: Any, longest_document: int, device: torch.device, dtype: torch.dtype) -> Network:
        return Network(model, longest_document, embedded=model.speech.projection.into)

    def plain_forward(self, model: Any, batch: Batch, **options: Any) -> Any:
        embedding = model.get_input_embeddings()
        with embedding.register_forward_hook(lambda module, ids, output: model.speech.projection.into(output, batch)):
            return super().plain_forward(model, batch, **options)

    def load(self, tensors: Mapping[str, Tensor], checkpoint: Checkpoint | None, world: World) -> None:
        language, speech = _separate(tensors)
        super().load(language, checkpoint, world)
        entries = checkpoint.tensors.entries if checkpoint else {}
        stored = {STORED + name: tensor for name, tensor in speech.items() if STORED + name in entries}
        if checkpoint is not None:  # which may be from a run with another objective, or on text
            checkpoint.tensors.load_into(stored)
        if len(stored) == len(speech):
            return
        base = self.pretrained
        in_base = ("projection",) if base and base.special_tokens else ("projection", "labels") if base else ()
        shapes = {name: tensor.shape for name, tensor in speech.items() if name.startswith(in_base)}
        exported = read_weights(self.config.model.source.named, shapes) if shapes else {}
        for name, tensor in speech.items():
            if STORED + name not in stored:
                initial = layers.initial_value(layers.PREFIX + name, tensor.shape, self.config.seed)
                fill(tensor, exported.get(name, initial).float())
        if checkpoint is None or not stored:
            projection = "that of model.name" if base else "new"
            log.info(f"Speech: frames of {self.front_end.width} numbers; their projection is {projection}")

    def added_weights_id(self) -> str:
        file = find_file(self.config.model.source.named, WEIGHTS_FILE) if self.pretrained else None
        speech = f"-{sha256_of(File(str(file)))[:16]}" if file else f"-seed-{self.config.seed}"
        return super().added_weights_id() + speech

    def state_dict(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        language, speech = _separate(tensors)
        return super().state_dict(language) | {STORED + name: tensor for name, tensor in speech.items()}

    def _choose_trainable(self, model: Any, training: bool) -> None:
        add_speech_layers(model, self.config, self.needs, self.has_new_tokens, training=training)


def add_speech_layers(model: Any, config: Config, needs: Needs, new_tokens: bool, *, training: bool = True) -> None:
    """Add them to a model on the meta device, and set `requires_grad` on the weights that train."""
    spec, pretraining = config.model, needs.labels == "audio_codes"
    if frozen := [pattern for pattern in spec.freeze if pattern.startswith("speech")]:
        raise InputError(f"model.freeze: {frozen[0]!r} names the speech layers, which always train")
    layers.attach(model, FrontEnd(config.data.audio).width, pretraining)
    if training or spec.lora:
        kept = spec.model_copy(update={"keep_trainable": [*spec.keep_trainable, f"{layers.PREFIX}*"]})
        choose_trainable(model, kept, new_tokens)
    for name in layers.text_tables(model) if pretraining else ():
        model.get_parameter(name).requires_grad_(False)


def _separate(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The language model's tensors, and the speech layers' without their prefix."""
    speech = {name.removeprefix(layers.PREFIX): t for name, t in tensors.items() if name.startswith(layers.PREFIX)}
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(layers.PREFIX)}, speech
