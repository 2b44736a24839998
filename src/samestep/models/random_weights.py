"""Initial weights that depend on the seed and on names only.

transformers' own initialisers run on one whole unit at a time, on the CPU, with the generator
seeded by the unit's and the module's name. Run on shards, they would give every rank the same one.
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
    """Each parameter of `skeleton`, whole. The skeleton is used up."""
    for unit, names in units(meta_model, dict(meta_model.named_parameters())).items():
        yield from draw_unit(meta_model, unit, names, seed).items()


def draw_unit(meta_model: Any, unit: str, names: Sequence[str], seed: int) -> dict[str, Tensor]:
    """The parameters of one of the skeleton's `units`. They do not depend on which others have been drawn."""
    empty = {name: meta_model.get_parameter(name) for name in names}
    # NaN shows what no initialiser reached.
    fresh = {name: nn.Parameter(torch.full(empty[name].shape, torch.nan), False) for name in names}
    for name, parameter in fresh.items():
        set_tensor(meta_model, name, parameter)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for path, module, owner in _children_first(meta_model, "", meta_model, unit):
            torch.default_generator.manual_seed(derive_seed(seed, unit, path))
            owner._init_weights(module)
            if hasattr(module, "reset_parameters") and _unreached(module):
                module.reset_parameters()
        for name, parameter in fresh.items():
            if hasattr(empty[name], "as_constructed") and parameter.isnan().any():
                parameter.copy_(empty[name].as_constructed)
    if unreached := [name for name, parameter in fresh.items() if parameter.isnan().any()]:
        raise InputError(f"transformers has no initial values for {some(unreached)}; use model.init=pretrained")
    for name in names:
        set_tensor(meta_model, name, empty[name])
    return {name: parameter.detach() for name, parameter in fresh.items()}


def _children_first(module: nn.Module, path: str, owner: Any, unit: str) -> Iterator[tuple[str, Any, Any]]:
    """The unit's modules and then those around it, since a parent may rescale its children's weights."""
    if isinstance(module, PreTrainedModel):
        owner = module
    for name, child in module.named_children():
        inner = f"{path}{name}."
        if f"{unit}.".startswith(inner) or inner.startswith(f"{unit}."):
            yield from _children_first(child, inner, owner, unit)
    yield path, module, owner


def _unreached(module: nn.Module) -> bool:
    return any(not p.is_meta and bool(p.isnan().any()) for p in module.parameters(recurse=False))
