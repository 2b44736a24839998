"""Records the config and the origin of a user's module that is one of transformers' models."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from samestep.console import quiet_libraries
from samestep.models.pretrained import with_new_tokens


def loaded_from(module: Any) -> dict[str, Any] | None:
    """Returns the folder or Hub repository that the module's config came from, and whether its weights did too."""
    name = getattr(module, "name_or_path", None)
    if not name or not isinstance(name, str):
        return None
    pretrained = hasattr(module, "_weight_conversions")  # which only from_pretrained sets
    return {"name": str(Path(name).absolute()) if Path(name).is_dir() else name, "pretrained": pretrained}


@torch.no_grad()
def grow_embeddings(model: Any, size: int) -> None:
    """The new rows are those that a model which samestep builds would get."""
    rows = model.get_input_embeddings().weight.shape[0]
    with quiet_libraries(), torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for weight in layer.parameters(recurse=False):
            weight.copy_(with_new_tokens(weight[:rows].float(), weight.shape))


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


def _class_name(module: Any) -> str:
    """Returns the name of the transformers class that the module derives from, which other programs can load."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("transformers.models.") and not kind.__name__.endswith("PreTrainedModel"):
            return kind.__name__
    return type(module).__name__
