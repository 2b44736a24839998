"""A translation as a YAML file, whose comments say where each key comes from and which keys are left out."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from samestep.config.translate.translation import Translation


def to_text(translation: Translation, config: Mapping[str, Any]) -> str:
    """`config` is the translation's, with its paths as the file is to have them."""
    lines = [
        f"# Translated from a config of {translation.trainer}. Each comment names the keys that a value comes from."
    ]
    lines += _comments(f"{note}." for note in translation.notes)
    for name, value in config.items():
        lines += ["", *_entry(translation, name, value, name)]
    for title, reasons in (("Not supported", translation.unsupported), ("Not needed", translation.needless)):
        if reasons:
            lines += ["", f"# {title}:", *_comments(by_reason(reasons), "#   ")]
    return "\n".join(lines) + "\n"


def by_reason(reasons: Mapping[str, str]) -> Iterator[str]:
    """A line for each reason, with its keys. No value is shown, because one may be a secret."""
    for reason in dict.fromkeys(reasons.values()):
        yield f"{_listed(key for key in reasons if reasons[key] == reason)}: {reason}"


def _entry(translation: Translation, name: str, value: Any, key: str, indent: str = "") -> Iterator[str]:
    comment = ""
    if origins := translation.origins.get(key):
        comment = f" # {_listed(origins)}"
    elif key in translation.origins:
        comment = f" # {translation.trainer}'s default"
    if any(other.startswith(f"{key}.") for other in translation.values):
        yield f"{indent}{_flow(name)}:{comment}"
        for inner, item in value.items():
            yield from _entry(translation, inner, item, f"{key}.{inner}", indent + "  ")
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield f"{indent}{_flow(name)}:{comment}"
        yield from (f"{indent}  - {_flow(item)}" for item in value)
    else:
        yield f"{indent}{_flow(name)}: {_flow(value)}{comment}"


class _Dumper(yaml.SafeDumper):
    """Quotes each string that samestep would read as something else, and keeps it on one line."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[a-zA-Z_/][\w./@-]*|[\d.]+( [a-z]+|%)", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _flow(value: Any) -> str:
    text = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, width=1 << 30, allow_unicode=True, sort_keys=False
    )
    return text.strip()[1:-1]


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(key if re.fullmatch(r"[\w.\[\]-]+", key) else json.dumps(key) for key in keys)


def _comments(sentences: Iterable[str], prefix: str = "# ") -> Iterator[str]:
    for sentence in sentences:
        one_line = " ".join(sentence.split())
        yield from textwrap.wrap(
            one_line,
            120,
            initial_indent=prefix,
            subsequent_indent=prefix + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
