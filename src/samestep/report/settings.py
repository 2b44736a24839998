"""Prepares a saved config for showing to others. It is read as plain data, so any version's config works."""

import re
from collections.abc import Mapping
from typing import Any

from samestep.storage.remote import is_secret_name, without_secrets

HIDDEN = "(not shown)"
_FREE_FORM = re.compile(r"hooks\.(?!timeout_s)|callbacks\.")  # commands and arguments, which may hold anything


def flat(config: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings into dotted keys."""
    result: dict[str, Any] = {}
    for name, value in config.items():
        nested = isinstance(value, Mapping) and value and prefix != "callbacks."
        result |= flat(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return result


def public(value: Any, key: str = "") -> Any:
    """Returns `value`, the config's value at the dotted `key`, without credentials."""
    if value and (_FREE_FORM.match(key) or is_secret_name(key.rpartition(".")[2])):
        return HIDDEN
    if isinstance(value, Mapping):
        return {name: public(item, f"{key}.{name}".removeprefix(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [public(item, key) for item in value]
    return without_secrets(value) if isinstance(value, str) and "://" in value else value
