"""A training engine for language models that takes the same step on any layout."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep import register
    from samestep.callbacks.base import Callback, Requests, State
    from samestep.config import Config
    from samestep.errors import InputError, RunError
    from samestep.trainer.trainer import Trainer

__all__ = ["Callback", "Config", "InputError", "Requests", "RunError", "State", "Trainer", "register"]

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "Callback": "callbacks.base",
    "Config": "config",
    "InputError": "errors",
    "Requests": "callbacks.base",
    "RunError": "errors",
    "State": "callbacks.base",
    "Trainer": "api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("samestep.version").installed_version()
    if name not in __all__:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    before = random.getstate()  # some libraries draw numbers as they are imported
    try:
        if name not in ("Config", "InputError", "RunError"):  # which need no torch
            import_module("samestep.console").quiet_imports()
        if name == "register":
            return import_module("samestep.register")
        return getattr(import_module(f"samestep.{_HOMES[name]}"), name)
    finally:
        random.setstate(before)
