"""timers.json: where each rank's time went, and which rank holds up the others."""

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
_MOST_STARTS = 100
# In the other phases the ranks wait for one another, so there the slowest does not stand out.
_OWN_PACE = ("data", "forward", "callbacks")
_LEAST_LAG = 0.05  # of all the time


class TimeSplit(Callback):
    """Every rank has one. Only rank 0's has a `summary`, which is of this start."""

    def __init__(self, timers: Timers, world: World, file: Path) -> None:
        self.summary: dict[str, Any] | None = None
        self._timers, self._world, self._file = timers, world, file
        self._earlier: dict[str, Any] | None = None  # None while nothing is to be written

    def on_start(self, state: State) -> None:
        self._first_step, self._last_step = state.step + 1, state.step
        if self._world.rank == 0:
            self._earlier = self._read() if state.step else _NONE

    def on_metrics(self, state: State, record: Record) -> None:
        if record["kind"] == "train":
            self._last_step = record["step"]
            if record["step"] % _EVERY_STEPS == 0:
                self.write()

    def on_save(self, state: State, path: Place) -> None:
        self.write()

    def write(self) -> None:
        """What the timers have settled so far. Every rank calls it."""
        own = {"rank": self._world.rank, "host": socket.gethostname(), "seconds": dict(self._timers.seconds)}
        if not (ranks := self._world.gather(own)):
            return
        self.summary = {"first_step": self._first_step, "last_step": self._last_step, **summarise(ranks)}
        if (earlier := self._earlier) is None:
            return
        phases = self.summary["phases"]
        content = {
            "format": FORMAT,
            "seconds": {name: earlier["seconds"].get(name, 0) + phases[name]["mean_s"] for name in phases},
            "starts": [*earlier["starts"], self.summary][-_MOST_STARTS:],
            "ranks": ranks,
        }
        try:
            storage.write_text(self._file, json.dumps(content))
        except OSError as error:
            self._earlier = None
            log.warning(f"{self._file.name} is no longer written: {why_unwritten(error)}")

    def _read(self) -> dict[str, Any] | None:
        try:
            found = json.loads(self._file.read_text())
            if found["format"] != FORMAT:
                log.warning(f"{self._file.name} has format {found['format']}, so it is left as it is")
                return None
            return {"seconds": {name: float(s) for name, s in found["seconds"].items()}, "starts": [*found["starts"]]}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            log.warning(f"{self._file.name} cannot be read, so it starts afresh")
        return _NONE


_NONE: dict[str, Any] = {"seconds": {}, "starts": []}


def summarise(ranks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    phases = {}
    for name in PHASES:
        spent = [rank["seconds"][name] for rank in ranks]
        slowest = spent.index(max(spent))
        phases[name] = {"mean_s": fmean(spent), "min_s": min(spent), "max_s": max(spent), "slowest_rank": slowest}
    return {"processes": len(ranks), "phases": phases, "straggler": _straggler(ranks)}


def _straggler(ranks: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    slowest = max(ranks, key=lambda rank: sum(rank["seconds"][name] for name in _OWN_PACE))
    others = [rank["seconds"] for rank in ranks if rank is not slowest]
    if not others:
        return None
    lags = {name: slowest["seconds"][name] - median(other[name] for other in others) for name in _OWN_PACE}
    if (behind := sum(lags.values())) <= _LEAST_LAG * sum(slowest["seconds"].values()):
        return None
    return {
        "rank": slowest["rank"],
        "host": slowest["host"],
        "phase": max(lags, key=lags.__getitem__),
        "behind_s": behind,
    }
