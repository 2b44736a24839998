"""Selecting parameters in a config, by glob or by shorthands that mean the same in every model family."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from samestep.errors import InputError, did_you_mean
from samestep.models.classifier import head_modules
from samestep.models.structure import blocks, decoder_blocks, plain_name

_LAYERS = re.compile(r"layers? (\d+)(?:-(\d+))?|last (\d+) layers?")
_TOWERS = {"vision": "image", "audio": "audio"}


def matching(model: Any, patterns: Sequence[str], key: str) -> set[str]:
    """Returns the names of the matching parameters, tied ones by their first name. `key` is for error messages."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for pattern in patterns:
        modules = _shorthand(model, pattern, key) if hasattr(model, "get_output_embeddings") else None
        matches: Iterable[nn.Parameter]
        if modules is None:
            matches = (p for name, p in parameters.items() if fnmatch.filter({name, plain_name(name)}, pattern))
        else:
            matches = (p for module in modules if module is not None for p in module.parameters())
        if not (ids := set(map(id, matches))):
            hint = did_you_mean(pattern, [*parameters, "embeddings", "head"])
            if fnmatch.filter(parameters, f"*{pattern}*"):
                hint = f"; did you mean '*{pattern}*'?"
            raise InputError(f"{key}: {pattern!r} matches no parameter{hint}")
        chosen |= ids
    return {name for name, parameter in model.named_parameters() if id(parameter) in chosen}


def _shorthand(model: Any, pattern: str, key: str) -> list[Any] | None:
    if pattern == "embeddings":  # token embeddings, and learned position embeddings
        return [model.get_input_embeddings(), *(m for m in model.modules() if isinstance(m, nn.Embedding))]
    if pattern == "head":
        return list(map(model.get_submodule, head_modules(model))) or [model.get_output_embeddings()]
    if pattern in _TOWERS and hasattr(model, "get_encoder"):
        tower = model.get_encoder(None if model.config.is_encoder_decoder and pattern == "audio" else _TOWERS[pattern])
        return None if tower in (model, model.base_model) else [tower]
    if not (match := _LAYERS.fullmatch(pattern)):
        return None
    layers = decoder_blocks(model) or list(blocks(model).values())
    first = len(layers) - int(match[3]) if match[3] else int(match[1])
    last = len(layers) - 1 if match[3] else int(match[2] or first)
    if not 0 <= first <= last < len(layers):
        raise InputError(f"{key}: {pattern!r} does not fit this model, which has layers 0-{len(layers) - 1}")
    return layers[first : last + 1]


def matching_blocks(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """The outermost submodules whose name or class matches. A list of modules stands for its members."""
    modules = {name: module for name, module in model.named_modules() if name}
    names: set[str] = set()
    for pattern in patterns:
        matches = {n for n, module in modules.items() if fnmatch.filter({n, type(module).__name__}, pattern)}
        if not matches:
            known = [*modules, *(type(module).__name__ for module in modules.values())]
            raise InputError(f"layout.blocks: {pattern!r} matches no submodule{did_you_mean(pattern, known)}")
        names |= matches
    chosen: list[str] = []
    for name, module in modules.items():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):  # which have no forward
            names |= {f"{name}.{child}" for child, _ in module.named_children() if name in names}
        elif name in names and not name.startswith(tuple(f"{outer}." for outer in chosen)):
            chosen.append(name)
    return [modules[name] for name in chosen]
