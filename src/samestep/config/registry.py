"""The components that plugins have registered, by kind and name. `samestep.register` adds them."""

import importlib
import importlib.util
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import WrapValidator

from samestep.errors import InputError, reraise_as

REGISTERED: defaultdict[str, dict[str, Any]] = defaultdict(dict)
_SOURCES: dict[str, bytes] = {}  # of the imported files, by their keys in sys.modules


class RegisteredObjective(NamedTuple):
    make: Callable[..., Any]
    options: dict[str, Any]  # its config keys, with their defaults


def or_registered(kind: str) -> WrapValidator:
    def check(value: object, built_in: Callable[[object], object]) -> object:
        return value if isinstance(value, str) and value in REGISTERED[kind] else built_in(value)

    return WrapValidator(check)


def import_plugin(name: str, subject: str = "plugins", follow_edits: bool = False) -> ModuleType:
    """Import a module by name, or a .py file by path. Each runs once, or with `follow_edits` a file once per edit."""
    with reraise_as(InputError, f"{subject}: cannot import {name}", ImportError, OSError, SyntaxError):
        if not name.endswith(".py"):
            return importlib.import_module(name)
        key = f"samestep_plugin_{Path(name).stem}_{abs(hash(name))}"
        if key not in sys.modules or (follow_edits and Path(name).read_bytes() != _SOURCES.get(key)):
            _SOURCES[key] = Path(name).read_bytes()
            spec = importlib.util.spec_from_file_location(key, name)
            assert spec is not None and spec.origin is not None
            linecache.checkcache(spec.origin)
            sys.modules[key] = importlib.util.module_from_spec(spec)
            try:  # Cached bytecode would hide an edit that keeps the file's size within the same second.
                exec(compile(_SOURCES[key], spec.origin, "exec"), vars(sys.modules[key]))
            except BaseException:
                del sys.modules[key]
                raise
        return sys.modules[key]
