"""Which class, config and tensor names an export gets, so that it can replace its base model.

The model that trains is not always all that the base's files hold. For text, transformers loads only the language
model of some multimodal checkpoints, and it never loads multi-token-prediction layers.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from samestep.console import quiet_libraries
from samestep.models.base_files import BaseFiles
from samestep.models.conversion import Converter


@dataclass(frozen=True)
class ExportPlan:
    class_name: str
    config: Any
    base: BaseFiles | None = None  # whose config.json is followed
    has_processor: bool = False  # whether the base's processor files apply to the export
    base_keys: list[str] = field(default_factory=list)  # the tensor names to follow
    carried: list[str] = field(default_factory=list)  # those of them that are copied from the base


def plan_export(meta_model: Any, config: Any, base: BaseFiles | None, pretrained: bool, weights: bool) -> ExportPlan:
    """`config` is the run's, of which that of `skeleton` may be a part. Without `weights`, no tensor is planned."""
    own_name = type(meta_model).__name__
    if base is None:
        return ExportPlan(own_name, meta_model.config)
    named, part = named_class(base.config), _part_of(base.config, meta_model.config)
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    if part is not None:
        if not pretrained or named is None or own_name not in causal:
            return ExportPlan(own_name, meta_model.config)
        if config.model_type != base.config.model_type:
            config = copy.deepcopy(base.config)
            setattr(config, part, meta_model.config)
    elif base.config.model_type != meta_model.config.model_type:
        return ExportPlan(own_name, meta_model.config)
    elif base.config.is_encoder_decoder and not meta_model.config.is_encoder_decoder:  # its decoder alone
        return ExportPlan(own_name, meta_model.config, base)
    elif named is not None and named.__name__ != own_name and not {named.__name__, own_name} <= causal:  # another head
        return ExportPlan(own_name, meta_model.config, base, has_processor=True)
    else:
        config = meta_model.config
    keys = list(base.tensors) if pretrained and weights else []
    carried = _without_a_place(meta_model, keys)
    if carried:  # but not the layers that the run has cut off
        as_in_base = build_on_meta(type(meta_model), base.config if part is None else getattr(base.config, part))
        carried = _without_a_place(as_in_base, carried)
    for file in {base.tensors[key] for key in carried}:  # now, so that a missing file is known before any writing
        base.path(file)
    return ExportPlan(named.__name__ if named else own_name, config, base, True, keys, carried)


def whole_model(meta_model: Any, config: Any) -> Any | None:
    """The multimodal model that `config` names, on the meta device, if `skeleton` is only its language model."""
    named = named_class(config)
    if named is None or isinstance(meta_model, named) or _part_of(config, meta_model.config) is None:
        return None
    return build_on_meta(named, config)


def name_in_whole(name: str, meta_model: Any, whole: Any) -> str:
    """What a tensor of the language model `skeleton` is called in the multimodal model."""
    heads, stacks = (
        [_path_of(getattr(model, end)(), model) for model in (meta_model, whole)]
        for end in ("get_output_embeddings", "get_input_embeddings")
    )
    for before, after in (heads, [path.rpartition(".")[0] for path in stacks]):
        if name.startswith(f"{before}."):
            return after + name.removeprefix(before)
    return name


def named_class(config: Any) -> Any | None:
    """The model class in the config's `architectures`, if transformers has it."""
    found = getattr(transformers, (config.architectures or ["-"])[0], None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def build_on_meta(kind: Any, config: Any) -> Any:
    """A model that serves for its tensors' names and shapes only."""
    with torch.device("meta"), quiet_libraries():
        return kind(copy.deepcopy(config))


def _part_of(whole: Any, config: Any) -> str | None:
    if whole.model_type == config.model_type:
        return None
    kinds = {getattr(getattr(whole, key, None), "model_type", None): key for key in whole.sub_configs}
    return kinds.get(config.model_type)


def _without_a_place(model: Any, keys: list[str]) -> list[str]:
    if not keys:
        return []
    places = model.state_dict().keys()
    return [key for key, (name, _) in Converter(model).names_in_model(keys).items() if name not in places]


def _path_of(module: Any, model: Any) -> str:
    return next(path for path, each in model.named_modules() if each is module)
