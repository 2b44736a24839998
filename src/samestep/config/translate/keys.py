"""What keys.yaml says about the keys of other trainers."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from importlib import resources
from typing import Any

import yaml


@cache
def table(name: str) -> dict[str, Any]:
    return _tables()[name]


@cache
def _tables() -> dict[str, Any]:
    return yaml.safe_load(resources.files(__package__).joinpath("keys.yaml").read_bytes())


def standard_name(key: str) -> str:
    """The key's name in TRL or transformers. Axolotl keeps TRL's own keys in a section called `trl`."""
    return table("aliases").get(key, key.removeprefix("trl."))


def our_key(key: str) -> str | None:
    """The samestep key that does the job of another trainer's key."""
    name = standard_name(key)
    return table("renamed").get(name) or next((ours for ours, keys in table("related").items() if name in keys), None)


def why_needless(key: str) -> str | None:
    return next((reason for reason, globs in table("needless").items() if _matches(key, globs)), None)


def has_no_effect(key: str, value: Any) -> bool:
    """Whether this value of a key that samestep lacks changes nothing in the other trainer either."""
    neutral = table("neutral")
    return value == neutral[key] if key in neutral else not value


def advice_for(key: str) -> str | None:
    return next((advice for glob, advice in table("advice").items() if _matches(key, [glob])), None)


def _matches(key: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(standard_name(key), glob) for glob in globs)
