"""pydantic's errors as one line per wrong key."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from samestep.config.registry import REGISTERED
from samestep.config.schema import Config, Section
from samestep.config.translate import keys as foreign_keys
from samestep.errors import brief, did_you_mean

Key = tuple[str | int, ...]


def describe(error: ValidationError, raw: dict[str, Any]) -> list[str]:
    by_key: dict[Key, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key_of(detail, raw), []).append(detail)
    # A key with a union type fails once for each member. The deepest error shows which member the user meant.
    parents = {key[:depth] for key in by_key for depth in range(1, len(key))}
    return [_message(key, details, raw) for key, details in by_key.items() if key not in parents]


def _key_of(detail: ErrorDetails, raw: Any) -> Key:
    """The error's location without the labels that pydantic adds for the members of a union."""
    key: list[str | int] = []
    for part in detail["loc"]:
        inside = dict(enumerate(raw)) if isinstance(raw, list) else raw
        if isinstance(inside, dict) and part in inside:
            raw = inside[part]
            key.append(part)
    if detail["type"] == "missing":
        key.append(detail["loc"][-1])
    return tuple(key)


def _message(key: Key, details: list[ErrorDetails], raw: Any) -> str:
    name = ".".join(map(str, key))
    kind, given = details[0]["type"], details[0]["input"]
    if kind == "missing":
        return f"{name} is missing"
    if kind == "extra_forbidden":
        return f"{name} = {brief(given)}: unknown key{_suggest_option(key, raw) or _suggest_key(key)}"
    if kind == "literal_error" and key[-2:] == ("columns", "reference"):
        return f"{name}: there is no such role; the reference is the record's answer, so write {{completion: COLUMN}}"
    if kind == "value_error" and len(key) <= 1 and isinstance(given, dict):  # a rule over several keys
        return f"{name}: {_expectation(details[0])}".removeprefix(": ")
    expectations = list(dict.fromkeys(_expectation(detail) for detail in details))
    expected = " or ".join([expectations[0], *(other.removeprefix("should be ") for other in expectations[1:])])
    literals = " ".join(detail["msg"] for detail in details if detail["type"] == "literal_error")
    if kind == "string_type" and isinstance(given, list | int | float):
        return f"{name} = {brief(given)}: {expected}; put it in quotes"
    choices = re.findall(r"'(\w+)'", literals)
    return f"{name} = {brief(given)}: {expected}{did_you_mean(given, choices)}"


def _expectation(detail: ErrorDetails) -> str:
    if detail["type"] == "model_type":
        return "should be a section of keys"
    expected = re.sub(r"^(Input |Value error, )|, (unable to|got a) .*", "", detail["msg"])
    return expected.replace("a valid integer", "a whole number").replace("a valid ", "a ")


def _keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, Section):
            yield from _keys(type(field.default), f"{prefix}{name}.")


def _fields_under(key: Key) -> list[str]:
    """The field names of the sections that can appear at `key`, looking inside lists, dicts and unions."""

    def sections(annotation: Any) -> list[type[Section]]:
        if isinstance(annotation, type) and issubclass(annotation, Section):
            return [annotation]
        return [section for inner in get_args(annotation) for section in sections(inner)]

    candidates: list[type[Section]] = [Config]
    for part in key:
        fields = [section.model_fields[part] for section in candidates if part in section.model_fields]
        candidates = [section for field in fields for section in sections(field.annotation)] or candidates
    return [name for section in candidates for name in section.model_fields]


def _suggest_option(key: Key, raw: Any) -> str:
    """The options of a registered objective are not in the schema."""
    if key[:-1] != ("objective",) or not (registered := REGISTERED["objective"].get(raw["objective"].get("kind"))):
        return ""
    hint = did_you_mean(key[-1], registered.options).replace("mean ", "mean objective.")
    return hint or f"; the keys here are {', '.join(['kind', *registered.options])}"


def _suggest_key(key: Key) -> str:
    word, parent = str(key[-1]), "".join(f"{part}." for part in key[:-1])
    foreign = "eval_batch_size" if key == ("eval", "batch_size") else word
    ours, advice = foreign_keys.our_key(foreign), foreign_keys.advice_for(foreign)
    if len(key) > 2 and not (ours or "").startswith(parent):
        return did_you_mean(word, _fields_under(key[:-1]))
    if ours:
        return f"; did you mean {ours}?" + (f" {advice[0].upper()}{advice[1:]}" if advice else "")
    if word in _keys() and not parent:
        return f"; in a file, {word} is written as nested keys"
    elsewhere = [known for known in _keys() if known.endswith(f".{word}")]
    if elsewhere:
        return f"; did you mean {' or '.join(elsewhere)}?"
    if reason := foreign_keys.why_needless(word):
        return f"; it is not needed, because {reason}"
    if advice:
        return f"; {advice}"
    siblings = [known.removeprefix(parent) for known in _keys() if known.rpartition(".")[0] == parent[:-1]]
    hint = did_you_mean(word, siblings).replace("mean ", f"mean {parent}")
    return hint or f"; the keys here are {', '.join(siblings)}"
