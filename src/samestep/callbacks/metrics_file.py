"""metrics.jsonl, in which each step appears once however often the run was killed."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from samestep.callbacks.base import Callback, Requests, State
from samestep.errors import RunError, why_unwritten
from samestep.types import Record

_RESTART = b'{"kind": "restart"'


class MetricsFile(Callback):
    """A checkpoint remembers the file's size. Resuming cuts off what came later, at the same cost at any step.

    One rank writes it. A write that fails asks for a save, which all ranks take part in and then fails for all.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, 0
        self._stream: BinaryIO | None = None
        self._failure: OSError | None = None

    def on_start(self, state: State) -> None:
        self._stream = self._path.open("a+b")
        self._size = min(self._size, self._stream.tell())
        self._stream.seek(self._size)
        # Earlier restarts from this checkpoint did happen, even if none of their steps counts.
        while state.step and (line := self._stream.readline()).startswith(_RESTART) and line.endswith(b"\n"):
            self._size += len(line)
        self._stream.truncate(self._size)
        self._stream.seek(max(0, self._size - 1))
        if self._stream.read(1) not in (b"", b"\n"):  # someone has edited the file
            self._size += self._stream.write(b"\n")

    def on_metrics(self, state: State, record: Record) -> None:
        assert self._stream is not None
        try:
            self._size += self._stream.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            self._stream.flush()
        except OSError as error:
            self._failure = error

    def on_step_end(self, state: State, requests: Requests) -> None:
        requests.save |= self._failure is not None

    def on_end(self, state: State) -> None:
        if self._stream is not None:
            with suppress(OSError):  # no checkpoint counts on lines that are still unwritten
                self._stream.close()

    def sync(self) -> None:
        """Before a checkpoint is written."""
        try:
            if self._failure is not None:
                raise self._failure
            if self._stream is not None and not self._stream.closed:
                os.fsync(self._stream.fileno())  # the size must not reach the disk before the lines do
        except OSError as error:
            raise RunError(
                f"cannot write {self._path}: {why_unwritten(error)}. The checkpoints are untouched"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        return {"bytes": self._size}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._size = saved["bytes"]
