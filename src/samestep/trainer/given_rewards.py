"""Names the reward functions that a Trainer is given, so that the config can list them as it lists any scorer."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from samestep.config import Config
from samestep.errors import InputError
from samestep.scoring.function import GIVEN, GIVEN_MODULE

Functions = dict[str, Callable[..., Any]]


def with_rewards(config: Config, rewards: Any, weights: Sequence[float] | None) -> tuple[dict[str, Any], Functions]:
    """The config with `rewards` after its own, and the functions by name. A reward may be as in a config, too."""
    settings, functions = config.model_dump(), Functions()
    listed = settings["objective"].setdefault("rewards", [])
    rewards = rewards if isinstance(rewards, list | tuple) else [rewards]
    if weights is not None and len(weights) != len(rewards):
        raise InputError(f"reward_weights has {len(weights)} entries, and rewards has {len(rewards)}")
    for index, reward in enumerate(rewards):
        entry = dict(reward) if isinstance(reward, Mapping) else {"scorer": reward}
        if isinstance(function := entry.get("scorer"), nn.Module):
            raise InputError(f"rewards[{index}] is a model; save it, and give {{'model': FOLDER}}")
        if callable(function):
            name = _name_of(function)
            name = f"{name}_{index + 1}" if name in functions else name
            functions[name], entry["scorer"] = function, f"{GIVEN_MODULE}:{name}"
        listed.append(entry | ({} if weights is None else {"weight": weights[index]}))
    return settings, functions


@contextmanager
def available(functions: Functions) -> Iterator[None]:
    """Only during a call, since another Trainer may have other functions of the same names."""
    token = GIVEN.set(functions)
    try:
        yield
    finally:
        GIVEN.reset(token)


def _name_of(function: Any) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name_of(function.func)
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__)) or "function"
