"""Writes the table of models.md from the tests' lists of model families.

Causal language models come from tests/families.py, and their parallel axes from the cases of
tests/parallel/test_axes.py. Any other model is a line of `families.OTHERS`.
"""

import re
import runpy
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("models.md")
TESTS = Path(__file__).parents[1] / "tests"
TABLE = re.compile(r"(?<=<!-- families -->\n)(?:\|.*\n)*")
HEAD = "| `model_type` | Input | Micro-batches | Tested axes |\n| --- | --- | --- | --- |\n"
MODEL_AXES = ("tensor", "context", "pipeline", "expert")


def tested_axes(families):
    """The model-parallel axes of each model type, each with whether it takes a tensor plan from the user."""
    cases = runpy.run_path(str(TESTS / "parallel" / "test_axes.py"))
    layouts = [(family, {axis: 2}) for axis, names in cases["ALONE"].items() for family in names]
    layouts += [getattr(case, "values", case) for case in (*cases["THREE"], *cases["OPTIONS"])]
    axes = {}
    for family, layout in layouts:
        of_type = axes.setdefault(families.model_type(family), {})
        for axis in layout.keys() & MODEL_AXES:
            of_type[axis] = of_type.get(axis, True) and axis == "tensor" and "tensor_plan" in layout
    return axes


def paths(families):
    """Each model type, with its input, its kind of micro-batch and its axes."""
    axes = tested_axes(families)
    for family in families.FAMILIES | families.VARIANTS:
        model_type = families.model_type(family)
        batches = "padded" if family in families.UNPACKABLE else "packed" + ", hybrid" * (family in families.HYBRID)
        tested = axes.get(model_type, {})
        names = [axis + " (with a plan)" * tested[axis] for axis in MODEL_AXES if axis in tested]
        yield model_type.removesuffix("_text"), families.Path("text", batches, ", ".join(["FSDP", *names]))
    yield from families.OTHERS.items()


def page():
    import families

    rows = {}  # model types that run alike share a row
    for model_type, path in paths(families):
        rows.setdefault(path, set()).add(f"`{model_type}`")
    order = sorted(rows, key=lambda path: (path.input != "text", path.input, path.batches, -len(path.axes), path.axes))
    lines = (f"| {', '.join(sorted(rows[path]))} | {' | '.join(path)} |\n" for path in order)
    return TABLE.sub(HEAD + "".join(lines), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    sys.path.insert(0, str(TESTS))
    PAGE.write_text(page(), encoding="utf-8")
