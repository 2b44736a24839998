"""Parsing a control file, and applying its changes to the config of a running job."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from pydantic import ValidationError

from samestep.config.problems import describe
from samestep.config.schema import Config
from samestep.config.syntax import read_yaml
from samestep.errors import InputError, brief, did_you_mean

KEYS = (
    "optimizer.lr", "optimizer.clip", "train.length", "log.every", "eval.every",
    "checkpoint.every", "checkpoint.keep_every", "checkpoint.weights_every",
)  # fmt: skip
REQUESTS = ("save", "evaluate", "stop")


def read_control(content: bytes) -> tuple[dict[str, Any], list[str]]:
    """Return a control file's changes, by dotted key, and its requests."""
    flat: dict[str, Any] = {}
    for key, value in read_yaml(content).items():
        is_section = isinstance(value, dict)
        flat |= {f"{key}.{name}": setting for name, setting in value.items()} if is_section else {key: value}
    for key, value in flat.items():
        if key not in (*KEYS, *REQUESTS):
            known = [*KEYS, *REQUESTS]
            hint = did_you_mean(key, known) or f"; it takes {', '.join(known)}"
            raise InputError(f"{key} is not a key of a control file{hint}")
        if key in REQUESTS and not isinstance(value, bool):
            raise InputError(f"{key} = {brief(value)}: should be true or false")
        parts = value if key == "train.length" and isinstance(value, list) else [value]
        if not all(isinstance(part, str | int | float | None) for part in parts):
            raise InputError(f"{key} = {brief(value)}: should be a single value")
    return {key: flat[key] for key in flat if key in KEYS}, [name for name in REQUESTS if flat.get(name)]


def steered(config: Config, changes: Mapping[str, Any]) -> Config:
    if not changes:
        return config
    raw = config.model_dump(mode="json")
    for key, value in changes.items():
        section, name = key.split(".")
        raw[section][name] = value
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise InputError("; ".join(describe(error, raw))) from None


def still_in_force(changes: Mapping[str, Any], before: Config, now: Config) -> dict[str, Any]:
    """The live changes that still apply on resume. If the user has since edited a key in the config, that wins."""
    return {key: value for key, value in changes.items() if attrgetter(key)(before) == attrgetter(key)(now)}
