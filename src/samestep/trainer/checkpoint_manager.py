"""What a run saves, what it keeps, and telling the callbacks once a save is whole."""

import copy
import logging
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep import storage
from samestep.callbacks.base import Callbacks, State
from samestep.callbacks.watchdog import Watchdog
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.saver import Saver, Target, facts_file, prune
from samestep.console import quiet_libraries
from samestep.distributed import World
from samestep.errors import RunError, why_unwritten
from samestep.modalities.base import Subject
from samestep.trainer.resume import PENDING

log = logging.getLogger(__name__)


@dataclass
class CheckpointManager:
    subject: Subject
    folder: RunFolder
    world: World
    saver: Saver
    watchdog: Watchdog
    state: State
    callbacks: Callbacks
    weights: Callable[[], Mapping[str, Tensor]]
    optimizer: Callable[[], Mapping[str, Tensor]]
    metadata: Callable[[], dict[str, Any]]
    in_trouble: Callable[[], bool]  # then the older checkpoints may be the last good ones
    in_use: Callable[[], set[int]]  # steps whose checkpoints a program is reading
    sync_records: Callable[[], None]  # a checkpoint counts on the records that were written before it
    saved_step: int | None  # of the newest checkpoint in the folder
    is_recovery: bool  # whether that is a recovery checkpoint, which the next checkpoint replaces
    saved_at: float = field(default=-math.inf, init=False)  # on the clock of time.monotonic()
    _under_way: tuple[State, list[Target]] | None = field(default=None, init=False)

    def save(self, *, checkpoint: bool, snapshot: bool, last: bool) -> None:
        state, settings = self.state, self.subject.config.checkpoint
        self.watchdog.beat(f"saving step {state.step}", slow=True)
        self.finish()
        is_written = state.step == self.saved_step  # before the step's evaluation, or by an earlier start
        state.checkpoints += checkpoint and (self.is_recovery or not is_written)
        metadata, files = self._contents({"callbacks": self.callbacks.state_dict()}, self.world)
        weights = self.weights()
        tensors = {**weights, **self.optimizer()}
        # The snapshot comes first: a run that resumes from the checkpoint does not pass this step again.
        targets = [Target(self.folder.snapshots, weights.keys())] if snapshot else []
        if checkpoint and not is_written:
            targets.append(self._new_checkpoint(tensors, is_recovery=False))
        background = settings.background and not last and not (checkpoint and is_written)
        if targets:
            self.saver.start(state.step, tensors, metadata, files, targets, background=background)
            self._under_way = copy.deepcopy(state), targets
        if not background:
            self.finish()
        if checkpoint and is_written:
            self._amend(metadata)

    def save_for_recovery(self, earlier: dict[str, Any], pending: dict[str, Any], buffers: dict[str, Tensor]) -> None:
        """A checkpoint that no callback hears of and that `checkpoint.keep` does not count, unless `save` follows.

        `earlier` facts and `buffers` take the place of the live ones. This uses the saver's process group only.
        """
        self.watchdog.beat(f"saving step {self.state.step}", slow=True)
        self.saver.wait()
        metadata, files = self._contents(earlier | {PENDING: pending}, self.saver.world)
        tensors = {name: buffers.get(name, tensor) for name, tensor in self.weights().items()} | dict(self.optimizer())
        target = self._new_checkpoint(tensors, is_recovery=True)
        self.saver.start(self.state.step, tensors, metadata, files, [target], background=False)

    def poll(self) -> None:
        if self._under_way is not None and self.saver.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is under way."""
        if self._under_way is not None:
            (state, targets), self._under_way = self._under_way, None
            self.saver.wait()
            for target in targets:
                if target.store is self.folder.checkpoints:
                    self.callbacks.tell("on_save", target.store.at(state.step).path, state=state)
                else:
                    log.info("Saved the weights in %s", target.store.at(state.step).path)

    def _contents(self, further: dict[str, Any], world: World) -> tuple[dict[str, Any], dict[str, bytes]]:
        def collect() -> tuple[dict[str, Any], dict[str, bytes]]:
            self.sync_records()
            return self.metadata() | further, self._files

        return world.on_all_ranks(collect)

    def _new_checkpoint(self, tensors: Mapping[str, Tensor], is_recovery: bool) -> Target:
        replaced = self.saved_step if self.is_recovery else None
        self.saved_step, self.is_recovery, self.saved_at = self.state.step, is_recovery, time.monotonic()
        target = Target(self.folder.checkpoints, tensors.keys(), replaced=replaced)
        return target if is_recovery else self._pruning(target)

    def _pruning(self, target: Target) -> Target:
        state = self.state
        spared = {*state.kept, *(standing["step"] for standing in state.best.values()), *self.in_use()}
        keep = None if self.in_trouble() and not state.finished else self.subject.config.checkpoint.keep
        return replace(target, newest=keep, spared=spared)

    def _amend(self, metadata: dict[str, Any]) -> None:
        """The step's tensors are saved already. A recovery checkpoint becomes an ordinary one."""
        store, step = self.folder.checkpoints, self.state.step

        def write() -> None:
            self.folder.upload()
            stored = {key: value for key, value in store.at(step).metadata.items() if key != PENDING}
            store.amend(step, facts_file(stored | {key: metadata[key] for key in ("state", "callbacks")}))

        self.world.on_rank0(lambda: writing(self.folder, write))
        if self.is_recovery:
            self.is_recovery = False
            self.world.on_rank0(lambda: prune(self._pruning(Target(store, ())), step))
            self.callbacks.tell("on_save", store.at(step).path)

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """The model's config and tokenizer, made once: a large tokenizer takes a second to write."""

        def make() -> dict[str, bytes]:
            with tempfile.TemporaryDirectory() as scratch, quiet_libraries():
                self.subject.save_files(Path(scratch))
                return {f"model/{name}": Path(scratch, name).read_bytes() for name in storage.files(Path(scratch))}

        try:
            return make() if self.world.rank == 0 else {}
        except OSError as error:
            raise RunError(f"the save failed in {tempfile.gettempdir()}: {why_unwritten(error)}") from None


def writing(folder: RunFolder, work: Callable[[], object]) -> None:
    """So that `World.on_first` can tell all ranks of a failure."""
    try:
        work()
    except OSError as error:
        raise RunError(f"cannot write to {folder.path}: {why_unwritten(error)}") from None
