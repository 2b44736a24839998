"""The run folder: its paths, and the lock that gives one job at a time the right to write it."""

import json
import logging
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from samestep import storage
from samestep.checkpoint.lease import Lease
from samestep.checkpoint.store import METADATA, Checkpoint, CheckpointStore, unused
from samestep.errors import InputError, RunError, did_you_mean, reraise_as
from samestep.storage import Place, Url

log = logging.getLogger(__name__)

FORMAT = 1
EXPORT_FORMAT = 1
EXPORT_MARKER = "samestep.json"
_OUTDATED = -1  # Replaces the step in the marker of an export that must be written again.
_LOCK_WAIT_SECONDS = 5  # The ranks of a job that was just killed take a moment to exit.
_METRICS, _LOG, _TIMERS, _TENSORBOARD = "metrics.jsonl", "train.log", "timers.json", "tensorboard"


class RunFolder:
    """Object stores cannot append, so for a URL the logs are written to a local folder, and `upload` copies them."""

    def __init__(self, path: str | Place) -> None:
        self.path = storage.place(path)
        self.config = self.path / "config.yaml"
        self.model = self.path / "model"
        self.hangs = self.path / "hangs"
        self.profiles = self.path / "profiles"
        self.memory = self.path / "memory"
        self.aside = self.path / "set-aside"
        self.checkpoints = CheckpointStore(self.path / "checkpoints", self.aside, self.check_owned)
        self.snapshots = CheckpointStore(self.path / "snapshots", self.aside, self.check_owned)
        self._marker = self.path / "run.json"
        self._lock: BaseFileLock | Lease | None = None
        # A file lock goes with its file when the folder is deleted, so the holder also leaves a token to look for.
        self._owner_file, self._token = self.path / ".owner", ""
        self._keep_logs_in(self.path if isinstance(self.path, Path) else Path())  # `claim` sets it for a URL.
        self._logs_downloaded = False
        self._uploaded_sizes: dict[str, int] = {}

    def _keep_logs_in(self, folder: Path) -> None:
        self._log_folder = folder
        self.metrics, self.log = folder / _METRICS, folder / _LOG
        self.timers, self.tensorboard = folder / _TIMERS, folder / _TENSORBOARD

    @property
    def name(self) -> str:
        return self.path.resolve().name if isinstance(self.path, Path) else str(self.path).rpartition("/")[2]

    @property
    def persistent_local_path(self) -> Path:
        """A local folder that outlasts the job, for trackers that cannot write to a URL."""
        return self.path if isinstance(self.path, Path) else Path.cwd()

    def store_of(self, step: int) -> CheckpointStore:
        """The store that has this step: the checkpoints, or else the weights-only snapshots."""
        stores = [(store, store.steps()) for store in (self.checkpoints, self.snapshots)]
        for store, steps in stores:
            if step in steps:
                return store
        full, weights = (", ".join(map(str, steps)) for _, steps in stores)
        raise InputError(
            f"{self.path} has no checkpoint of step {step}; it has {full or 'none'}"
            + (f", and the weights of {weights}" if weights else "")
        )

    def checkpoint(self, step: int | None = None, best: str | None = None) -> Checkpoint:
        """A verified checkpoint: the one of `step`, the best one by the rule `best`, or else the newest."""
        if step is None:
            if (newest := self.checkpoints.newest()) is None:
                raise InputError(f"{self.path} is not a run folder with a checkpoint")
            if best is None:
                return newest
            step = self._best_step(best, newest)
        return self.store_of(step).verified(step)

    def _best_step(self, rule: str, newest: Checkpoint) -> int:
        results = newest.metadata["state"].get("best", {})
        if results.get(rule, {}).get("step") is None:
            known = [name for name, result in results.items() if result["step"] is not None]
            hint = did_you_mean(rule, known) or f"; it has {', '.join(known) or 'none'} (eval.best)"
            raise InputError(f"{self.path} has no best checkpoint called {rule}{hint}")
        return results[rule]["step"]

    def claim(self) -> None:
        """Lock the folder until `release` is called or the process dies."""
        with reraise_as(InputError, f"cannot write to the output {self.path}", OSError):
            self._check_is_run_folder()
            path = self.path
            if not (self._acquire_lease(path) if isinstance(path, Url) else self._acquire_file_lock(path)):
                raise InputError(f"another job is training in {self.path}; wait for it, or set another output")
            if isinstance(self._owner_file, Path):
                self._owner_file.write_text(token := uuid.uuid4().hex)
                self._token = token
            if _read_marker(self._marker).get("format") != FORMAT:
                if self._marker.exists():
                    log.warning(f"{self._marker} was damaged, and is written again")
                storage.write_text(self._marker, json.dumps({"format": FORMAT}))

    def upload(self) -> None:
        """Copy the local logs to the folder's URL, if it has one. Raises RunError if another job has taken it over."""
        if isinstance(self._lock, Lease) and self._logs_downloaded:
            self._lock.check()
            for name, size in storage.files(self._log_folder).items():
                if name in (_METRICS, _TIMERS) or self._uploaded_sizes.get(name) != size:
                    storage.copy(self._log_folder / name, self.path / name)
                    self._uploaded_sizes[name] = size

    def release(self) -> None:
        if self._token and not self.is_lost():
            self._token = ""
            with suppress(OSError):
                self._owner_file.unlink()
        if self._lock is not None:
            self._lock.release()
        if isinstance(self._lock, Lease):
            shutil.rmtree(self._log_folder, ignore_errors=True)
        self._lock = None

    def set_aside_after(self, step: int, *, snapshots: bool) -> None:
        """Move the checkpoints after `step` to set-aside/. They are never deleted."""
        for store in (self.checkpoints, self.snapshots) if snapshots else (self.checkpoints,):
            later = [saved for saved in store.steps() if saved > step]
            if later and store is self.checkpoints and self.metrics.exists():
                self.set_aside_metrics()
            for later_step in reversed(later):
                log.warning(f"{store.at(later_step).path} is set aside as {store.set_aside(later_step)}")

    def set_aside_metrics(self) -> Place:
        """Copy metrics.jsonl to set-aside/, before records are removed from it."""
        storage.copy(self.metrics, copy := unused(self.aside, _METRICS))
        return copy

    def is_lost(self) -> bool:
        """Whether the folder on a disk has been removed, or claimed by another job, since this process claimed it."""
        try:
            return bool(self._token) and self._owner_file.read_text() != self._token
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return True
        except OSError:  # This says nothing about the owner. If it lasts, the next write fails too.
            return False

    def check_owned(self) -> None:
        """Raise unless this process may still write the folder. At a URL, that costs a request."""
        if isinstance(self._lock, Lease):
            self._lock.check()
        self.check_not_lost()

    def check_not_lost(self) -> None:
        if self.is_lost():
            raise RunError(
                f"{self.path} was removed, moved or taken over by another job while this one was running; "
                "this job has stopped without writing there"
            )

    def _acquire_file_lock(self, path: Path) -> bool:
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock")
        try:
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            return False
        return True

    def _acquire_lease(self, path: Url) -> bool:
        self._keep_logs_in(Path(tempfile.mkdtemp(prefix="samestep-")))
        self._lock = Lease(path / ".lock")
        if not self._lock.acquire():
            return False
        for name in (_METRICS, _LOG, _TIMERS):
            if (path / name).exists():
                storage.copy(path / name, self._log_folder / name)
        self._logs_downloaded = True
        return True

    def _check_is_run_folder(self) -> None:
        version = _read_marker(self._marker, strict=True).get("format")
        if version not in (None, FORMAT):
            raise InputError(f"{self.path} has format {version}, and this samestep reads {FORMAT}; upgrade it")
        steps = self.checkpoints.steps()
        # A checkpoint shows that the folder is a run's even if run.json is damaged or missing.
        if version == FORMAT or any((self.checkpoints.at(step).path / METADATA).exists() for step in steps):
            if self.model.exists() and not steps:
                raise InputError(
                    f"{self.path} holds a trained model and no checkpoint to resume from; set another output"
                )
            return
        is_empty = self._marker.exists() and not _has_content(self._marker)
        logs = (self.path / name for name in (_METRICS, _TIMERS, _TENSORBOARD))
        for path in (self.config, self.model, self.checkpoints.folder, self.snapshots.folder, *logs):
            if path.exists() and is_empty:
                raise InputError(
                    f"{self._marker} is empty and there is no checkpoint, so nothing shows that samestep wrote {path}; "
                    "remove the folder, or set another output"
                )
            if path.exists():
                raise InputError(f"{path} is not from a samestep run, and would be overwritten; set another output")
        if self._marker.exists() and not is_empty:
            raise InputError(f"{self._marker} is not from a samestep run, and would be overwritten; set another output")


