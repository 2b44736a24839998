"""A folder of checkpoints: which are there, which are whole, and how one comes and goes.

On a disk, a checkpoint is built under a hidden name and renamed. An object store cannot rename, so
there one that is being written or removed carries a marker, and counts only if it has its manifest.
"""

import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from samestep import storage
from samestep.checkpoint import manifest
from samestep.checkpoint.tensors import StoredTensors
from samestep.distributed import World
from samestep.errors import InputError, RunError, first_line, some
from samestep.storage import Place, Url

log = logging.getLogger(__name__)

FORMAT = 2
FACTS, LATER_FACTS = "state.json", "state.evaluated.json"
_UNFINISHED = "unfinished"
_STEP = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})")
_ALONE = World(torch.device("cpu"))


@dataclass(frozen=True)
class Checkpoint:
    path: Place

    @cached_property
    def metadata(self) -> dict[str, Any]:
        try:
            name = LATER_FACTS if LATER_FACTS in (manifest.read(self.path) or ()) else FACTS
            metadata = json.loads((self.path / name).read_text(encoding="utf-8"))
            version = metadata["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RunError(f"cannot read the checkpoint {self.path}: {error}") from None
        self._check_format(version)
        return metadata

    @cached_property
    def tensors(self) -> StoredTensors:
        return StoredTensors(self.path / "tensors")

    @cached_property
    def model_files(self) -> Path:
        """The model's config and tokenizer, so that an export needs nothing else. Always on this machine."""
        folder = self.path / "model"
        if isinstance(folder, Path):
            return folder
        copy = Path(tempfile.mkdtemp(prefix="samestep-"))
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        with _reading(self.path):
            for name in folder.files():
                storage.copy(folder / name, copy / name)
        return copy

    def damage(self, world: World = _ALONE) -> str | None:
        """What is wrong with it, if anything. The ranks share the reading."""

        def check(files: manifest.Files) -> list[str]:
            mine = sorted(files, key=lambda name: -files[name]["bytes"])[world.rank :: world.size]
            with _reading(self.path):
                return [fault for name in mine if (fault := manifest.fault(self.path, name, files[name]))]

        listed = world.on_rank0(self._listed)
        if isinstance(listed, str):
            return listed
        faults = world.gather(world.on_all_ranks(lambda: check(listed)))
        return world.on_rank0(lambda: some(itertools.chain(*faults)) or None)

    def _listed(self) -> manifest.Files | str:
        """The files to check, or else what is wrong."""
        with _reading(self.path):
            try:
                if (files := manifest.read(self.path)) is not None:
                    return files
                problem = f"{manifest.NAME} is missing"
            except ValueError as error:
                problem = str(error)
            try:
                version = json.loads((self.path / FACTS).read_text(encoding="utf-8"))["format"]
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return f"{FACTS} is missing or not readable"
            self._check_format(version)
            return self._listed_in_format_1() if version == 1 else problem

    def _listed_in_format_1(self) -> manifest.Files | str:
        """It has no checksums, so only a file that is missing or cut can be noticed."""
        try:
            needed = self.tensors.least_sizes()
        except RunError:
            return "tensors/.metadata is missing or not readable"
        found = storage.files(self.path / "tensors")
        return some(f"tensors/{name} is missing or cut" for name in needed if found.get(name, -1) < needed[name]) or {}

    def _check_format(self, version: object) -> None:
        if version not in range(1, FORMAT + 1):
            raise InputError(f"{self.path} has format {version}, and this samestep reads up to {FORMAT}; upgrade it")


@dataclass(frozen=True)
class CheckpointStore:
    folder: Place
    aside: Place  # where checkpoints go that the run has no use for, and must not delete
    check_held: Callable[[], None] = field(default=lambda: None, compare=False)  # raises if another job took over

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

    def whole(self, step: int, world: World = _ALONE) -> Checkpoint:
        checkpoint = self.at(step)
        if damage := checkpoint.damage(world):
            raise RunError(f"the checkpoint {checkpoint.path} is damaged: {damage}")
        return checkpoint

    def newest(self, world: World = _ALONE) -> Checkpoint | None:
        """The newest whole one. None only if there are none at all, so that a run never starts over unasked."""
        damaged: list[str] = []
        for step in reversed(world.on_rank0(self.steps)):
            checkpoint = self.at(step)
            if not (damage := checkpoint.damage(world)):
                for each in damaged:
                    log.warning(f"The checkpoint {each}. Falling back to step {step}")
                return checkpoint
            damaged.append(f"{checkpoint.path} is damaged: {damage}")
        if damaged:
            listed = "".join(f"\n  {each}" for each in damaged)
            raise RunError(f"no checkpoint is whole:{listed}\nRestore one, or set another output to start over.")
        return None

    def staging(self, step: int) -> Place:
        path = self.at(step).path
        return storage.staging_path(path) if isinstance(path, Path) else path

    def begin(self, step: int) -> None:
        """Clear away what a killed job left, and make room for a new checkpoint."""
        self.clear_leftovers()
        staging = self.staging(step)
        if isinstance(staging, Path):
            (staging / "tensors").mkdir(parents=True)
        else:
            self._remove(staging)  # weights that a killed job saved after its last checkpoint
            (staging / _UNFINISHED).write_text("")

    def publish(self, step: int, files: manifest.Files) -> None:
        staging = self.staging(step)
        found = staging.files() if isinstance(staging, Url) else {name: _size(staging / name) for name in files}
        if unseen := [name for name, entry in files.items() if found.get(name) != entry["bytes"]]:
            raise RunError(
                f"the save of step {step} failed: rank 0 does not find {some(unseen)} in {self.folder} as written. "
                "Every machine must see the same output. Older checkpoints are untouched"
            )
        self.check_held()
        manifest.write(staging, files)
        path = self.at(step).path
        if isinstance(path, Path):
            storage.publish(path)
        else:
            (path / _UNFINISHED).unlink()

    def amend(self, step: int, metadata: bytes) -> None:
        """Newer facts for the same weights. Wherever this is killed, the manifest lists one complete file of facts."""
        path = self.at(step).path
        if (files := manifest.read(path)) is None:
            return
        self.check_held()
        others = {name: entry for name, entry in files.items() if name not in (FACTS, LATER_FACTS)}
        later = {LATER_FACTS: files[LATER_FACTS]} if LATER_FACTS in files else None
        manifest.write(path, others | (later or manifest.write_bytes(path, LATER_FACTS, metadata)))
        manifest.write(path, others | manifest.write_bytes(path, FACTS, metadata))
        (path / LATER_FACTS).unlink()

    def prune(self, newest: int | None, spared: Collection[int], replaced: int | None = None) -> None:
        """The `replaced` step goes in any case, and does not count among the `newest`."""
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
        self.check_held()  # or they are the successor's save under way
        if isinstance(self.folder, Path):
            for leftover in self.folder.glob(".step-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        else:
            for name in _unfinished(self.folder.files()):
                self._remove(self.folder / name)

    def _remove(self, path: Place) -> None:
        if isinstance(path, Path):
            storage.remove(path)
        elif files := path.files():
            self.check_held()
            (path / _UNFINISHED).write_text("")
            for name in (manifest.NAME, *(files.keys() - {manifest.NAME, _UNFINISHED}), _UNFINISHED):
                (path / name).unlink()
            path.remove_empty_folders()


def unused(folder: Place, name: str) -> Place:
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(folder / each for each in names if not (folder / each).exists())


def _folders_in(folder: Path) -> set[str]:
    """pathlib's `glob` takes a folder that cannot be read for an empty one, and the run would start over."""
    if not os.path.lexists(folder) and not folder.exists():  # only the second raises a disk's error
        return set()
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if not entry.is_file()}  # a link that leads nowhere is damage


def _size(file: Path) -> int | None:
    try:
        with file.open("rb") as stream:  # opening makes a network file system ask its server
            return stream.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return None


def _unfinished(files: Collection[str]) -> list[str]:
    marked = (name.partition("/")[0] for name in files if name.partition("/")[2] == _UNFINISHED)
    return [name for name in marked if _STEP.fullmatch(name) and f"{name}/{manifest.NAME}" not in files]


@contextmanager
def _reading(path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot read {path}: {first_line(error)}") from None
