"""Converts between the tensors of weights files and those of a model, which differ for MoE, GPT-2 and others.

Every use of transformers' private loading code is here.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import LoadStateDictConfig

from samestep.console import quiet_libraries
from samestep.errors import InputError, some
from samestep.models.structure import aliases, set_tensor


class Converter:
    """Converts a file's tensors to a model's. It needs a meta-device model, and leaves it on the meta device."""

    def __init__(self, meta_model: Any) -> None:
        self._model = meta_model
        self._meta_tensors = meta_model.state_dict(keep_vars=True)
        self._rules = get_model_conversion_mapping(meta_model)

    def names_in_model(self, keys: list[str]) -> dict[str, tuple[str, bool]]:
        """Maps each key of a file to the first model tensor that it feeds, and to whether it is only renamed."""
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        names = {}
        for key in sorted(keys, key=dot_natural_key):
            name, rule = rename_source_key(
                key, renamings, converters, self._model.base_model_prefix, self._meta_tensors
            )
            names[key] = (
                (key, True) if name not in self._meta_tensors and key in self._meta_tensors else (name, rule is None)
            )
        return names

    def convert(self, stored: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the model's tensors that can be built from `stored`."""
        settings = LoadStateDictConfig(weight_mapping=self._rules, dtype=torch.float32)
        with quiet_libraries():
            report, _ = convert_and_load_state_dict_in_model(self._model, dict(stored), settings)
        if report.conversion_errors:  # transformers records failures without raising
            raise InputError(f"cannot convert the stored weights of {some(report.conversion_errors)}")
        for name, actual, expected in sorted(report.mismatched_keys):
            raise InputError(
                f"the stored {name} has the shape {tuple(actual)}, and the config asks for {tuple(expected)}; "
                "undo the model.overrides that change it, or set model.init=random"
            )
        tensors = {}
        for name in self._meta_tensors.keys() - report.missing_keys:
            tensors[name] = self._model.get_parameter_or_buffer(name).detach()
            set_tensor(self._model, name, self._meta_tensors[name])
        return tensors

    def without_ignorable(self, missing: set[str], unused: set[str]) -> tuple[list[str], list[str]]:
        """Removes the names that the model's class declares harmless, such as GPT-2's stored masks."""
        report = SimpleNamespace(missing_keys=missing, unexpected_keys=unused)
        self._model._adjust_missing_and_unexpected_keys(report)
        return sorted(report.missing_keys), sorted(report.unexpected_keys)


class FileNames:
    """Converts a model's tensors to those of a file with `keys`, or else to the family's published format."""

    def __init__(self, meta_model: Any, keys: list[str]) -> None:
        self._model, self._keys, self._converter = meta_model, set(keys), Converter(meta_model)
        self._keys_of: dict[str, list[str]] = {}
        for key, (name, _) in self._converter.names_in_model(keys).items():
            self._keys_of.setdefault(name, []).append(key)
        self._tied = {alias: first for alias, first in aliases(meta_model).items() if alias in self._keys_of}
        # Like from_pretrained, record the conversions that this file needs, so that only those are reverted.
        meta_model._weight_conversions = [rule for rule in self._converter._rules if rule.was_used()] if keys else None

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` must hold complete blocks. A tied weight is repeated under each name that the file has for it."""
        copies = {alias: tensors[first].clone() for alias, first in self._tied.items() if first in tensors}
        reverted = revert_weight_conversion(self._model, tensors | copies)
        return {self._as_in_file(key): tensor for key, tensor in reverted.items()}

    def _as_in_file(self, key: str) -> str:
        if not self._keys or key in self._keys:
            return key
        prefix = f"{self._model.base_model_prefix}."  # which loading adds or removes as needed
        name, _ = self._converter.names_in_model([key])[key]
        candidates = self._keys_of.get(name, [])
        spellings = [
            candidate
            for candidate in candidates
            if candidate in (prefix + key, key.removeprefix(prefix)) or len(candidates) == 1
        ]
        return spellings[0] if spellings else key