def mark_export(folder: Place, checkpoint: Checkpoint | None) -> None:
    """Record which checkpoint `folder` holds. None marks an export that is incomplete or stale."""
    source = {"step": checkpoint.step, "checkpoint": checkpoint.digest} if checkpoint else {"step": _OUTDATED}
    storage.write_text(folder / EXPORT_MARKER, json.dumps({"format": EXPORT_FORMAT, **source}))


def mark_outdated(folder: Place) -> None:
    """Mark an export as stale, because the run that it came from trains again."""
    if exported_step(folder) is not None:
        mark_export(folder, None)


def exported_step(folder: Place) -> int | None:
    """The step whose weights `folder` holds, or None if samestep did not export it."""
    return _read_marker(folder / EXPORT_MARKER).get("step")


def is_export_of(folder: Place, checkpoint: Checkpoint) -> bool:
    """Another run can have the same step, so the digests are compared too. Exports of version 0.1.0 have none."""
    marker = _read_marker(folder / EXPORT_MARKER)
    return marker.get("step") == checkpoint.step and marker.get("checkpoint", checkpoint.digest) == checkpoint.digest


def _has_content(file: Place) -> bool:
    with file.open("rb") as stream:
        return bool(stream.read(1))


def _read_marker(file: Place, strict: bool = False) -> dict[str, Any]:
    """Empty if the file is missing or damaged. Other I/O errors are raised for a URL, or if `strict`."""
    try:
        content = json.loads(file.read_text())
    except (FileNotFoundError, ValueError):
        return {}
    except OSError:
        if strict or isinstance(file, Url):
            raise
        return {}
    return content if isinstance(content, dict) else {}
