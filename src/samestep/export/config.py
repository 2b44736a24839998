"""An export's config.json: the base model's own file, with the fields that the run changed.

transformers 5 rewrites a config when it saves one. For example, it moves `rope_theta` into `rope_parameters`,
and older readers then silently use a default instead. So the base model's field names are kept.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from samestep.console import quiet_libraries
from samestep.errors import InputError, some
from samestep.export.base_files import read_config, read_json, write_json
from samestep.export.plan import ExportPlan
from samestep.models.architecture import with_overrides

log = logging.getLogger(__name__)

_NOT_COMPARED = {"_name_or_path", "transformers_version", "architectures", "dtype", "quantization_config", "auto_map"}


def write_config(plan: ExportPlan, dtype: torch.dtype | None, overrides: dict[str, Any], folder: Path) -> None:
    file = folder / "config.json"
    if plan.base is not None:
        try:
            fields = with_overrides(read_json(plan.base.path("config.json")), overrides, plan.base.config)
            write_json(file, fields)
            _merge(fields, changed_fields(read_config(file, plan.base.config_class), plan.config))
            write_json(file, _finalize(fields, plan.class_name, dtype, add_rope_theta=False))
            if not (remaining := changed_fields(read_config(file, plan.base.config_class), plan.config)):
                return
            reason = f"it would read back with other values for {some(sorted(remaining))}"
        except InputError as error:
            reason = str(error)
        log.warning(f"The export's config.json is in the form of transformers 5, and not in its base's: {reason}")
    with quiet_libraries():
        plan.config.save_pretrained(folder)
    write_json(file, _finalize(read_json(file), plan.class_name, dtype, add_rope_theta=True))


def _finalize(fields: dict[str, Any], class_name: str, dtype: torch.dtype | None, add_rope_theta: bool) -> Any:
    for part in _nested_configs(fields):
        part.pop("_name_or_path", None)
        part.pop("quantization_config", None)  # the weights that a run trains are never quantized
        spellings = [key for key in ("dtype", "torch_dtype") if key in part] or ["dtype"] * (part is fields)
        if dtype is not None:
            part.update(dict.fromkeys(spellings, str(dtype).removeprefix("torch.")))
        rope = part.get("rope_parameters") or {}
        if "rope_theta" in rope and (add_rope_theta or "rope_theta" in part):
            part["rope_theta"] = rope["rope_theta"]
            if rope.get("rope_type", "default") != "default":
                part["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    return fields | {"architectures": [class_name]}


def _nested_configs(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the config and all configs nested in it."""
    yield fields
    for key, value in fields.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _nested_configs(value)


def changed_fields(actual: Any, expected: Any) -> dict[str, Any]:
    """Returns the fields of `expected` that differ in `actual`, nested as in the file."""
    before, after = (json.loads(config.to_json_string(use_diff=False)) for config in (actual, expected))
    changes: dict[str, Any] = {}
    for key in sorted(after.keys() - _NOT_COMPARED):
        if key in expected.sub_configs and after[key] and before.get(key):
            changes |= {key: inner} if (inner := changed_fields(getattr(actual, key), getattr(expected, key))) else {}
        elif after[key] != before.get(key):
            changes[key] = after[key]
    return changes


def _merge(fields: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(fields.get(key), dict):
            _merge(fields[key], value)
        else:
            fields[key] = value
