"""A folder of checkpoints: listing, verifying, publishing and removing them.

On a disk, a checkpoint is built under a hidden name and then renamed. An object store cannot rename, so there a
checkpoint has a marker file while it is written or removed, and is ignored if it has that marker and no manifest.
"""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from samestep import storage
from samestep.checkpoint import manifest
from samestep.checkpoint.tensors import StoredTensors
from samestep.config import Config
from samestep.distributed import World
from samestep.errors import InputError, RunError, reraise_as, some
from samestep.storage import Place, Url

log = logging.getLogger(__name__)

FORMAT = 2
METADATA, _AMENDED_METADATA = "state.json", "state.evaluated.json"
_UNFINISHED = "unfinished"
_STEP = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})")
_SINGLE_PROCESS = World(torch.device("cpu"))


@dataclass(frozen=True)
class Checkpoint:
    path: Place

    @cached_property
    def metadata(self) -> dict[str, Any]:
        with reraise_as(RunError, f"cannot read the checkpoint {self.path}", OSError, ValueError, KeyError, TypeError):
            name = _AMENDED_METADATA if _AMENDED_METADATA in (manifest.read(self.path) or ()) else METADATA
            metadata = json.loads((self.path / name).read_text(encoding="utf-8"))
            version = metadata["format"]
        self._check_format(version)
        return metadata

    @property
    def step(self) -> int:
        return self.metadata["state"]["step"]

    @cached_property
    def digest(self) -> str:
        """Identifies the tensors, through their checksums. Format 1 has none, so there the metadata stands in."""
        metadata = self.metadata  # It raises a RunError if the manifest is damaged.
        files = {name: entry for name, entry in (manifest.read(self.path) or {}).items() if "tensors/" in name}
        return hashlib.sha256(json.dumps(files or metadata, sort_keys=True).encode()).hexdigest()[:32]

    @cached_property
    def tensors(self) -> StoredTensors:
        return StoredTensors(self.path / "tensors")

    @cached_property
    def model_files(self) -> Path:
        """A local folder with the model's config and tokenizer, which an export needs beside the weights."""
        folder = self.path / "model"
        if isinstance(folder, Path):
            return folder
        copy = Path(tempfile.mkdtemp(prefix="samestep-"))
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        with _reading(self.path):
            for name in folder.files():
                storage.copy(folder / name, copy / name)
        return copy

    def is_continued_by(self, config: Config) -> bool:
        """False if a new run of `config` only starts from these weights."""
        is_ours = config.output is not None and self.path.parent.parent == storage.place(config.output)
        return is_ours or "data" not in config.resume.without

    def damage(self, world: World = _SINGLE_PROCESS) -> str | None:
        """Describe the checkpoint's damage, or return None. The ranks divide its files among them."""

        def check(files: manifest.Files) -> list[str]:
            assigned = sorted(files, key=lambda name: -files[name]["bytes"])[world.rank :: world.size]
            with _reading(self.path):
                return [fault for name in assigned if (fault := manifest.check_file(self.path, name, files[name]))]

        files_or_damage = world.on_rank0(self._files_to_check)
        if isinstance(files_or_damage, str):
            return files_or_damage
        faults = world.gather(world.on_all_ranks(lambda: check(files_or_damage)))
        return world.on_rank0(lambda: some(itertools.chain(*faults)) or None)

    def _files_to_check(self) -> manifest.Files | str:
        """The manifest's entries, or a description of the damage if they cannot be read."""
        with _reading(self.path):
            try:
                if (files := manifest.read(self.path)) is not None:
                    return files
                problem = f"{manifest.NAME} is missing"
            except ValueError as error:
                problem = str(error)
            try:
                version = json.loads((self.path / METADATA).read_text(encoding="utf-8"))["format"]
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return f"{METADATA} is missing or not readable"
            self._check_format(version)
            return self._check_format_1() if version == 1 else problem

    def _check_format_1(self) -> manifest.Files | str:
        """Format 1 has no checksums, so only missing and truncated files can be detected."""
        try:
            needed = self.tensors.minimum_file_sizes()
        except RunError:
            return "tensors/.metadata is missing or not readable"
        sizes = storage.files(self.path / "tensors")
        return some(f"tensors/{name} is missing or cut" for name in needed if sizes.get(name, -1) < needed[name]) or {}

    def _check_format(self, version: object) -> None:
        if version not in range(1, FORMAT + 1):
            raise InputError(f"{self.path} has format {version}, and this samestep reads up to {FORMAT}; upgrade it")


