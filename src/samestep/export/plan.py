"""Decides an export's class, config and tensor names, so that it can replace its base model.

The trained model may be only a part of the base's files. For text, transformers loads only the language model of some
multimodal checkpoints, and it never loads multi-token-prediction layers.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from samestep.console import quiet_libraries
from samestep.errors import InputError, some
from samestep.export.base_files import BaseFiles, read_config
from samestep.models.classifier import is_classifier
from samestep.models.conversion import Converter
from samestep.models.structure import stored_tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportPlan:
    class_name: str
    config: Any
    base: BaseFiles | None = None  # the model whose config.json the export follows
    has_processor: bool = False  # whether the base's processor files apply to the export
    base_keys: list[str] = field(default_factory=list)  # the base's tensor names, which the export uses too
    copied_keys: list[str] = field(default_factory=list)  # those whose tensors are copied from the base


def plan_export(meta_model: Any, config: Any, base: BaseFiles | None, pretrained: bool, weights: bool) -> ExportPlan:
    """`config` is the run's, and `meta_model`'s may be nested in it. Without `weights`, no tensor is planned."""
    trained_class = type(meta_model).__name__
    if base is None:
        return ExportPlan(trained_class, meta_model.config)
    named, part = named_class(base.config), sub_config_key(base.config, meta_model.config)
    causal = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    if part is not None:
        if not pretrained or named is None or trained_class not in causal:
            return ExportPlan(trained_class, meta_model.config)
        if config.model_type != base.config.model_type:
            config = copy.deepcopy(base.config)
            setattr(config, part, meta_model.config)
    elif base.config.model_type != meta_model.config.model_type:
        return ExportPlan(trained_class, meta_model.config)
    elif base.config.is_encoder_decoder and not meta_model.config.is_encoder_decoder:  # only its decoder
        return ExportPlan(trained_class, meta_model.config, base)
    elif is_classifier(meta_model) and named is None:
        return ExportPlan(trained_class, meta_model.config, base, has_processor=True)
    elif named is not None and named.__name__ != trained_class and not {named.__name__, trained_class} <= causal:
        return ExportPlan(trained_class, meta_model.config, base, has_processor=True)  # another head
    else:
        config = meta_model.config
    keys = list(base.tensors) if pretrained and weights else []
    copied_keys = _unused_keys(meta_model, keys)
    if copied_keys:  # layers that the run has removed are not copied
        as_in_base = build_on_meta(type(meta_model), base.config if part is None else getattr(base.config, part))
        copied_keys = _unused_keys(as_in_base, copied_keys)
    for file in {base.tensors[key] for key in copied_keys}:  # find a missing file before anything is written
        base.path(file)
    return ExportPlan(named.__name__ if named else trained_class, config, base, True, keys, copied_keys)


def custom_meta_model(folder: Path, shapes: Mapping[str, torch.Size]) -> Any | None:
    """Builds the model that `folder`'s config names on the meta device, if its tensors are exactly `shapes`."""
    try:
        config = read_config(folder / "config.json") if (folder / "config.json").exists() else None
    except InputError:  # the config's class is the user's own
        return None
    if config is None or (kind := named_class(config)) is None or getattr(config, "quantization_config", None):
        return None
    meta_model = build_on_meta(kind, config)
    expected = {name: tensor.shape for name, tensor in stored_tensors(meta_model).items()}
    computed = dict(meta_model.named_buffers()).keys() - expected.keys()
    if different := sorted({name for name, _ in expected.items() ^ shapes.items()} - computed):
        log.warning(
            f"The module differs from a {kind.__name__} with its config, in {some(different)}. "
            "So the export has the module's own tensor names, and from_pretrained may not load all of it"
        )
        return None
    return meta_model


def multimodal_model(meta_model: Any, config: Any) -> Any | None:
    """Builds the multimodal model that `config` names on the meta device, if `meta_model` is its language model."""
    named = named_class(config)
    if named is None or isinstance(meta_model, named) or sub_config_key(config, meta_model.config) is None:
        return None
    return build_on_meta(named, config)


def name_in_multimodal(name: str, meta_model: Any, multimodal: Any) -> str:
    """Returns the name that a tensor of the language model `meta_model` has in the multimodal model."""
    heads, stacks = (
        [_path_of(getattr(model, end)(), model) for model in (meta_model, multimodal)]
        for end in ("get_output_embeddings", "get_input_embeddings")
    )
    for before, after in (heads, [path.rpartition(".")[0] for path in stacks]):
        if name.startswith(f"{before}."):
            return after + name.removeprefix(before)
    return name


def named_class(config: Any) -> Any | None:
    """Returns the model class in the config's `architectures`, if transformers has it."""
    kind = getattr(transformers, (config.architectures or ["-"])[0], None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def build_on_meta(kind: Any, config: Any) -> Any:
    """Builds a model that is used only for its tensors' names and shapes."""
    with torch.device("meta"), quiet_libraries():
        return kind(copy.deepcopy(config))


def sub_config_key(multimodal: Any, config: Any) -> str | None:
    if multimodal.model_type == config.model_type:
        return None
    kinds = {getattr(getattr(multimodal, key, None), "model_type", None): key for key in multimodal.sub_configs}
    return kinds.get(config.model_type)


def _unused_keys(model: Any, keys: list[str]) -> list[str]:
    if not keys:
        return []
    names = model.state_dict().keys()
    return [key for key, (name, _) in Converter(model).names_in_model(keys).items() if name not in names]


def _path_of(module: Any, model: Any) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)
