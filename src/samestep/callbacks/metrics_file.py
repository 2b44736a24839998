"""Writes metrics.jsonl, in which each step appears once however often the run is killed and resumed."""

import json
import logging
import os
import shutil
import zlib
from contextlib import suppress
from typing import Any, BinaryIO

from samestep import storage
from samestep.callbacks.base import Callback, Requests, State
from samestep.checkpoint.run_folder import RunFolder
from samestep.errors import RunError, reraise_as
from samestep.types import Record

log = logging.getLogger(__name__)

_MAX_LINE_BYTES = 1 << 20  # A longer last line only makes the resume read the entire file.


class MetricsFile(Callback):
    """A checkpoint stores the file's size, and a resume truncates the file to it, at the same cost at any step.

    If the file has been edited or damaged so that the size no longer fits, it is rebuilt from its readable records.
    Only rank 0 writes it. A failed write requests a save, through which all ranks get the error.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.metrics
        self._size = 0
        # The step of the last record, and the checksums of that step's records. Version 0.1.0 did not store these.
        self._last_step: int | None = 0
        self._checksums: list[int] = []
        self._stream: BinaryIO | None = None
        self._failure: OSError | None = None

    def on_start(self, state: State) -> None:
        try:
            self._stream = stream = self._path.open("a+b")
            if self._size and not self._size_fits(stream):
                self._rebuild(stream, state.step)
                stream.close()
                self._stream = stream = self._path.open("a+b")
            stream.seek(self._size)
            # Earlier restarts from this checkpoint did happen, although their steps are discarded.
            while state.step and _parse(line := stream.readline()).get("kind") == "restart":
                self._size += len(line)
            stream.truncate(self._size)
        except OSError as error:
            self._failure = error

    def on_metrics(self, state: State, record: Record) -> None:
        if self._stream is None or self._failure is not None:
            return
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        try:
            self._size += self._stream.write(line)
            self._stream.flush()
        except OSError as error:
            self._failure = error
        if record["kind"] != "restart":
            earlier = self._checksums if record["step"] == self._last_step else []
            self._last_step, self._checksums = record["step"], [*earlier, zlib.crc32(line)]

    def on_step_end(self, state: State, requests: Requests) -> None:
        requests.save |= self._failure is not None

    def on_end(self, state: State) -> None:
        if self._stream is not None:
            with suppress(OSError):  # No checkpoint depends on lines that are still unwritten.
                self._stream.close()

    def sync(self) -> None:
        """Flush to the disk before a checkpoint, which must not store a size that the file has not reached."""
        with reraise_as(RunError, f"cannot write {self._path}", OSError, advice=". The checkpoints are untouched"):
            if self._failure is not None:
                raise self._failure
            if self._stream is not None and not self._stream.closed:
                self._stream = self._restored(self._stream)
                os.fsync(self._stream.fileno())

    def state_dict(self) -> dict[str, Any]:
        return {"bytes": self._size, "last_step": self._last_step, "checksums": self._checksums}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._size, self._last_step = saved["bytes"], saved.get("last_step")
        self._checksums = saved.get("checksums", [])

    def _size_fits(self, stream: BinaryIO) -> bool:
        """Whether the checkpoint's last record still ends at the stored size."""
        start = stream.seek(max(0, self._size - _MAX_LINE_BYTES))
        tail = stream.read(self._size - start)
        if start + len(tail) < self._size or tail.endswith(b"\r\n"):
            return False
        if not (record := _parse(line := tail[tail.rfind(b"\n", 0, -1) + 1 :])):
            return False
        return record["kind"] == "restart" or self._last_step is None or [zlib.crc32(line)] == self._checksums[-1:]

    def _rebuild(self, stream: BinaryIO, checkpoint_step: int) -> None:
        """Keep the readable records that were written before the checkpoint."""
        last_step = checkpoint_step if self._last_step is None else self._last_step
        lines = []
        stream.seek(0)
        for line in stream:
            if not (record := _parse(line := line.rstrip(b"\r\n") + b"\n")):
                continue
            if record["kind"] == "restart":
                is_kept = record["step"] <= checkpoint_step
            elif record["step"] == last_step and self._last_step is not None:
                is_kept = zlib.crc32(line) in self._checksums
            else:
                is_kept = record["step"] <= last_step
            if is_kept:
                lines.append(line)
        original = self._folder.set_aside_metrics()
        content = b"".join(lines)
        lost = f" {self._size - len(content):,} bytes of records are lost." if len(content) < self._size else ""
        log.warning(
            f"{self._path.name} was edited or damaged after the checkpoint was saved, so it is rebuilt from its "
            f"readable records.{lost} The file as it was is {original}"
        )
        storage.write_text(self._path, content.decode())
        self._size = len(content)

    def _restored(self, stream: BinaryIO) -> BinaryIO:
        """An editor saves by replacing the file, after which the open stream would write to a file without a name."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(stream.fileno()), self._path.stat()):
                return stream
        self._folder.check_owned()
        replaced = f"replaced; that file is now {self._folder.set_aside_metrics()}" if self._path.exists() else ""
        log.warning(f"{self._path.name} is written again, because during the run it was {replaced or 'removed'}")
        with stream:
            stream.seek(0)
            storage.create(self._path, lambda file: shutil.copyfileobj(stream, file))
        return self._path.open("a+b")


def _parse(line: bytes) -> Record:
    """The record on a complete line, or an empty dict."""
    try:
        record = json.loads(line.decode())
        return record if line.endswith(b"\n") and "kind" in record and isinstance(record["step"], int) else {}
    except (ValueError, KeyError, TypeError):
        return {}
