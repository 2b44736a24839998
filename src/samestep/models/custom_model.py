"""The export of a user's module that is one of transformers' models."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from samestep.errors import InputError, some
from samestep.models.base_files import read_config
from samestep.models.export_plan import build_on_meta, named_class
from samestep.models.structure import stored_tensors

log = logging.getLogger(__name__)

_TASKS = {
    "IMAGE_TEXT_TO_TEXT": "image-text-to-text",
    "CAUSAL_LM": "text-generation",
    "SPEECH_SEQ_2_SEQ": "automatic-speech-recognition",
    "CTC": "automatic-speech-recognition",
    "SEQ_TO_SEQ_CAUSAL_LM": "text-generation",
    "SEQUENCE_CLASSIFICATION": "text-classification",
    "TOKEN_CLASSIFICATION": "token-classification",
    "QUESTION_ANSWERING": "question-answering",
    "MASKED_LM": "fill-mask",
    "IMAGE_CLASSIFICATION": "image-classification",
    "AUDIO_CLASSIFICATION": "audio-classification",
}


def loaded_from(module: Any) -> dict[str, Any] | None:
    """The folder or Hub repository that the module's config came from, and whether its weights did too."""
    name = getattr(module, "name_or_path", None)
    if not name or not isinstance(name, str):
        return None
    pretrained = hasattr(module, "_weight_conversions")  # which only from_pretrained sets
    return {"name": str(Path(name).absolute()) if Path(name).is_dir() else name, "pretrained": pretrained}


def save_files(module: Any, folder: Path) -> None:
    module = getattr(module, "_orig_mod", module)  # under torch.compile
    config: Any = getattr(module, "config", None)
    if isinstance(module, transformers.PreTrainedModel):
        config = copy.deepcopy(config)
        config.architectures, config.dtype = [_class_name(module)], module.dtype
        if (generation := getattr(module, "generation_config", None)) is not None:
            generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses some published ones
    if hasattr(config, "save_pretrained"):
        config.save_pretrained(folder)


def skeleton_for(folder: Path, shapes: Mapping[str, torch.Size]) -> Any | None:
    """The model that the config in `folder` names, on the meta device, if it has just these tensors."""
    try:
        config = read_config(folder / "config.json") if (folder / "config.json").exists() else None
    except InputError:  # it is a config class of the user's
        return None
    if config is None or (kind := named_class(config)) is None or getattr(config, "quantization_config", None):
        return None
    meta_model = build_on_meta(kind, config)
    wanted = {name: tensor.shape for name, tensor in stored_tensors(meta_model).items()}
    computed = dict(meta_model.named_buffers()).keys() - wanted.keys()
    if odd := sorted({name for name, _ in wanted.items() ^ shapes.items()} - computed):
        log.warning(
            f"The module differs from a {kind.__name__} with its config, in {some(odd)}. "
            "So the export has the module's own tensor names, and from_pretrained may not load all of it"
        )
        return None
    return meta_model


def task_of(class_name: str) -> str | None:
    """The Hub's `pipeline_tag`."""
    for kind, task in _TASKS.items():
        if class_name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
            return task
    return None


def _class_name(module: Any) -> str:
    """For a user's subclass of one of transformers' models, that model's name, which other programs know."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("transformers.models.") and not kind.__name__.endswith("PreTrainedModel"):
            return kind.__name__
    return type(module).__name__
