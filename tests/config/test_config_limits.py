"""A config or control file beyond the limits in docs/limits.md is refused, and one within them loads."""

import json

import pytest

from samestep import InputError
from samestep.config import load_config, syntax
from samestep.config.live_control import read_control


def expanding(first, later):
    """Nine anchors, each of which uses the one before it ten times."""
    anchors = [f"&a{level} " + later.format(", ".join([f"*a{level - 1}"] * 10)) for level in range(1, 9)]
    return f"junk: [&a0 {first}, {', '.join(anchors)}]"


TOO_MANY, TOO_DEEP, TOO_LARGE = "more than 100,000 keys and values", "more than 50 levels", "larger than 4 MiB"
BEYOND_LIMITS = {
    "aliases": (expanding("[x, x]", "[{}]"), TOO_MANY),
    "merge keys": (expanding("{x: 1}", "{{<<: [{}]}}"), TOO_MANY),
    "aliases of a long text": (f"junk: [&a {'x' * 10_000}, {'*a, ' * 1000}]", TOO_LARGE),
    "a cycle": ("model: &a {lora: *a}", "contains itself"),
    "a cycle of merge keys": ("model: &a {<<: *a}", "contains itself"),
    "51 levels": ("a: " + "[" * 50 + "]" * 50, TOO_DEEP),
    "unclosed brackets": ("a: " + "[" * 5000, TOO_DEEP),
    "a large file": ("# " + "x" * (4 << 20), TOO_LARGE),
}


@pytest.mark.parametrize("case", BEYOND_LIMITS)
def test_yaml_beyond_a_limit_is_refused_as_a_config_an_override_or_a_control_file(write, case):
    text, message = BEYOND_LIMITS[case]
    with pytest.raises(InputError, match=message):
        load_config(write("a.yaml", text))
    with pytest.raises(InputError, match=message):
        load_config(None, [f"model.overrides={text}"])
    with pytest.raises(InputError, match=message):
        read_control(text.encode())


def test_parsing_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(syntax, "MAX_VALUES", 100)
    with pytest.raises(syntax.LimitError):  # and not the syntax error at the end
        syntax.parse("- 1\n" * 200 + "}")


def test_json_toml_and_python_configs_have_the_same_limits(write):
    cycle = {}
    cycle["model"] = cycle
    wide = {"model": {"overrides": {"a": [0] * 100_000}}}
    deep = "[" * 5000 + "]" * 5000
    sources = [(cycle, TOO_DEEP), (wide, TOO_MANY), (write("wide.json", json.dumps(wide)), TOO_MANY)]
    sources += [(write("deep.json", deep), TOO_DEEP), (write("deep.toml", f"a = {deep}"), TOO_DEEP)]
    for source, message in sources:
        with pytest.raises(InputError, match=message):
            load_config(source)
    with pytest.raises(InputError, match=TOO_DEEP):
        load_config(None, ["model.overrides" + ".a" * 2000 + "=1"])


def test_anchors_merge_keys_and_ten_thousand_sources_are_within_the_limits(write):
    text = "data:\n  train: [&a {path: a.csv, encoding: cp1252}, {<<: *a, path: b.csv}]\n  eval: [*a]"
    data = load_config(write("a.yaml", text)).data
    assert [source.encoding for source in (*data.train, *data.eval)] == ["cp1252"] * 3
    sources = [{"path": f"s3://bucket/{n:0100}.jsonl", "name": str(n), "weight": 1} for n in range(10_000)]
    assert len(load_config(write("a.json", json.dumps({"data": {"train": sources}}))).data.train) == 10_000
