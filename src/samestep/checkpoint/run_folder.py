"""The folder that a run writes, and the claim that keeps others out of it."""

import json
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from samestep import storage
from samestep.checkpoint.store import Store
from samestep.errors import InputError

FORMAT = 1
EXPORT_FORMAT = 1
OUTDATED = -1  # in place of an export's step
_LOCK_WAIT_SECONDS = 5  # the ranks of a job that was just killed take a moment to go


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"
        self.model = self.path / "model"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = Store(self.path / "checkpoints")
        self._marker = self.path / "run.json"
        self._lock: BaseFileLock | None = None

    def claim(self) -> None:
        """Make the folder this process's until `release`, or until the process dies."""
        try:
            self._check_is_ours()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock")
            self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
            if not self._marker.exists():
                storage.write_text(self._marker, json.dumps({"format": FORMAT}))
        except Timeout:
            raise InputError(f"another job is training in {self.path}; wait for it, or set another output") from None
        except OSError as error:
            raise InputError(f"cannot write to the output {self.path}: {error.strerror}") from None

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _check_is_ours(self) -> None:
        if (version := _read_field(self._marker, "format")) is not None:
            if version != FORMAT:
                raise InputError(f"{self.path} has format {version}, and this samestep reads {FORMAT}; upgrade it")
            if self.model.exists() and not self.checkpoints.steps():
                raise InputError(
                    f"{self.path} holds a trained model and no checkpoint to go on from; set another output"
                )
            return
        for path in (self._marker, self.config, self.metrics, self.model, self.checkpoints.folder, self.tensorboard):
            if path.exists():
                raise InputError(f"{path} is not from a samestep run, and would be overwritten; set another output")


def mark_export(folder: Path, step: int) -> None:
    (folder / "samestep.json").write_text(json.dumps({"format": EXPORT_FORMAT, "step": step}))


def mark_outdated(folder: Path) -> None:
    """An export of ours that no checkpoint stands behind any more, whatever step a later one has."""
    if exported_step(folder) is not None:
        mark_export(folder, OUTDATED)


def exported_step(folder: Path) -> int | None:
    """The step whose weights `folder` holds, or None if it is no export of ours."""
    return _read_field(folder / "samestep.json", "step")


def _read_field(file: Path, key: str) -> int | None:
    try:
        return json.loads(file.read_text())[key]
    except (OSError, ValueError, KeyError, TypeError):
        return None
