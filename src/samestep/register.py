"""Registering a user's own components, so that a config can name them. See docs/python.md.

A name that is registered again is replaced, so that a notebook's cell can run twice.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from samestep.config import schema
from samestep.config.registry import REGISTERED, RegisteredObjective
from samestep.config.schema.objective import RESERVED_KINDS
from samestep.errors import InputError

if TYPE_CHECKING:
    import torch

    from samestep.types import Objective

__all__ = ["callback", "family", "objective", "optimizer", "schedule", "shape", "tokenizer"]


def family(
    model_type: str,
    *,
    config: type | None = None,
    model: type | None = None,
    replace: Mapping[type | str, Callable[[Any], torch.nn.Module]] | None = None,
) -> None:
    """Add a new `model_type` by its transformers `config` and causal `model` classes, or replace a type's modules.

    `replace` maps a class, or its name, to a function from such a module to one with the same weights.
    """
    if (config is None) != (model is None):
        raise InputError(f"the family {model_type} needs both its config class and its model class, or neither")
    if config is not None:
        from transformers import AutoConfig, AutoModelForCausalLM

        AutoConfig.register(model_type, config, exist_ok=True)
        AutoModelForCausalLM.register(config, model, exist_ok=True)
    _add("family", model_type, dict(replace or {}))


def tokenizer(name: str, make: Callable[[], Any]) -> None:
    """For `model.tokenizer`. `make` returns one of transformers' fast tokenizers."""
    _add("tokenizer", name, make, ["bytes"])


def objective(name: str, make: Callable[..., Objective], *, options: Mapping[str, Any] | None = None) -> None:
    """For `objective.kind`. Evaluations report the same objective.

    `options` maps its own keys in the `objective` section to their defaults, and `make` gets them as keywords.
    To declare `needs`, let `make` be a class that has them as an attribute. It takes the place of a built-in objective
    of the same name, except `lm`, `dpo` and `bestrq`.
    """
    if taken := [key for key in options or {} if key == "kind" or key in dir(schema.Objective)]:
        raise InputError(f"the objective {name} cannot have an option called {taken[0]}")
    _add("objective", name, RegisteredObjective(make, dict(options or {})), RESERVED_KINDS)


def optimizer(name: str, make: Callable[..., torch.optim.Optimizer]) -> None:
    """For `optimizer.kind`: `make(params, lr=, weight_decay=)`. It must be elementwise, as it gets shards."""
    _add("optimizer", name, make, _kinds(schema.Optimizer))


def schedule(name: str, curve: Callable[[float], float]) -> None:
    """For `schedule.kind`: maps the fraction of the decay that is done to the fraction of the learning rate left."""
    _add("schedule", name, curve, _kinds(schema.Schedule))


def shape(
    name: str, columns: Sequence[str], convert: Callable[[dict[str, Any]], dict[str, Any]], *, version: int = 1
) -> None:
    """Records that have these `columns` are converted to a built-in dataset format.

    Prepared data is made again when the source of `convert` changes, or `version` does.
    """
    if isinstance(columns, str) or not columns:
        raise InputError(f"the shape {name} needs a list of the columns that it is known by")
    try:
        source = inspect.getsource(convert)
    except (OSError, TypeError):
        source = ""
    _add("shape", name, (tuple(columns), convert, [name, list(columns), source, version]))


def callback(name: str, make: Callable[..., Any]) -> None:
    """For the config's `callbacks`, which has the keyword arguments for `make` under `name`."""
    _add("callback", name, make)


def _kinds(section: type[schema.Section]) -> tuple[str, ...]:
    return get_args(section.model_fields["kind"].annotation)


def _add(kind: str, name: str, part: Any, built_in: Collection[str] = ()) -> None:
    if name in built_in:
        raise InputError(f"{name} is a built-in {kind}; register yours under another name")
    REGISTERED[kind][name] = part
