"""Writes the tables of config.md from the schema and from src/samestep/config/meanings.yaml.

Each table stands under a comment with the keys that it takes. A key goes to the table that names it most closely.
"""

import json
import re
from pathlib import Path

import yaml

from samestep.config.json_schema import json_schema, keys, meanings
from samestep.config.schema import READING, Section

PAGE = Path(__file__).with_name("config.md")
TABLE = re.compile(r"^<!-- keys: (.+) -->\n(?:\|.*\n)*", re.MULTILINE)
HEAD = "| Key | Type | Default | Meaning |\n| --- | --- | --- | --- |\n"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
WORDS = {"integer": "integer", "number": "number", "string": "text", "boolean": "boolean", "object": "mapping"}


def forms(schema):
    """The words for what a key takes."""
    if "anyOf" in schema:
        words = list(dict.fromkeys(word for each in schema["anyOf"] for word in forms(each)))
        if words[:2] == ["text", "source"]:
            return words[1:]
        lists = [each for each in schema["anyOf"] if each.get("type") == "array"]
        if lists and lists[0]["items"] in schema["anyOf"] and "enum" in lists[0]["items"]:
            return [word.replace("list of", "any of") for word in words if word not in forms(lists[0]["items"])]
        single = lists and " or ".join(forms(lists[0]["items"]))
        return ["a list" if word == f"list of {single}" and single in words else word for word in words]
    if "$ref" in schema:
        return ["source" if schema["$ref"].endswith("/Source") else "section"]
    if "enum" in schema or "const" in schema:
        return [f"`{each}`" for each in schema.get("enum") or [schema["const"]]]
    if "title" in schema:
        return [schema["title"]]
    kind = schema["type"][0] if isinstance(schema["type"], list) else schema["type"]
    if kind == "null":
        return ["`null`"]
    if kind == "array":
        if "prefixItems" in schema:
            return [f"{len(schema['prefixItems'])} of {forms(schema['prefixItems'][0])[0]}"]
        return [f"list of {(', ' if 'enum' in schema['items'] else ' or ').join(forms(schema['items']))}"]
    bounds = [f"{sign}{schema[key]:g}" for key, sign in BOUNDS.items() if key in schema and kind != "boolean"]
    return [f"{WORDS[kind]} {', '.join(bounds)}".strip()]


def row(key, schema):
    default = ""
    if "default" in schema:
        value = schema["default"]
        written = yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
        default = f"`{json.dumps(value).replace('e-0', 'e-') if isinstance(value, float) else written}`"
    words = [word for word in forms(schema) if word != "`null`" or default != "`null`"]
    if "." not in key:  # the schema is lenient here for the sake of YAML, which the page need not teach
        words = [word for word in words if word != "`null`"]
    if key in ("output", "resume.run"):
        words = ["text"]
    return f"| `{key}` | {', '.join(words)} | {default} | {meanings()[key]} |\n"


def documented():
    """The keys that have a row, with their schemas, in the order of meanings.yaml."""
    rows = {
        key: schema
        for key, schema, field in keys(json_schema())
        if key.removeprefix("SOURCE.") not in READING and ("." in key or not isinstance(field.default, Section))
    }
    if odd := rows.keys() ^ meanings().keys():
        raise SystemExit(f"meanings.yaml and the schema differ in these keys: {', '.join(sorted(odd))}")
    return {key: rows[key] for key in meanings() if not key.startswith("objective.rewards[]")}  # as eval.scores[]


def page():
    text, rows = PAGE.read_text(encoding="utf-8"), documented()
    named = [name for table in TABLE.findall(text) for name in table.split()]
    homes = {key: max((name for name in named if re.match(rf"{name}\b", key)), key=len) for key in rows}

    def table(found):
        lines = (row(key, rows[key]) for name in found[1].split() for key in rows if homes[key] == name)
        return f"<!-- keys: {found[1]} -->\n{HEAD}{''.join(lines)}"

    return TABLE.sub(table, text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
