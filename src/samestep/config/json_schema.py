"""The config as a JSON Schema, for editors and docs/config.md. It omits the rules that involve several keys."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib import resources
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from samestep.config.duration import NUMBER, UNITS
from samestep.config.schema import READING, Config, Section, Source
from samestep.config.syntax import read_yaml

TITLE = "A samestep config"
Schema = dict[str, Any]
_ANNOTATIONS = ("description", "default")
_DIGITS = r"(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?"


@cache
def meanings() -> dict[str, str]:
    """What each key does, in Markdown."""
    return read_yaml(resources.files("samestep.config").joinpath("meanings.yaml").read_bytes())


def sections(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, type[Section]]]:
    """Yield each section's class with the prefix of its keys, such as `optimizer.groups[].`."""

    def nested(annotation: Any, key: str) -> Iterator[tuple[str, type[Section]]]:
        if isinstance(annotation, type) and issubclass(annotation, Section):
            yield from sections(annotation, "SOURCE." if annotation is Source else f"{key}.")
        origin = get_origin(annotation)
        for inner in get_args(annotation):
            yield from nested(inner, key + ("[]" if origin is list else ".NAME" if origin is dict else ""))

    yield prefix, section
    for name, field in section.model_fields.items():
        yield from nested(field.annotation, prefix + name)


def json_schema() -> Schema:
    schema: Schema = Config.model_json_schema(schema_generator=_LenientGenerator) | {"title": TITLE}
    for key, entry, field in keys(schema):
        shared = key.removeprefix("SOURCE.")
        if meaning := meanings().get(f"data.{shared}" if shared in READING else key):
            entry["description"] = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", meaning)
        if not field.is_required() and not isinstance(field.default, Section):
            entry["default"] = TypeAdapter(field.rebuild_annotation()).dump_python(field.default, mode="json")
    for name, entry in schema["properties"].items():
        if name != "seed":  # a section whose keys are all commented out is null, and a folder's name may be a number
            forms = entry.pop("anyOf", None) or [
                {key: entry.pop(key) for key in list(entry) if key not in _ANNOTATIONS}
            ]
            entry["anyOf"] = [*forms, {"type": "integer" if name == "output" else "null"}]
    schema["$defs"]["Resume"]["properties"]["run"]["anyOf"].append({"type": "integer"})
    return {"$schema": _LenientGenerator.schema_dialect, **schema}


def keys(schema: Schema) -> Iterator[tuple[str, Schema, Any]]:
    """Yield each dotted key, with its entry in `schema` and its pydantic field."""
    for prefix, section in dict(sections()).items():
        properties = (schema if section is Config else schema["$defs"][section.__name__])["properties"]
        for name, field in section.model_fields.items():
            yield prefix + name, properties[name], field


class _LenientGenerator(GenerateJsonSchema):
    """Also accepts the strings that the loader converts, because an editor may parse `1e-4` or `yes` as a string.

    Custom validators are called on sample values to find what they accept, so a new one needs no code here.
    """

    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": rf"^[-+]?{_DIGITS}$"}

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": rf"^[-+]?{_DIGITS}$"}

    def bool_schema(self, schema: Any) -> Schema:
        words = _any_case("true|false|yes|no|on|off|t|f|y|n|0|1")
        return {"type": ["boolean", "string", "integer"], "pattern": f"^({words})$", "minimum": 0, "maximum": 1}

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_wrap_schema(self, schema: Any) -> Schema:
        return {"anyOf": [self.generate_inner(schema["schema"]), {"type": "string", "title": "registered name"}]}

    def function_before_schema(self, schema: Any) -> Schema:
        inner, check = self.generate_inner(schema["schema"]), schema["function"]["function"]
        results = [(sample, _try_validator(check, sample)) for sample in ("a", 1, dict[str, Any]())]
        if any(result == [sample] for sample, result in results):
            return {"anyOf": [inner["items"], inner]}
        return inner if results[0][1] in ("a", None) else {"anyOf": [{"type": "string", "minLength": 1}, inner]}

    def function_plain_schema(self, schema: Any) -> Schema:
        check = schema["function"]["function"]
        units = [_any_case(f"{unit[:-1]}s?") for unit in UNITS if _try_validator(check, f"1 {unit}")]
        units += ["%"] * bool(_try_validator(check, "1%"))
        pattern = rf"^\s*{_any_case(NUMBER)}\s*([kmbtKMBT](\s+|$))?({'|'.join(units)})?\s*$"
        least = 0 if _try_validator(check, 0) else 1
        duration = {"title": "duration", "type": ["integer", "string"], "minimum": least, "pattern": pattern}
        others: list[Schema] = (
            [{"type": "array", "items": duration, "minItems": 1}] if _try_validator(check, [1]) else []
        )
        others += [{"const": "auto"}] if _try_validator(check, "auto") else []
        return {"anyOf": [duration, *others]} if others else duration


def _try_validator(check: Callable[[object], object], value: object) -> object:
    try:
        return check(value)
    except ValueError:
        return None


def _any_case(pattern: str) -> str:
    """Make a pattern case-insensitive. JSON Schema's patterns have no flags."""
    return re.sub(r"(?<!\\)[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
