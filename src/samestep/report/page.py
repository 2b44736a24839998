"""Renders the report as one HTML file that embeds its script and data, and loads nothing else."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources
from importlib.util import find_spec

from jinja2 import Environment, StrictUndefined

from samestep.errors import InputError
from samestep.report import charts, comparison, tables
from samestep.report.run import RunData
from samestep.version import installed_version


def plotly_script() -> str:
    if find_spec("plotly") is None:
        raise InputError("samestep report needs plotly: pip install plotly")
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()


def render(runs: Sequence[RunData], library: str, sort: str | None = None) -> str:
    sections = charts.curves(runs)
    timed = {run.name: run.seconds for run in runs if run.seconds}
    shares = {name: {phase: s / sum(items.values()) for phase, s in items.items()} for name, items in timed.items()}
    sections["time"] = [charts.time_split(shares)] if shares else []
    chart_data = json.dumps({name: [*map(vars, items)] for name, items in sections.items()}, separators=(",", ":"))

    files = resources.files("samestep.report")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    text = environment.from_string(files.joinpath("page.html").read_text(encoding="utf-8")).render(
        runs=runs,
        rows=comparison.rows(runs, sort),
        sections=sections,
        timed=timed,
        shares=shares,
        tables=tables,
        color=charts.color,
        written=f"samestep {installed_version()}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        chart_data=chart_data.replace("<", r"\u003c"),  # otherwise a name could close the script element
        library=library,
        script=files.joinpath("page.js").read_text(encoding="utf-8"),
    )
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be encoded as UTF-8
