"""Parsing YAML, JSON and TOML configs, with duplicate keys refused and with limits on size and depth."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from samestep.errors import InputError, first_line

MAX_BYTES = 4 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 50

_TOO_LARGE = f"it is larger than {MAX_BYTES >> 20} MiB"
_TOO_MANY = f"it has more than {MAX_VALUES:,} keys and values"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*)$")
_FLOAT = re.compile(r"([-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf|\.nan)$")


class LimitError(ValueError):
    """A config or a control file exceeds one of the limits above."""


class _Loader(yaml.SafeLoader):
    """Overrides YAML 1.1, in which 1e-5 is a string, 010 is 8, 2026-01-01 is a date and a key may repeat."""

    _parsed_values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._parsed_values += 1  # PyYAML is slow, so do not parse the rest of a file that will be refused
        if self._parsed_values > MAX_VALUES:
            raise LimitError(_TOO_MANY)
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        check_limits(node)  # before construction, which expands merge keys
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, _duplicate_key(key.value), key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if rule[0].removeprefix(_TAG) not in ("int", "float", "timestamp")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))


def _duplicate_key(key: str) -> str:
    return f"the key {key} is given twice"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(_duplicate_key(key))
        mapping[key] = value
    return mapping


def check_limits(root: Any) -> None:
    """Refuse a config, or a YAML node, that is too large or too deep. An alias counts each time that it is used."""
    pending, values, characters = [(root, 0)], 1, 0
    while pending:
        item, depth = pending.pop()
        if isinstance(item, yaml.MappingNode):
            item = [node for pair in item.value for node in pair]
        elif isinstance(item, yaml.Node):
            item = item.value
        elif isinstance(item, Mapping):
            item = [*item, *item.values()]
        if isinstance(item, str):
            characters += len(item)
        elif isinstance(item, list | tuple):
            if depth == MAX_DEPTH:
                raise LimitError(f"{_TOO_DEEP}, or contains itself")
            values += len(item)
            pending += [(child, depth + 1) for child in item]
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise LimitError(f"{_TOO_MANY if values > MAX_VALUES else _TOO_LARGE}, counting each use of an alias")


def parse(content: bytes | str, suffix: str = ".yaml") -> Any:
    """Parse a config within the limits. Raises ValueError or YAMLError."""
    if len(content) > MAX_BYTES:
        raise LimitError(_TOO_LARGE)
    text = content if isinstance(content, str) else content.decode("utf-8-sig")
    try:
        if suffix not in (".json", ".toml"):
            return yaml.load(text, _Loader)
        value = json.loads(text, object_pairs_hook=_without_duplicates) if suffix == ".json" else tomllib.loads(text)
    except RecursionError:
        raise LimitError(_TOO_DEEP) from None
    check_limits(value)
    return value


def read_file(path: Path) -> dict[str, Any]:
    try:
        if (path / "run.json").is_file():
            raise InputError(
                f"{path} is a run folder, and its config is {path / 'config.yaml'}. "
                f"To replay a bitwise run, use: samestep verify {path} --replay"
            )
        with path.open("rb") as stream:
            return _as_mapping(parse(stream.read(MAX_BYTES + 1), path.suffix.lower()))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {first_line(error)}") from None


def read_yaml(content: bytes) -> dict[str, Any]:
    try:
        return _as_mapping(parse(content))
    except (UnicodeError, yaml.YAMLError) as error:
        raise InputError(f"it is not YAML: {getattr(error, 'problem', None) or first_line(error)}") from None
    except ValueError as error:
        raise InputError(first_line(error)) from None


def _as_mapping(content: Any) -> dict[str, Any]:
    if not isinstance(content, dict | None):
        raise ValueError("it should be a mapping of keys to values")
    return content or {}


def read_override(override: str) -> tuple[list[str], Any]:
    """Split `KEY=VALUE` into the parts of the dotted key and the parsed value."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"{override!r} is not KEY=VALUE, such as optimizer.lr=1e-4")
    structured = text.startswith(("[", "{", "'", '"'))
    try:
        value = parse(text)
    except ValueError as error:
        raise InputError(f"the value of {key}: {error}") from None
    except yaml.YAMLError as error:
        if structured:
            raise InputError(f"{override}: {getattr(error, 'problem', error)}") from None
        value = text  # such as the glob *.jsonl, which YAML takes for an alias
    if " #" in text and not structured:
        value = text  # a command line has no comments
    return key.split("."), value
