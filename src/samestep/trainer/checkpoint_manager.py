"""Decides what a run saves and which checkpoints it keeps, and tells the callbacks when a save is complete."""

import copy
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from samestep import storage
from samestep.callbacks.base import Callbacks, State
from samestep.callbacks.watchdog import is_lost_peer, start_seconds
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.saver import Saver, Target, encode_metadata, prune
from samestep.console import quiet_libraries
from samestep.distributed import World
from samestep.errors import RunError, reraise_as
from samestep.trainer import resume
from samestep.trainer.context import RunContext
from samestep.trainer.resume import PENDING

log = logging.getLogger(__name__)


T = TypeVar("T")

_LAST_SAVE_SECONDS = 300  # how long a failed run waits for a save that is still running in the background


@contextmanager
def open_saver(run: RunContext) -> Iterator[Saver]:
    saver = Saver(run.world, start_seconds(run.config.timeout), run.folder.upload)
    try:
        yield saver
    except BaseException as error:
        run.watchdog.allow_long()
        is_second_ctrl_c = not isinstance(error, Exception)
        saver.cancel(0 if is_second_ctrl_c else 1 if is_lost_peer(error) else _LAST_SAVE_SECONDS)
        raise
    saver.close()


class CheckpointManager:
    def __init__(
        self,
        run: RunContext,
        saver: Saver,
        callbacks: Callbacks,
        is_diverging: Callable[[], bool] = lambda: False,
        sync_records: Callable[[], None] = lambda: None,
    ) -> None:
        """While the run `is_diverging`, no checkpoint is removed, since the older ones may be the last good ones.

        `sync_records` flushes metrics.jsonl, because a checkpoint refers to the records that were written before it.
        """
        self._run, self.saver, self.callbacks = run, saver, callbacks
        self.modality, self.folder, self.world, self.watchdog = run.setup.modality, run.folder, run.world, run.watchdog
        self.state, self.is_diverging, self.sync_records = run.start.state, is_diverging, sync_records
        self.saved_step = self.state.step if run.start.is_ours else None  # of the newest checkpoint in the folder
        self.is_recovery = run.start.pending is not None  # whether that one is a recovery checkpoint, to be replaced
        self.saved_at = -math.inf  # on the clock of time.monotonic()
        self._in_progress: tuple[State, list[Target]] | None = None

    def save(self, *, checkpoint: bool, snapshot: bool, last: bool) -> None:
        state, settings = self.state, self._run.config.checkpoint
        self.watchdog.beat(f"saving step {state.step}", slow=True)
        self.finish()
        is_written = state.step == self.saved_step  # by a recovery save, or by an earlier start
        state.checkpoints += checkpoint and (self.is_recovery or not is_written)
        metadata, files = self._contents({"callbacks": self.callbacks.state_dict()}, self.world)
        weights = self._run.setup.state_dict()
        tensors = {**weights, **self._training_state()}
        # The snapshot comes first, because a run that resumes from the checkpoint would not write it.
        targets = [Target(self.folder.snapshots, weights.keys())] if snapshot else []
        if checkpoint and not is_written:
            targets.append(self._new_checkpoint(tensors, is_recovery=False))
        background = settings.background and not last and not (checkpoint and is_written)
        if targets:
            self.saver.start(state.step, tensors, metadata, files, targets, background=background)
            self._in_progress = copy.deepcopy(state), targets
        if not background:
            self.finish()
        if checkpoint and is_written:
            self._amend(metadata)

    def save_for_recovery(self, overrides: dict[str, Any], pending: dict[str, Any], buffers: dict[str, Tensor]) -> None:
        """Save a recovery checkpoint. Unless `save` follows, no callback is told and `checkpoint.keep` ignores it.

        `overrides` and `buffers` replace the live metadata and buffers. Only the saver's process group is used.
        """
        self.watchdog.beat(f"saving step {self.state.step}", slow=True)
        self.saver.wait()
        metadata, files = self._contents(overrides | {PENDING: pending}, self.saver.world)
        tensors = {name: buffers.get(name, tensor) for name, tensor in self._run.setup.state_dict().items()}
        tensors |= self._training_state()
        target = self._new_checkpoint(tensors, is_recovery=True)
        self.saver.start(self.state.step, tensors, metadata, files, [target], background=False)

    def poll(self) -> None:
        if self._in_progress is not None and self.saver.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is in progress, and call `on_save`."""
        if self._in_progress is not None:
            (state, targets), self._in_progress = self._in_progress, None
            self.saver.wait()
            for target in targets:
                if target.store is self.folder.checkpoints:
                    self.callbacks.call("on_save", target.store.at(state.step).path, state=state)
                else:
                    log.info("Saved the weights in %s", target.store.at(state.step).path)

    def _training_state(self) -> dict[str, Tensor]:
        """What a checkpoint has beyond a snapshot's tensors."""
        rollouts = self._run.setup.rollouts
        return self._run.optimizer.tensors() | (rollouts.state_dict(self.state.step) if rollouts else {})

    def _contents(self, extra: dict[str, Any], world: World) -> tuple[dict[str, Any], dict[str, bytes]]:
        def collect() -> tuple[dict[str, Any], dict[str, bytes]]:
            self.sync_records()
            metadata = resume.metadata(self.modality, self.state, self._run.start.origin) | self._run.setup.metadata()
            return metadata | extra, self._assets

        return world.on_all_ranks(collect)

    def _new_checkpoint(self, tensors: Mapping[str, Tensor], is_recovery: bool) -> Target:
        replaced = self.saved_step if self.is_recovery else None
        self.saved_step, self.is_recovery, self.saved_at = self.state.step, is_recovery, time.monotonic()
        target = Target(self.folder.checkpoints, tensors.keys(), replaced=replaced)
        return target if is_recovery else self._with_pruning(target)

    def _with_pruning(self, target: Target) -> Target:
        state = self.state
        best_steps = (best["step"] for best in state.best.values())
        spared = {*state.kept, *best_steps, *self._run.programs.steps_in_use()}
        keep = None if self.is_diverging() and not state.finished else self._run.config.checkpoint.keep
        return replace(target, newest=keep, spared=spared, trusted_until=self._run.setup.engine.trusted_until)

    def _amend(self, metadata: dict[str, Any]) -> None:
        """Update the metadata of a step whose tensors are already saved. A recovery checkpoint becomes a normal one."""
        store, step = self.folder.checkpoints, self.state.step

        def write() -> None:
            self.folder.upload()
            stored = {key: value for key, value in store.at(step).metadata.items() if key != PENDING}
            store.amend(step, encode_metadata(stored | {key: metadata[key] for key in ("state", "callbacks")}))

        self.world.on_rank0(lambda: writing(self.folder, write))
        if self.is_recovery:
            self.is_recovery = False
            self.world.on_rank0(lambda: prune(self._with_pruning(Target(store, ())), step))
            self.callbacks.call("on_save", store.at(step).path)

    @cached_property
    def _assets(self) -> dict[str, bytes]:
        """The model's config and tokenizer. They are serialized once, since a large tokenizer takes a second."""
        if self.world.rank > 0:
            return {}
        failing = reraise_as(RunError, f"the save failed in {tempfile.gettempdir()}", OSError)
        with failing, tempfile.TemporaryDirectory() as scratch, quiet_libraries():
            self.modality.save_assets(Path(scratch))
            return {f"model/{name}": Path(scratch, name).read_bytes() for name in storage.files(Path(scratch))}


def writing(folder: RunFolder, work: Callable[[], T]) -> T:
    """Run `work` if the folder is still this job's. I/O errors become RunErrors, which all ranks can be told of."""
    with reraise_as(RunError, f"cannot write to {folder.path}", OSError):
        folder.check_owned()
        result = work()
        folder.check_not_lost()
        return result
