"""The progress bar, for a terminal or a notebook."""

import html
import math
import time
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from samestep.console import in_notebook, is_live, terminal

_REDRAW_SECONDS = 0.5


class Bar:
    """The base class draws nothing, which suits output to a file."""

    is_drawn = False

    def show(self, step: int, total: int, summary: str) -> None:
        """Update the bar. The first call starts it."""

    def close(self) -> None:
        """Stop updating, and leave the bar on the screen."""


def make_bar() -> Bar:
    return _NotebookBar() if in_notebook() else _TerminalBar() if is_live() else Bar()


class _TerminalBar(Bar):
    is_drawn = True

    def __init__(self) -> None:
        self._progress = Progress(
            TextColumn("{task.completed}/{task.total}"),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.fields[summary]}", markup=False),
            console=terminal,
            expand=True,
            refresh_per_second=1 / _REDRAW_SECONDS,
        )
        self._task = self._progress.add_task("", summary="")

    def show(self, step: int, total: int, summary: str) -> None:
        self._progress.update(self._task, completed=step, total=total, summary=summary)
        self._progress.start()

    def close(self) -> None:
        self._progress.stop()


class _NotebookBar(Bar):
    """Plain HTML that is updated in place. It needs no widgets, and survives reopening the notebook."""

    is_drawn = True

    def __init__(self) -> None:
        self._handle: Any = None
        self._latest: tuple[int, int, str] | None = None
        self._drawn_at = -math.inf

    def show(self, step: int, total: int, summary: str) -> None:
        self._latest = step, total, summary
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        if self._latest is None:
            return
        step, total, summary = self._latest
        text = f"{step}/{total}  {summary}"
        bar = f'<progress value="{step}" max="{total}" style="width: 20em; vertical-align: middle"></progress>'
        bundle = {"text/plain": text, "text/html": f'{bar} <span style="white-space: pre">{html.escape(text)}</span>'}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
        self._drawn_at = time.monotonic()
