"""The public Trainer."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from samestep import null_gpu, storage
from samestep.callbacks.base import State
from samestep.callbacks.watchdog import Watchdog, start_seconds
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.store import Checkpoint
from samestep.config.load import ConfigLike, load_config
from samestep.console import messages
from samestep.distributed import World, launched_as
from samestep.engine import hardware
from samestep.errors import InputError
from samestep.export.publish import publish_export
from samestep.modalities.base import evaluation
from samestep.storage import Place
from samestep.trainer import arguments
from samestep.trainer.looping import Limits
from samestep.trainer.run import Training
from samestep.types import Record

log = logging.getLogger(__name__)


class Trainer:
    """A run. Its state is its folder: every method starts from the newest checkpoint there.

    `config` is a path, a dict or a `Config`. Under torchrun, every rank makes the same calls.
    docs/python.md has the other arguments.
    """

    def __init__(
        self,
        config: ConfigLike,
        *,
        model: nn.Module | None = None,
        train_data: Any = None,
        eval_data: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        count: Callable[[Any], Any] | None = None,
        metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        parts = arguments.parts_of(
            model, train_data, eval_data, collate=collate, loss=loss, count=count, metrics=metrics
        )
        config = load_config(config, needs=["model.name"] * (model is None), has_eval=bool(parts.sets))
        self.config, self._parts = arguments.as_files(config, parts)
        self._callbacks, self._has_fitted = list(callbacks), False

    def fit(
        self, *, stop_at: int | None = None, time_limit_s: float | None = None, accept_changes: bool = False
    ) -> State:
        """Start or resume the run, and export it to `output/model` once it is finished.

        `stop_at` and `time_limit_s` save and pause, without changing the schedule.
        """
        deadline = None if time_limit_s is None else time.monotonic() + time_limit_s
        with self._training(accept_changes) as training:
            if self._has_fitted and self._parts.model is not None and training.start.checkpoint is None:
                log.warning(
                    "The last fit left no checkpoint, so this one starts from the model's weights as it left them"
                )
            self._has_fitted = True
            return training.run(Limits(stop_at, deadline))

    def evaluate(self) -> list[Record]:
        """The records of an evaluation, for the newest checkpoint or else the initial model."""
        config = self.config
        if config.data.eval is None and not self._parts.sets:
            raise InputError("data.eval is missing; set it like data.eval=held_out.jsonl")
        with messages(speaks=launched_as()[0] == 0):
            subject = arguments.subject_of(config, self._parts)
            subject.prepare(training=False)
            world = self._world()
            checkpoint = self._newest(world)
            if checkpoint is None and config.output is not None:
                log.warning(f"{config.output} has no checkpoint, so this evaluates the initial model")
            numerics = hardware.numerics(world.device, config.layout, config.train.precision)
            with Watchdog(world, config.timeout) as watchdog, numerics:
                rig = subject.assemble(world, checkpoint, training=False)
                step = checkpoint.metadata["state"]["step"] if checkpoint else 0
                beat = partial(watchdog.beat, "evaluating", slow=True)
                return evaluation(rig, config, "eval", step, beat)

    def save(self) -> Place:
        """The path of a checkpoint of the run as it stands. `fit` leaves one; before it, one is written."""
        if checkpoint := self._newest(self._world()):
            return checkpoint.path
        with self._training(accept_changes=False) as training:
            return training.save()

    def export(self, path: str | os.PathLike[str], *, best: str | None = None, merge: bool = False) -> Place:
        """Write the run as it stands, or its best step by a rule of `eval.best`, as a Hugging Face folder."""
        newest = Checkpoint(self.save())

        def write() -> Place:
            checkpoint = newest if best is None else RunFolder(str(self.config.output)).checkpoint(best=best)
            return publish_export(checkpoint, storage.place(path), merge=merge)

        return self._world().on_rank0(write)

    def _world(self) -> World:
        return World.join(self.config.layout.device, start_seconds(self.config.timeout))

    def _newest(self, world: World) -> Checkpoint | None:
        output = self.config.output
        return None if output is None else RunFolder(output).checkpoints.newest(world)

    @contextmanager
    def _training(self, accept_changes: bool) -> Iterator[Training]:
        needs = ["output"] if self._parts.train else ["data.train", "output"]
        config = load_config(self.config, needs=needs, has_eval=bool(self._parts.sets))
        with messages(speaks=launched_as()[0] == 0) as said, ExitStack() as stack:
            if null_gpu.ACTIVE:
                log.warning(null_gpu.WARNING)
            yield Training(arguments.subject_of(config, self._parts), self._callbacks, said, accept_changes, stack)
