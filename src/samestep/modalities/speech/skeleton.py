"""A language model's skeleton with the speech layers, for a run and for its plan."""

from typing import Any

from samestep.config import Config
from samestep.errors import InputError
from samestep.modalities.audio import layers
from samestep.modalities.audio.front_end import FrontEnd
from samestep.models.trainable import choose_trainable


def add_speech_layers(model: Any, config: Config, new_tokens: bool, *, training: bool = True) -> None:
    """And choose what trains."""
    spec, pretraining = config.model, config.objective.kind == "bestrq"
    if frozen := [pattern for pattern in spec.freeze if pattern.startswith("speech")]:
        raise InputError(f"model.freeze: {frozen[0]!r} names the speech layers, which always train")
    layers.attach(model, FrontEnd(config.data.audio).width, pretraining)
    if training or spec.lora:
        kept = spec.model_copy(update={"keep_trainable": [*spec.keep_trainable, f"{layers.PREFIX}*"]})
        choose_trainable(model, kept, new_tokens)
    for name in layers.text_tables(model) if pretraining else ():
        model.get_parameter(name).requires_grad_(False)
