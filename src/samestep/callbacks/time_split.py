"""Writes timers.json: each rank's time per phase, and the straggler that delays the other ranks, if any."""

import json
import logging
import socket
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from samestep import storage
from samestep.callbacks.base import Callback, State
from samestep.distributed import World
from samestep.errors import why_unwritten
from samestep.storage import Place
from samestep.timers import PHASES, Timers
from samestep.types import Record

log = logging.getLogger(__name__)

FORMAT = 1
_EVERY_STEPS = 100
_MAX_STARTS = 100
# In the other phases the ranks wait for each other, so a slow rank does not stand out there.
_INDEPENDENT_PHASES = ("data", "forward", "callbacks")
_MIN_LAG_FRACTION = 0.05  # of the total time


class TimeSplit(Callback):
    """Runs on every rank. Only rank 0 has a `summary`, which covers this start of the run."""

    def __init__(self, timers: Timers, world: World, file: Path) -> None:
        self.summary: dict[str, Any] | None = None
        self._timers, self._world, self._file = timers, world, file
        self._history: dict[str, Any] | None = None  # Earlier starts, or None if this rank does not write the file.

    def on_start(self, state: State) -> None:
        self._first_step, self._last_step = state.step + 1, state.step
        if self._world.rank == 0:
            self._history = self._read() if state.step else _NO_HISTORY

    def on_metrics(self, state: State, record: Record) -> None:
        if record["kind"] == "train":
            self._last_step = record["step"]
            if record["step"] % _EVERY_STEPS == 0:
                self.write()

    def on_save(self, state: State, path: Place) -> None:
        self.write()

    def write(self) -> None:
        """Write the times measured so far. A collective."""
        local = {"rank": self._world.rank, "host": socket.gethostname(), "seconds": dict(self._timers.seconds)}
        if not (ranks := self._world.gather(local)):
            return
        self.summary = {"first_step": self._first_step, "last_step": self._last_step, **summarize(ranks)}
        if (history := self._history) is None:
            return
        phases = self.summary["phases"]
        content = {
            "format": FORMAT,
            "seconds": {name: history["seconds"].get(name, 0) + phases[name]["mean_s"] for name in phases},
            "starts": [*history["starts"], self.summary][-_MAX_STARTS:],
            "ranks": ranks,
        }
        try:
            storage.write_text(self._file, json.dumps(content))
        except OSError as error:
            self._history = None
            log.warning(f"{self._file.name} is no longer written: {why_unwritten(error)}")

    def _read(self) -> dict[str, Any] | None:
        try:
            saved = json.loads(self._file.read_text())
            if saved["format"] != FORMAT:
                log.warning(f"{self._file.name} has format {saved['format']}, so it is left as it is")
                return None
            return {"seconds": {name: float(s) for name, s in saved["seconds"].items()}, "starts": [*saved["starts"]]}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            log.warning(f"{self._file.name} cannot be read, so it starts afresh")
        return _NO_HISTORY


_NO_HISTORY: dict[str, Any] = {"seconds": {}, "starts": []}


def summarize(ranks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    phases = {}
    for name in PHASES:
        spent = [rank["seconds"][name] for rank in ranks]
        slowest = spent.index(max(spent))
        phases[name] = {"mean_s": fmean(spent), "min_s": min(spent), "max_s": max(spent), "slowest_rank": slowest}
    return {"processes": len(ranks), "phases": phases, "straggler": _straggler(ranks)}


def _straggler(ranks: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    slowest = max(ranks, key=lambda rank: sum(rank["seconds"][name] for name in _INDEPENDENT_PHASES))
    others = [rank["seconds"] for rank in ranks if rank is not slowest]
    if not others:
        return None
    lags = {name: slowest["seconds"][name] - median(other[name] for other in others) for name in _INDEPENDENT_PHASES}
    if (behind := sum(lags.values())) <= _MIN_LAG_FRACTION * sum(slowest["seconds"].values()):
        return None
    phase = max(lags, key=lags.__getitem__)
    return {"rank": slowest["rank"], "host": slowest["host"], "phase": phase, "behind_s": behind}
