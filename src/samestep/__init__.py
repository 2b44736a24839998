"""A training engine for language models that takes the same step on any layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.api import Trainer
    from samestep.callbacks.base import Callback
    from samestep.config import Config
    from samestep.errors import InputError, RunError

__all__ = ["Callback", "Config", "InputError", "RunError", "Trainer"]

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "Callback": "callbacks.base",
    "Config": "config",
    "InputError": "errors",
    "RunError": "errors",
    "Trainer": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(import_module(f"samestep.{_HOMES[name]}"), name)
