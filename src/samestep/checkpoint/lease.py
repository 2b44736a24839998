"""A lock for object stores, which have no lock that is released when its holder dies.

Each job keeps rewriting a heartbeat file. A job whose file stops changing is taken for dead, and its lease is revoked.
This needs neither synchronized clocks nor conditional writes.
"""

import itertools
import logging
import threading
import time
import uuid
from contextlib import suppress

from samestep.errors import RunError
from samestep.storage import Url

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 3.0
_DEAD_AFTER_BEATS = 10
_REVOKED = ".struck"


class Lease:
    def __init__(self, folder: Url) -> None:
        self._folder, self._name = folder, uuid.uuid4().hex
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats, name="samestep-lease", daemon=True)

    def acquire(self) -> bool:
        """Write our file before listing the others, so that of two jobs that start together one sees the other."""
        (self._folder / self._name).write_text("0")
        self._thread.start()
        if not (initial := self._other_heartbeats()):
            return True
        log.info("Checking whether the job that last wrote to %s is still alive", self._folder.parent)
        for _ in range(_DEAD_AFTER_BEATS):
            time.sleep(_HEARTBEAT_SECONDS)
            current = {name: beat for name, beat in self._other_heartbeats().items() if name in initial}
            if any(beat != initial[name] for name, beat in current.items()):
                self.release()
                return False
            if not current:
                break
        for name in current:
            (self._folder / (name + _REVOKED)).write_text("")
            (self._folder / name).unlink()
        return True

    def check(self) -> None:
        """Raise if the lease was revoked. A job that was only suspended must not overwrite its successor's files."""
        if (self._folder / (self._name + _REVOKED)).exists():
            raise RunError(f"another job has taken over {self._folder.parent}, since this one was silent for too long")

    def release(self) -> None:
        if self._thread.is_alive():
            self._released.set()
            self._thread.join()
            with suppress(OSError):  # The lease then expires.
                (self._folder / self._name).unlink()

    def _send_heartbeats(self) -> None:
        for beat in itertools.count(1):
            if self._released.wait(_HEARTBEAT_SECONDS):
                return
            with suppress(OSError):
                (self._folder / self._name).write_text(str(beat))

    def _other_heartbeats(self) -> dict[str, str]:
        names, beats = self._folder.files(), {}
        for name in names:
            if name != self._name and not name.endswith(_REVOKED) and name + _REVOKED not in names:
                with suppress(FileNotFoundError):
                    beats[name] = (self._folder / name).read_text()
        return beats
