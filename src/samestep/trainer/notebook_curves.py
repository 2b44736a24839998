"""Shows the run's curves in a notebook, and redraws them as it trains."""

import html
import io
import json
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.callbacks.base import Callback, State
from samestep.report import charts, svg
from samestep.report.run import RunData
from samestep.types import Record

_REDRAW_SECONDS = 2.0
_MOST_CHARTS = 6


class NotebookCurves(Callback):
    """It starts after `MetricsFile`, which has then cut `metrics` back to the step that the run resumes from."""

    def __init__(self, metrics: Path) -> None:
        self._metrics, self._run = metrics, RunData(metrics.parent, metrics.parent.name)
        self._new_lines: list[str] = []
        self._handle: Any = None
        self._drawn_at = 0.0

    def on_start(self, state: State) -> None:
        from IPython.display import display

        with suppress(OSError), self._metrics.open("rb") as stream:  # `MetricsFile` reports any error
            self._run.records.read(stream)
        self._handle = display(self._bundle(), raw=True, display_id=True)

    def on_metrics(self, state: State, record: Record) -> None:
        self._new_lines.append(json.dumps(record))
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._redraw()

    def on_end(self, state: State) -> None:
        self._redraw()

    def _redraw(self) -> None:
        if self._handle is not None:
            self._run.records.read(io.BytesIO("\n".join(self._new_lines).encode()))
            self._new_lines, self._drawn_at = [], time.monotonic()
            self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        shown = charts.curves([self._run])["learning"][:_MOST_CHARTS]
        drawings = (svg.draw(replace(chart, title=html.escape(chart.title))) for chart in shown)
        return {
            "text/plain": "Curves: " + ", ".join(chart.title for chart in shown),
            "text/html": f'<div style="display: flex; flex-wrap: wrap">{"".join(drawings)}</div>',
        }
