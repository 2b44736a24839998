"""The config and model classes that a model brings along in its own Python files, under `auto_map`.

Nothing here is called without `model.trust_remote_code`. The classes are not registered with transformers' Auto
classes, so trusting one model does not change how another is loaded in the same process.
"""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_relative_import_files

from samestep.console import quiet_libraries
from samestep.errors import InputError, first_line
from samestep.models.hub import split_revision


@dataclass(frozen=True)
class RemoteCode:
    """A class is None if transformers' own one is used."""

    config_class: Any = None
    model_class: Any = None

    @classmethod
    def load(cls, name: str, auto_map: Mapping[str, str], auto_class: str) -> "RemoteCode":
        repository, revision = split_revision(name)
        try:
            with quiet_libraries():
                config_class, model_class = (
                    reference and get_class_from_dynamic_module(reference, repository, revision=revision)
                    for reference in (auto_map.get("AutoConfig"), auto_map.get(auto_class))
                )
        except Exception as error:  # importing the model's files can raise anything
            raise InputError(f"cannot load the code of {name}: {type(error).__name__}: {first_line(error)}") from None
        return cls(config_class, model_class)

    def files(self) -> dict[str, bytes]:
        """The source files of both classes, and those that they import, by name."""
        modules = [inspect.getfile(kind) for kind in (self.config_class, self.model_class) if kind]
        paths = [Path(file) for module in modules for file in (module, *get_relative_import_files(module))]
        return {path.name: path.read_bytes() for path in paths}

    def fingerprint(self) -> str:
        return hashlib.sha256(repr(sorted(self.files().items())).encode()).hexdigest()
