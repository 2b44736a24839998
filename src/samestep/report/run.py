"""Reads a run folder for the report, without changing it. A job may be writing it at the same time."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from samestep import storage
from samestep.config import syntax
from samestep.errors import InputError, first_line, reraise_as
from samestep.report.records import Records
from samestep.storage import Place

log = logging.getLogger(__name__)

_FOLDER_FORMAT = _TIMERS_FORMAT = 1


@dataclass
class RunData:
    path: Place
    name: str
    records: Records = field(default_factory=Records)
    config: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, over all the run's starts
    stragglers: list[str] = field(default_factory=list)
    finished: bool = False
    notes: list[str] = field(default_factory=list)  # about the files that could not be read

    def read(self) -> None:
        if not any((self.path / name).exists() for name in ("metrics.jsonl", "run.json")):
            raise InputError(f"{self.path} is not a run folder: it has no metrics.jsonl")
        if (version := self._mapping("run.json").get("format", _FOLDER_FORMAT)) != _FOLDER_FORMAT:
            raise InputError(f"{self.path} has format {version}, and this samestep reads {_FOLDER_FORMAT}; upgrade it")
        self.finished = self._mapping("model/samestep.json").get("step", -1) != -1
        self.config = self._mapping("config.yaml", syntax.parse)
        if timers := self._mapping("timers.json"):
            self._read_timers(timers)
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as stream:
            self.records.read(stream)
        if count := self.records.unreadable:
            self._note(f"lines of metrics.jsonl that are not records, and are left out: {count:,}")

    def _read_timers(self, timers: dict[str, Any]) -> None:
        if (version := timers.get("format")) != _TIMERS_FORMAT:
            self._note(f"timers.json has format {version}, and this samestep reads {_TIMERS_FORMAT}; upgrade it")
            return
        try:
            self.seconds = {phase: spent for phase, spent in timers["seconds"].items() if 0 < spent < math.inf}
            self.stragglers = [
                f"In steps {start['first_step']:,} to {start['last_step']:,}, rank {slow['rank']} of "
                f"{start['processes']} (on {slow['host']}) was {slow['behind_s']:,.1f} s behind, "
                f"mostly in {slow['phase']}."
                for start in timers["starts"]
                if (slow := start["straggler"])
            ]
        except (KeyError, TypeError, ValueError, AttributeError):
            self._note("timers.json is damaged, and some of it is left out")

    def _mapping(self, name: str, parse: Callable[[str], Any] = json.loads) -> dict[str, Any]:
        try:
            if isinstance(content := parse((self.path / name).read_text(encoding="utf-8")), dict):
                return content
            problem = "it is not a mapping"
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, yaml.YAMLError) as error:
            problem = first_line(error)
        self._note(f"{name} cannot be read, and is left out: {problem}")
        return {}

    def _note(self, text: str) -> None:
        log.warning(f"{self.path}: {text}")
        self.notes.append(text)


def read_runs(folders: Sequence[str]) -> list[RunData]:
    """Names each run by the shortest suffix of its path that is unique."""
    places = list(dict.fromkeys(p.resolve() if isinstance(p, Path) else p for p in map(storage.place, folders)))
    parts = [str(place).split("/") for place in places]
    runs = []
    for place, path_parts in zip(places, parts, strict=True):
        unique = (n for n in range(1, len(path_parts)) if [other[-n:] for other in parts].count(path_parts[-n:]) == 1)
        runs.append(RunData(place, "/".join(path_parts[-next(unique, len(path_parts)) :])))
        with reraise_as(InputError, f"cannot read the run {place}", OSError):
            runs[-1].read()
    return runs
