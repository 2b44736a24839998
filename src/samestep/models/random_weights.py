"""Initial weights that depend only on the seed and on names.

transformers' own initializers run on one full unit (a block) at a time, on the CPU, with the generator seeded by the
unit's and the module's name. Run on shards, they would give every rank the same values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samestep.errors import InputError, some
from samestep.models.structure import set_tensor, units
from samestep.schedule import derive_seed


def random_weights(meta_model: Any, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yields each parameter of `meta_model` in full. Do not use `meta_model` afterwards."""
    for unit, names in units(meta_model, dict(meta_model.named_parameters())).items():
        yield from draw_unit(meta_model, unit, names, seed).items()


def draw_unit(meta_model: Any, unit: str, names: Sequence[str], seed: int) -> dict[str, Tensor]:
    """Initializes one of the model's `units`. The values do not depend on which other units have been drawn."""
    on_meta = {name: meta_model.get_parameter(name) for name in names}
    # NaN reveals any value that no initializer sets.
    drawn = {name: nn.Parameter(torch.full(on_meta[name].shape, torch.nan), False) for name in names}
    for name, parameter in drawn.items():
        set_tensor(meta_model, name, parameter)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for path, module, owner in _children_first(meta_model, "", meta_model, unit):
            torch.default_generator.manual_seed(derive_seed(seed, unit, path))
            owner._init_weights(module)
            if hasattr(module, "reset_parameters") and _has_uninitialized(module):
                module.reset_parameters()
        for name, parameter in drawn.items():
            if hasattr(on_meta[name], "as_constructed") and parameter.isnan().any():
                parameter.copy_(on_meta[name].as_constructed)
    if uninitialized := [name for name, parameter in drawn.items() if parameter.isnan().any()]:
        raise InputError(f"transformers has no initial values for {some(uninitialized)}; use model.init=pretrained")
    for name in names:
        set_tensor(meta_model, name, on_meta[name])
    return {name: parameter.detach() for name, parameter in drawn.items()}


def _children_first(module: nn.Module, path: str, owner: Any, unit: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the unit's modules and then their ancestors, since a parent may rescale its children's weights."""
    if isinstance(module, PreTrainedModel):
        owner = module
    for name, child in module.named_children():
        inner = f"{path}{name}."
        if f"{unit}.".startswith(inner) or inner.startswith(f"{unit}."):
            yield from _children_first(child, inner, owner, unit)
    yield path, module, owner


def _has_uninitialized(module: nn.Module) -> bool:
    return any(not p.is_meta and bool(p.isnan().any()) for p in module.parameters(recurse=False))
