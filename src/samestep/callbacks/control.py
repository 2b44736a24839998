"""control.yaml, which steers a live run, and control.json, from which a resumed run repeats that."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep import storage
from samestep.callbacks.base import Callback, Requests, State
from samestep.config.live_control import read_control
from samestep.distributed import World
from samestep.errors import InputError, RunError, first_line
from samestep.storage import Place
from samestep.types import Record

log = logging.getLogger(__name__)

_FORMAT = 1
_URL_EVERY_SECONDS = 30


class Control(Callback):
    """Rank 0 reads. `prepare(changes)` raises an InputError, or returns what puts them into effect."""

    def __init__(
        self,
        folder: Place,
        world: World,
        prepare: Callable[[dict[str, Any]], Callable[[], None]],
        note: Callable[[Record], None],
        recipe: str,
    ) -> None:
        self._recipe = recipe  # a digest
        self._file, self._refused = folder / "control.yaml", folder / "control.refused.yaml"
        self._journal, self._world, self._prepare, self._note = folder / "control.json", world, prepare, note
        self._entries: list[dict[str, Any]] = []
        self._looked, self._complaint = -float("inf"), ""
        self._stuck: bytes | None = None  # a file that was dealt with, and could not be removed

    def open(self, step: int, repeat: bool, fresh: bool) -> None:
        """On rank 0. What was taken after `step` is taken again at its step, or without `repeat` is forgotten.

        A `fresh` start has no checkpoint to show that this is the same run, so the journal's recipe has to.
        """
        if not self._journal.exists():
            return
        try:
            content = json.loads(self._journal.read_text())
            if content["format"] != _FORMAT:
                raise ValueError(f"it has format {content['format']}, and this samestep reads {_FORMAT}")
            self._entries = content["taken"]
            later = [entry for entry in self._entries if entry["step"] > step]
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"cannot read {self._journal}: {first_line(error)}; restore it or move it away") from None
        is_other = fresh and content.get("recipe") != self._recipe
        if later and (is_other or not repeat):
            dropped = "; ".join(f"{_said(entry)} (step {entry['step']})" for entry in later)
            when = "under another recipe" if is_other else f"after step {step}"
            log.warning(f"What control.yaml asked for {when} is not repeated: {dropped}")
            self._write([entry for entry in self._entries if entry["step"] <= step])

    def on_step_end(self, state: State, requests: Requests) -> None:
        # A stop is not repeated: the run would not have been started again for that.
        due: list[dict[str, Any]] = [
            entry | {"requests": [name for name in entry["requests"] if name != "stop"]}
            for entry in self._entries
            if entry["step"] == state.step
        ]
        if self._world.rank == 0:
            due += self._take(state.step)
        if not self._world.all_reduce_max([len(due)])[0]:
            return
        for entry in self._world.on_rank0(lambda: due):
            self._prepare(entry["changes"])()
            for name in ("log", *entry["requests"]):
                setattr(requests, name, True)
            self._note({"kind": "control", **entry})
            log.info(f"control.yaml, after step {state.step}: {_said(entry)}")

    def _take(self, step: int) -> list[dict[str, Any]]:
        if not isinstance(self._file, Path):
            if time.monotonic() - self._looked < _URL_EVERY_SECONDS:
                return []
            self._looked = time.monotonic()
        try:
            # An empty file is one that is being written.
            if not (content := self._content()).strip() or content == self._stuck:
                return []
            try:
                changes, asked = read_control(content)
                self._prepare(changes)
            except Exception as error:  # nothing has changed yet, and no file is worth the run
                why = error if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
                log.warning(f"{self._file} is refused, and the run goes on unchanged: {why}")
                self._stuck = content
                storage.create(self._refused, lambda stream: stream.write(content))
                self._remove(content)
                return []
            for entry in self._entries:  # the newest word counts, even over one that is still to be repeated
                if entry["step"] > step:
                    entry["changes"] = {key: value for key, value in entry["changes"].items() if key not in changes}
            self._write([*self._entries, taken := {"step": step, "changes": changes, "requests": asked}])
        except OSError as error:
            if (complaint := first_line(error)) != self._complaint:
                log.warning(f"Cannot take {self._file}: {complaint}")
            self._complaint = complaint
            return []
        self._remove(content)
        return [taken]

    def _content(self) -> bytes:
        try:
            with self._file.open("rb") as stream:
                return stream.read()
        except FileNotFoundError:
            return b""

    def _remove(self, content: bytes) -> None:
        self._stuck = content
        with suppress(OSError):
            if self._content() == content:
                self._file.unlink()
            self._stuck = None

    def _write(self, entries: list[dict[str, Any]]) -> None:
        content = {"format": _FORMAT, "recipe": self._recipe, "taken": entries}
        storage.write_text(self._journal, json.dumps(content, indent=1))
        self._entries = entries


def _said(entry: dict[str, Any]) -> str:
    changes = (f"{key} = {value}" for key, value in entry["changes"].items())
    return ", ".join([*changes, *entry["requests"]]) or "nothing"
