"""metrics.jsonl, in which each step appears once however often the run was killed."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from samestep.callbacks.base import Callback, State
from samestep.types import Record


class MetricsFile(Callback):
    """A checkpoint remembers the file's size. Resuming cuts off what came later, at the same cost at any step."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, 0
        self._stream: BinaryIO | None = None

    def on_start(self, state: State) -> None:
        self._stream = self._path.open("a+b")
        self._size = min(self._size, self._stream.tell())
        self._stream.truncate(self._size)
        self._stream.seek(max(0, self._size - 1))
        if self._stream.read(1) not in (b"", b"\n"):  # someone has edited the file
            self._size += self._stream.write(b"\n")

    def on_metrics(self, state: State, record: Record) -> None:
        assert self._stream is not None
        self._size += self._stream.write(json.dumps(record, allow_nan=False).encode() + b"\n")
        self._stream.flush()

    def on_end(self, state: State) -> None:
        if self._stream is not None:
            self._stream.close()

    def state_dict(self) -> dict[str, Any]:
        if self._stream is not None and not self._stream.closed:
            os.fsync(self._stream.fileno())  # the size must not reach the disk before the lines do
        return {"bytes": self._size}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._size = saved["bytes"]
