"""The folder that a run writes, and the claim that keeps others out of it."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from samestep import storage
from samestep.checkpoint.lease import Lease
from samestep.checkpoint.store import Checkpoint, CheckpointStore, unused
from samestep.errors import InputError, did_you_mean, why_unwritten
from samestep.storage import Place, Url

log = logging.getLogger(__name__)

FORMAT = 1
EXPORT_FORMAT = 1
EXPORT_MARKER = "samestep.json"
OUTDATED = -1  # in place of an export's step
_LOCK_WAIT_SECONDS = 5  # the ranks of a job that was just killed take a moment to go
_METRICS, _LOG, _TIMERS, _TENSORBOARD = "metrics.jsonl", "train.log", "timers.json", "tensorboard"


class RunFolder:
    """An object store cannot append. So for a URL, the files that grow are kept here, and sent by `upload`."""

    def __init__(self, path: str | Place) -> None:
        self.path = storage.place(path)
        self.config = self.path / "config.yaml"
        self.model = self.path / "model"
        self.hangs = self.path / "hangs"
        self.profiles = self.path / "profiles"
        self.memory = self.path / "memory"
        self.aside = self.path / "set-aside"
        self.checkpoints = CheckpointStore(self.path / "checkpoints", self.aside, self._check_held)
        self.snapshots = CheckpointStore(self.path / "snapshots", self.aside, self._check_held)
        self._marker = self.path / "run.json"
        self._lock: BaseFileLock | Lease | None = None
        self._here = self.path if isinstance(self.path, Path) else Path()  # until it is claimed
        self._fetched = False
        self._sent: dict[str, int] = {}

    @property
    def metrics(self) -> Path:
        return self._here / _METRICS

    @property
    def log(self) -> Path:
        return self._here / _LOG

    @property
    def timers(self) -> Path:
        return self._here / _TIMERS

    @property
    def name(self) -> str:
        return self.path.resolve().name if isinstance(self.path, Path) else str(self.path).rpartition("/")[2]

    @property
    def on_this_machine(self) -> Path:
        """For other programs' files, which have to outlast a start and cannot be at a URL."""
        return self.path if isinstance(self.path, Path) else Path.cwd()

    @property
    def tensorboard(self) -> Path:
        return self._here / _TENSORBOARD

    def holding(self, step: int) -> CheckpointStore:
        """The checkpoints, or else the snapshots, if they have that step."""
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
        """A whole one: of that step, the best by that rule, or else the newest."""
        if step is None:
            if (newest := self.checkpoints.newest()) is None:
                raise InputError(f"{self.path} is not a run folder with a checkpoint")
            if best is None:
                return newest
            step = self._best_step(best, newest)
        return self.holding(step).whole(step)

    def _best_step(self, rule: str, newest: Checkpoint) -> int:
        standings = newest.metadata["state"].get("best", {})
        if standings.get(rule, {}).get("step") is None:
            known = [name for name, standing in standings.items() if standing["step"] is not None]
            hint = did_you_mean(rule, known) or f"; it has {', '.join(known) or 'none'} (eval.best)"
            raise InputError(f"{self.path} has no best checkpoint called {rule}{hint}")
        return standings[rule]["step"]

    def claim(self) -> None:
        """Make the folder this process's until `release`, or until the process dies."""
        try:
            self._check_is_ours()
            if not (self._lease(self.path) if isinstance(self.path, Url) else self._lock_file(self.path)):
                raise InputError(f"another job is training in {self.path}; wait for it, or set another output")
            if not self._marker.exists():
                storage.write_text(self._marker, json.dumps({"format": FORMAT}))
        except OSError as error:
            raise InputError(f"cannot write to the output {self.path}: {why_unwritten(error)}") from None

    def upload(self) -> None:
        """Raises a RunError if the folder is no longer this job's."""
        if isinstance(self._lock, Lease) and self._fetched:
            self._lock.check()
            for name, size in storage.files(self._here).items():
                if name in (_METRICS, _TIMERS) or self._sent.get(name) != size:
                    storage.copy(self._here / name, self.path / name)
                    self._sent[name] = size

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
        if isinstance(self._lock, Lease):
            shutil.rmtree(self._here, ignore_errors=True)
        self._lock = None

    def set_aside_after(self, step: int, *, snapshots: bool) -> None:
        """What lies beyond the step that a run goes on from is moved, and never deleted."""
        for store in (self.checkpoints, self.snapshots) if snapshots else (self.checkpoints,):
            later = [each for each in store.steps() if each > step]
            if later and store is self.checkpoints and self.metrics.exists():
                storage.copy(self.metrics, unused(self.aside, _METRICS))
            for each in reversed(later):
                log.warning(f"{store.at(each).path} is set aside as {store.set_aside(each)}")

    def _check_held(self) -> None:
        if isinstance(self._lock, Lease):
            self._lock.check()

    def _lock_file(self, path: Path) -> bool:
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock")
        try:
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            return False
        return True

    def _lease(self, path: Url) -> bool:
        self._here = Path(tempfile.mkdtemp(prefix="samestep-"))
        self._lock = Lease(path / ".lock")
        if not self._lock.acquire():
            return False
        for name in (_METRICS, _LOG, _TIMERS):
            if (path / name).exists():
                storage.copy(path / name, self._here / name)
        self._fetched = True
        return True

    def _check_is_ours(self) -> None:
        if (version := _read_field(self._marker, "format")) is not None:
            if version != FORMAT:
                raise InputError(f"{self.path} has format {version}, and this samestep reads {FORMAT}; upgrade it")
            if self.model.exists() and not self.checkpoints.steps():
                raise InputError(
                    f"{self.path} holds a trained model and no checkpoint to go on from; set another output"
                )
            return
        stores = self.checkpoints.folder, self.snapshots.folder
        records = (self.path / name for name in (_METRICS, _TIMERS, _TENSORBOARD))
        for path in (self._marker, self.config, self.model, *stores, *records):
            if path.exists():
                raise InputError(f"{path} is not from a samestep run, and would be overwritten; set another output")


def mark_export(folder: Place, step: int) -> None:
    storage.write_text(folder / EXPORT_MARKER, json.dumps({"format": EXPORT_FORMAT, "step": step}))


def mark_outdated(folder: Place) -> None:
    """An export of ours that no checkpoint stands behind any more, whatever step a later one has."""
    if exported_step(folder) is not None:
        mark_export(folder, OUTDATED)


def exported_step(folder: Place) -> int | None:
    """The step whose weights `folder` holds, or None if it is no export of ours."""
    return _read_field(folder / EXPORT_MARKER, "step")


def _read_field(file: Place, key: str) -> int | None:
    try:
        return json.loads(file.read_text())[key]
    except OSError as error:
        if isinstance(file, Url) and not isinstance(error, FileNotFoundError):
            raise
    except (ValueError, KeyError, TypeError):
        pass
    return None