@dataclass(frozen=True)
class CheckpointStore:
    folder: Place
    aside: Place  # For checkpoints that the run no longer uses but must not delete.
    check_owned: Callable[[], None] = field(compare=False)  # Raises if the job has lost the run folder.

    def steps(self) -> list[int]:
        with _reading(self.folder):
            if isinstance(self.folder, Path):
                names = _folders_in(self.folder)
            else:
                files = self.folder.files()
                names = {name.partition("/")[0] for name in files} - set(_unfinished(files))
        return sorted(int(name[5:]) for name in names if _STEP.fullmatch(name))

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step:06d}")

    def verified(self, step: int, world: World = _SINGLE_PROCESS) -> Checkpoint:
        checkpoint = self.at(step)
        if damage := checkpoint.damage(world):
            raise RunError(f"the checkpoint {checkpoint.path} is damaged: {damage}")
        return checkpoint

    def newest(self, world: World = _SINGLE_PROCESS) -> Checkpoint | None:
        """The newest intact checkpoint. If all are damaged this raises, so that a run never starts over silently."""
        damaged: list[str] = []
        for step in reversed(world.on_rank0(self.steps)):
            checkpoint = self.at(step)
            if not (damage := checkpoint.damage(world)):
                for problem in damaged:
                    log.warning(f"The checkpoint {problem}. Falling back to step {step}")
                return checkpoint
            damaged.append(f"{checkpoint.path} is damaged: {damage}")
        if damaged:
            lines = "".join(f"\n  {problem}" for problem in damaged)
            raise RunError(f"every checkpoint is damaged:{lines}\nRestore one, or set another output to start over.")
        return None

    def staging(self, step: int) -> Place:
        path = self.at(step).path
        return storage.staging_path(path) if isinstance(path, Path) else path

    def begin(self, step: int) -> None:
        """Remove the partial checkpoints of a killed job, and create the folder for a new one."""
        self.clear_leftovers()
        staging = self.staging(step)
        if isinstance(staging, Path):
            (staging / "tensors").mkdir(parents=True)
        else:
            self._remove(staging)  # A killed job may have saved a snapshot after its last checkpoint.
            (staging / _UNFINISHED).write_text("")

    def publish(self, step: int, files: manifest.Files) -> None:
        staging = self.staging(step)
        sizes = staging.files() if isinstance(staging, Url) else {name: _size(staging / name) for name in files}
        if missing := [name for name, entry in files.items() if sizes.get(name) != entry["bytes"]]:
            raise RunError(
                f"the save of step {step} failed: rank 0 does not find {some(missing)} in {self.folder} as written. "
                "Every machine must see the same output. Older checkpoints are untouched"
            )
        self.check_owned()
        manifest.write(staging, files)
        path = self.at(step).path
        if isinstance(path, Path):
            storage.publish(path)
        else:
            (path / _UNFINISHED).unlink()

    def amend(self, step: int, metadata: bytes) -> None:
        """Replace a checkpoint's metadata. A kill at any point leaves a manifest that lists one complete version."""
        path = self.at(step).path
        if (files := manifest.read(path)) is None:
            return
        self.check_owned()
        others = {name: entry for name, entry in files.items() if name not in (METADATA, _AMENDED_METADATA)}
        amended = {_AMENDED_METADATA: files[_AMENDED_METADATA]} if _AMENDED_METADATA in files else None
        manifest.write(path, others | (amended or manifest.write_bytes(path, _AMENDED_METADATA, metadata)))
        manifest.write(path, others | manifest.write_bytes(path, METADATA, metadata))
        (path / _AMENDED_METADATA).unlink()

    def prune(self, newest: int | None, spared: Collection[int], replaced: int | None = None) -> None:
        """Remove all but the `newest` and the `spared`. The step `replaced` is always removed, and is not counted."""
        if replaced is not None and replaced in self.steps():
            self._remove(self.at(replaced).path)
        for step in self.steps()[:-newest] if newest else ():
            if step not in spared:
                self._remove(self.at(step).path)

    def set_aside(self, step: int) -> Place:
        path = self.at(step).path
        target = unused(self.aside, f"{self.folder.name}-{path.name}")
        if isinstance(path, Path) and isinstance(target, Path):
            target.parent.mkdir(exist_ok=True)
            shutil.move(path, target)
        elif isinstance(path, Url) and isinstance(target, Url):
            for name in path.files():
                (path / name).copy_to(target / name)
            self._remove(path)
        return target

    def clear_leftovers(self) -> None:
        self.check_owned()  # Otherwise the partial checkpoint may be another job's save in progress.
        if isinstance(self.folder, Path):
            for leftover in self.folder.glob(".step-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        else:
            for name in _unfinished(self.folder.files()):
                self._remove(self.folder / name)

    def _remove(self, path: Place) -> None:
        self.check_owned()
        if isinstance(path, Path):
            storage.remove(path)
        elif files := path.files():
            (path / _UNFINISHED).write_text("")
            for name in (manifest.NAME, *(files.keys() - {manifest.NAME, _UNFINISHED}), _UNFINISHED):
                (path / name).unlink()
            path.remove_empty_folders()


def unused(folder: Place, name: str) -> Place:
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(folder / name for name in names if not (folder / name).exists())


def _folders_in(folder: Path) -> set[str]:
    """`Path.glob` treats an unreadable folder as empty, which would make the run start over."""
    if not os.path.lexists(folder) and not folder.exists():  # `exists` raises I/O errors, which `lexists` hides.
        return set()
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if not entry.is_file()}  # A broken link counts as damaged.


def _size(file: Path) -> int | None:
    try:
        with file.open("rb") as stream:  # Opening the file bypasses a network file system's cached size.
            return stream.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return None


def _unfinished(files: Collection[str]) -> list[str]:
    marked = (name.partition("/")[0] for name in files if name.partition("/")[2] == _UNFINISHED)
    return [name for name in marked if _STEP.fullmatch(name) and f"{name}/{manifest.NAME}" not in files]


def _reading(path: Place) -> AbstractContextManager[None]:
    return reraise_as(RunError, f"cannot read {path}", OSError)
