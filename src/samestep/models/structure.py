"""Functions that inspect a model's structure without running it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

_RANDOM_SETTINGS = ("dropout", "pdrop", "layerdrop", "jitter_noise", "drop_path_rate")


def blocks(model: Any) -> dict[str, nn.Module]:
    """Returns the repeated layers, which are the units of sharding, compilation and activation checkpointing.

    A layer that shares a weight with another is left out, so it is treated with the rest of the model.
    """
    block_classes = set(model._no_split_modules or ())
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{outer}." for outer in layers)):
            for index, child in module.named_children():
                if isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in block_classes:
                    layers[f"{name}.{index}"] = child
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {name: block for name, block in layers.items() if all(uses[id(p)] == 1 for p in block.parameters())}


def decoder_blocks(model: Any) -> list[nn.Module]:
    """Returns the text decoder's blocks, without those of a vision or audio tower."""
    in_decoder = set(model.get_decoder().modules())
    return [block for block in blocks(model).values() if block in in_decoder]


def decoder_layers(model: Any) -> str | None:
    """Returns the name of the ModuleList that holds exactly the text decoder's blocks, if there is one."""
    all_blocks, in_decoder = blocks(model), decoder_blocks(model)
    lists = {name.rpartition(".")[0] for name, block in all_blocks.items() if block in in_decoder}
    only_blocks = [name for name in lists if set(model.get_submodule(name)) <= set(all_blocks.values())]
    return only_blocks[0] if len(only_blocks) == len(lists) == 1 else None


def experts_in(module: nn.Module) -> list[Any]:
    """Returns the submodules with transformers' experts interface. Each stacks the weights of a layer's experts."""
    gated = (part for part in module.modules() if hasattr(part, "has_gate"))
    return [part for part in gated if all(len(w) == part.num_experts for w in part.parameters(recurse=False))]


def aliases(model: nn.Module) -> dict[str, str]:
    """Maps each additional name of a tied weight to its first name, under which it is stored."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in all_names if first[id(parameter)] != name}


def hidden_matrices(model: Any) -> set[str]:
    """Names the weights of linear layers other than the output layer, and the stacked matrices of experts."""
    embeddings = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):  # the layer may be missing, or have no weight
            embeddings.add(id(getattr(model, getter)().weight))
    names = set()
    for path, module in model.named_modules():
        linear, experts = isinstance(module, nn.Linear | Conv1D), hasattr(module, "num_experts")
        for name, weight in module.named_parameters(path, recurse=False):
            if id(weight) not in embeddings and ((linear and weight.ndim == 2) or (experts and weight.ndim == 3)):
                names.add(name)
    return names


def plain_name(name: str) -> str:
    """Returns the name that a tensor has in the model without adapters."""
    return name.replace(".base_layer.", ".")


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns what a weights file holds: each parameter once, and the persistent buffers."""
    tied = aliases(model)
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in tied}


def units(model: nn.Module, names: Iterable[str]) -> dict[str, list[str]]:
    """Groups tensor names into the units that are loaded together: a block, or a module outside the blocks."""
    prefixes = tuple(blocks(model))
    grouped: dict[str, list[str]] = {}
    for name in names:
        unit = next((prefix for prefix in prefixes if name.startswith(f"{prefix}.")), name.rpartition(".")[0])
        grouped.setdefault(unit, []).append(name)
    return grouped


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def adopt_tables(model: nn.Module, model_in_run_precision: nn.Module) -> None:
    """Copies non-persistent buffers over, so that they have the dtype that transformers gives them (RoPE's is fp32)."""
    stored = model.state_dict().keys()
    for name, buffer in model_in_run_precision.named_buffers(remove_duplicate=False):
        if name not in stored:
            set_tensor(model, name, buffer)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def random_settings(model: Any, towers: bool = False) -> list[str]:
    """Names the settings that make training mode differ from evaluation mode, such as dropout."""
    configs = [model.config.get_text_config()]
    if towers:
        configs += filter(None, (getattr(model.config, key) for key in model.config.sub_configs))
    settings = [setting for config in configs for setting in config.to_dict().items()]
    active = [
        key
        for key, value in settings
        if any(word in key for word in _RANDOM_SETTINGS)
        and not key.startswith(("summary_", "classifier_"))  # these belong to heads that a language model lacks
        and isinstance(value, float)
        and value > 0
    ]
    if towers and ("apply_spec_augment", True) in settings:
        active.append("apply_spec_augment")
    if not active and any(isinstance(module, nn.Dropout) and module.p for module in model.modules()):
        active.append("dropout")
    if batch_norms(model):
        active.append("BatchNorm")
    return list(dict.fromkeys(active))
