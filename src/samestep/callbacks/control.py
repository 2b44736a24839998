"""Live control: control.yaml changes a running job, and control.json records that so a resumed run can replay it."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep import storage
from samestep.callbacks.base import Callback, Requests, State
from samestep.checkpoint.run_folder import RunFolder
from samestep.config.live_control import read_control
from samestep.config.syntax import MAX_BYTES
from samestep.distributed import World
from samestep.errors import InputError, RunError, first_line
from samestep.types import Record

log = logging.getLogger(__name__)

_FORMAT = 1
_URL_POLL_SECONDS = 30


class Control(Callback):
    """Only rank 0 reads the files. `prepare(changes)` raises InputError, or returns a function that applies them.

    The poll after each step also stops a job whose folder has been removed, so this must be the first callback that
    touches the folder.
    """

    def __init__(
        self,
        folder: RunFolder,
        world: World,
        prepare: Callable[[dict[str, Any]], Callable[[], None]],
        publish: Callable[[Record], None],
        recipe_digest: str,
    ) -> None:
        self._recipe_digest = recipe_digest
        self._file, self._refused = folder.path / "control.yaml", folder.path / "control.refused.yaml"
        self._folder, self._journal = folder, folder.path / "control.json"
        self._world, self._prepare, self._publish = world, prepare, publish
        self._entries: list[dict[str, Any]] = []
        self._last_poll, self._last_warning = -float("inf"), ""
        self._handled: bytes | None = None  # The content of a file that was handled but could not be removed.

    def open(self, step: int, replay: bool, fresh: bool) -> None:
        """Read the journal, on rank 0. Entries after `step` are replayed at their steps, or without `replay` dropped.

        A `fresh` start has no checkpoint to show that this is the same run, so the journal's recipe digest must match.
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
        is_other_recipe = fresh and content.get("recipe") != self._recipe_digest
        if later and (is_other_recipe or not replay):
            dropped = "; ".join(f"{_describe(entry)} (step {entry['step']})" for entry in later)
            when = "under another recipe" if is_other_recipe else f"after step {step}"
            log.warning(f"What control.yaml asked for {when} is not repeated: {dropped}")
            self._write([entry for entry in self._entries if entry["step"] <= step])

    def on_step_end(self, state: State, requests: Requests) -> None:
        # A stop is not replayed, because the user has restarted the run in order to continue.
        due: list[dict[str, Any]] = [
            entry | {"requests": [name for name in entry["requests"] if name != "stop"]}
            for entry in self._entries
            if entry["step"] == state.step
        ]
        is_lost = self._folder.is_lost()
        if self._world.rank == 0 and not is_lost:
            due += self._poll(state.step)
        if not self._world.all_reduce_max([len(due) + is_lost])[0]:
            return
        self._world.on_rank0(self._folder.check_not_lost)
        for entry in self._world.on_rank0(lambda: due):
            log.info(f"control.yaml, after step {state.step}: {_describe(entry)}")
            self._prepare(entry["changes"])()
            for name in ("log", *entry["requests"]):
                setattr(requests, name, True)
            self._publish({"kind": "control", **entry})

    def _poll(self, step: int) -> list[dict[str, Any]]:
        if not isinstance(self._file, Path):
            if time.monotonic() - self._last_poll < _URL_POLL_SECONDS:
                return []
            self._last_poll = time.monotonic()
        try:
            # An empty file is probably still being written.
            if not (content := self._content()).strip() or content == self._handled:
                return []
            try:
                changes, requested = read_control(content)
                self._prepare(changes)
            except Exception as error:  # Nothing has changed yet, and a bad file must not end the run.
                cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
                log.warning(f"{self._file} is refused, and the run continues unchanged: {cause}")
                self._handled = content
                storage.create(self._refused, lambda stream: stream.write(content))
                self._remove(content)
                return []
            for entry in self._entries:  # A new change overrides those that are still to be replayed.
                if entry["step"] > step:
                    entry["changes"] = {key: value for key, value in entry["changes"].items() if key not in changes}
            self._write([*self._entries, entry := {"step": step, "changes": changes, "requests": requested}])
        except OSError as error:
            if (warning := first_line(error)) != self._last_warning:
                log.warning(f"Cannot apply {self._file}: {warning}")
            self._last_warning = warning
            return []
        self._remove(content)
        return [entry]

    def _content(self) -> bytes:
        try:
            with self._file.open("rb") as stream:
                return stream.read(MAX_BYTES + 1)  # enough to refuse a larger file
        except FileNotFoundError:
            return b""

    def _remove(self, content: bytes) -> None:
        self._handled = content
        with suppress(OSError):
            if self._content() == content:
                self._file.unlink()
            self._handled = None

    def _write(self, entries: list[dict[str, Any]]) -> None:
        content = {"format": _FORMAT, "recipe": self._recipe_digest, "taken": entries}
        storage.write_text(self._journal, json.dumps(content, indent=1))
        self._entries = entries


def _describe(entry: dict[str, Any]) -> str:
    changes = (f"{key} = {value}" for key, value in entry["changes"].items())
    return ", ".join([*changes, *entry["requests"]]) or "nothing"
