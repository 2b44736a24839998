"""The table at the top of the report: a row for each run, with the keys in which the runs differ, best run first."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from samestep.config.schema.objective import MAXIMIZED
from samestep.config.schema.run import MINIMIZED
from samestep.errors import InputError, did_you_mean
from samestep.report import tables
from samestep.report.run import RunData
from samestep.types import TRAIN_SAMPLE

_TRAINING = "train_"
_NAMES_OF_A_RUN = ("output", "log.name")  # They differ in every sweep, and the first column has the name already.


class Cell(NamedTuple):
    text: str
    number: float | None = None  # what the page sorts the column by. Without one it sorts by the text


class Row(NamedTuple):
    number: int  # the run's place on the command line, which decides its color
    run: RunData
    cells: dict[str, Cell]  # by column


def rows(runs: Sequence[RunData], sort: str | None = None) -> list[Row]:
    """Sorted by the last value of the metric `sort`, or else of the loss. Runs that lack it come last."""
    known = _metrics(runs)
    sort = sort and re.sub("^eval[_/](?!s$)", "", sort)  # as transformers and the trackers write it
    sort = next((name for name in (sort or "loss", _TRAINING + (sort or "loss")) if name in known), sort)
    if sort and sort not in known:
        raise InputError(f"--sort {sort}: no run has recorded that metric{did_you_mean(sort, known)}")
    shown = [name for name in known if name in ("train_loss", "loss", "wer", *MAXIMIZED, sort)]
    differing = {key: values for key, values in tables.settings(runs)[0].items() if key not in _NAMES_OF_A_RUN}
    result = []
    for number, run in enumerate(runs):
        cells = {"State": Cell("finished" if run.finished else "not finished")}
        cells |= {key: _setting(values[number]) for key, values in differing.items()}
        cells |= {_title(name): _metric(run, name) for name in shown}
        result.append(Row(number, run, cells | _progress(run)))
    if sort is None:
        return result
    name = sort.removeprefix(_TRAINING).partition("/")[0]
    sign = 1 if name in MINIMIZED or name.endswith(("loss", "_s")) else -1
    values = [row.cells[_title(sort)].number for row in result]
    return sorted(result, key=lambda row: math.inf if (value := values[row.number]) is None else sign * value)


def _metrics(runs: Sequence[RunData]) -> list[str]:
    """The training metrics, which get a prefix, and then the held-out ones."""
    curves = sorted((key for run in runs for key in run.records.curves), key=lambda key: key[1] is not None)
    return list(
        dict.fromkeys(metric if name else _TRAINING + metric for metric, name in curves if name != TRAIN_SAMPLE)
    )


def _title(metric: str) -> str:
    return f"Last {metric.removeprefix(_TRAINING)}" if metric.startswith(_TRAINING) else f"Held-out {metric}"


def _metric(run: RunData, metric: str) -> Cell:
    """The last value of each evaluation set, which sort by their mean."""
    last = {
        name: curve.last
        for (key, name), curve in run.records.curves.items()
        if (key if name else _TRAINING + key) == metric and name != TRAIN_SAMPLE and curve.last is not None
    }
    text = ", ".join(f"{name} {value:.4g}" if len(last) > 1 else f"{value:.4g}" for name, value in last.items())
    return Cell(text, fmean(last.values()) if last else None)


def _setting(text: str) -> Cell:
    try:
        return Cell(text, float(text))
    except ValueError:
        return Cell(text)


def _progress(run: RunData) -> dict[str, Cell]:
    records, seconds = run.records, sum(run.seconds.values())
    seen = records.curves.get(("tokens_seen", None))
    counts = {
        "Steps": records.step,
        "Skipped": len(records.skipped),
        "Tokens": int(seen.last or 0) if seen else records.tokens,
    }
    cells = {name: Cell(f"{count:,}", count) for name, count in counts.items()}
    return cells | {"Time": Cell(tables.span(seconds), seconds) if seconds else Cell("")}
