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
from samestep.console import Messages, messages
from samestep.distributed import World, rank_and_world_size
from samestep.engine import hardware
from samestep.errors import InputError
from samestep.export.publish import publish_export
from samestep.scoring.scorers import Position
from samestep.storage import Place
from samestep.trainer import arguments
from samestep.trainer.build import build, choose_modality
from samestep.trainer.evaluation import Evaluator
from samestep.trainer.loop import Limits
from samestep.trainer.predictions import CONFUSIONS
from samestep.trainer.replay import Replay, replay
from samestep.trainer.run import Run
from samestep.trainer.verify import Verdict, verify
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
        components = arguments.components_of(
            model, train_data, eval_data, collate=collate, loss=loss, count=count, metrics=metrics
        )
        config = load_config(config, needs=["model.name"] * (model is None), has_eval=bool(components.sets))
        self.config, self._components = arguments.as_files(config, components)
        self._callbacks, self._has_fitted = list(callbacks), False

    def fit(
        self, *, stop_at: int | None = None, time_limit_s: float | None = None, accept_changes: bool = False
    ) -> State:
        """Start or resume the run, and export it to `output/model` once it is finished.

        `stop_at` and `time_limit_s` save and pause, without changing the schedule.
        """
        deadline = None if time_limit_s is None else time.monotonic() + time_limit_s
        with self._open_run(accept_changes) as run:
            if self._has_fitted and self._components.model is not None and run.start.checkpoint is None:
                log.warning(
                    "The last fit left no checkpoint, so this one starts from the model's weights as it left them"
                )
            self._has_fitted = True
            return run.fit(Limits(stop_at, deadline))

    def evaluate(self) -> list[Record]:
        """Evaluate the newest checkpoint, or the initial model if there is none, and return the records."""
        config = self.config
        if config.data.eval is None and not self._components.sets and not config.eval.tasks:
            raise InputError("data.eval is missing; set it like data.eval=held_out.jsonl")
        with self._call_scope():
            modality = choose_modality(config, self._components)
            sets = modality.prepare(training=False)
            world = self._world()
            checkpoint = self._newest(world)
            if checkpoint is None and config.output is not None:
                log.warning(f"{config.output} has no checkpoint, so this evaluates the initial model")
            numerics = hardware.process_settings(world.device, config.layout, config.train)
            with Watchdog(world, config.timeout) as watchdog, numerics:
                evaluator = Evaluator(modality, world, sets, training=False)
                setup = build(modality, world, checkpoint, sampler=None)
                setup.engine.model.write_back()
                step = checkpoint.metadata["state"]["step"] if checkpoint else 0
                beat = partial(watchdog.beat, "evaluating", slow=True)
                return [
                    record
                    for record in evaluator.evaluate(setup, "eval", Position(step, max(step, 1)), beat)
                    if record["kind"] not in ("answer", CONFUSIONS)
                ]

    def save(self) -> Place:
        """The path of a checkpoint of the run as it stands. `fit` leaves one; before it, one is written."""
        if checkpoint := self._newest(self._world()):
            return checkpoint.path
        with self._open_run(accept_changes=False) as run:
            return run.save()

    def export(self, path: str | os.PathLike[str], *, best: str | None = None, merge: bool = False) -> Place:
        """Write the run as it stands, or its best step by a rule of `eval.best`, as a Hugging Face folder."""
        newest = Checkpoint(self.save())

        def write() -> Place:
            checkpoint = newest if best is None else RunFolder(str(self.config.output)).checkpoint(best=best)
            return publish_export(checkpoint, storage.place(path), merge=merge)

        return self._world().on_rank0(write)

    def verify(self, steps: int = 2) -> Verdict:
        """Compare the gradients of a few steps with those of plain PyTorch. The result is true if they agree."""
        with self._call_scope():
            verdict = verify(self.config, steps, self._components)
            log.log(logging.INFO if verdict else logging.WARNING, verdict.summary)
            return verdict

    def replay(self) -> Replay:
        """Recompute a bitwise run's newest checkpoint from the one before. The result is true if every bit agrees."""
        with self._call_scope():
            result = replay(load_config(self.config, needs=["output"], has_eval=True), self._components)
            log.log(logging.INFO if result else logging.WARNING, result.summary)
            return result

    @contextmanager
    def _call_scope(self) -> Iterator[Messages]:
        """Send the log to the console. Afterwards a user's module has its `requires_grad` flags again."""
        with messages(is_rank0=rank_and_world_size()[0] == 0) as console, ExitStack() as stack:
            for weight in () if self._components.model is None else self._components.model.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
            yield console

    def _world(self) -> World:
        return World.join(self.config.layout.device, start_seconds(self.config.timeout))

    def _newest(self, world: World) -> Checkpoint | None:
        output = self.config.output
        return None if output is None else RunFolder(output).checkpoints.newest(world)

    @contextmanager
    def _open_run(self, accept_changes: bool) -> Iterator[Run]:
        needs = ["output"] if self._components.train else ["data.train", "output"]
        config = load_config(self.config, needs=needs, has_eval=bool(self._components.sets))
        with self._call_scope() as console, ExitStack() as stack:
            if null_gpu.ACTIVE:
                log.warning(null_gpu.WARNING)
            yield Run(choose_modality(config, self._components), self._callbacks, console, accept_changes, stack)
