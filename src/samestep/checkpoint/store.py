"""Checkpoints: each is built under a hidden name, and renamed once every rank has written its part."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep import storage
from samestep.checkpoint.tensors import StoredTensors, write_tensors
from samestep.errors import InputError, RunError
from samestep.mesh import World

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def facts(self) -> dict[str, Any]:
        try:
            facts = json.loads((self.path / "state.json").read_text(encoding="utf-8"))
            version = facts["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RunError(
                f"cannot read the checkpoint {self.path}: {error}; move it away to use an earlier one"
            ) from None
        if version != FORMAT:
            raise InputError(f"{self.path} has format {version}, and this samestep reads {FORMAT}; upgrade it")
        return facts

    @cached_property
    def tensors(self) -> StoredTensors:
        return StoredTensors(self.path / "tensors")

    @property
    def model_files(self) -> Path:
        """The model's config and tokenizer, so that an export needs nothing else."""
        return self.path / "model"


@dataclass(frozen=True)
class Store:
    folder: Path

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]{6,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step:06d}")

    def newest(self) -> Checkpoint | None:
        return self.at(steps[-1]) if (steps := self.steps()) else None

    def save(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        facts: Mapping[str, Any],
        write_model_files: Callable[[Path], None],
        keep: int | None,
        world: World,
    ) -> Path:
        """Called by every rank. Older checkpoints go only after this one is whole."""
        path = self.at(step).path
        staged = Checkpoint(storage.staging_path(path))

        def begin() -> None:
            for leftover in self.folder.glob(".step-*"):  # of a run that was killed
                shutil.rmtree(leftover)
            staged.model_files.mkdir(parents=True)
            write_model_files(staged.model_files)
            (staged.path / "state.json").write_text(json.dumps({"format": FORMAT, **facts}, indent=1))

        def commit() -> None:
            storage.publish(path)
            for old in self.steps()[:-keep] if keep else ():
                storage.remove(self.at(old).path)

        world.on_first(lambda: self._writing(begin))
        write_tensors(tensors, staged.path / "tensors")
        world.on_first(lambda: self._writing(commit))
        return path

    def _writing(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            raise RunError(f"cannot write a checkpoint in {self.folder}: {error}") from None
