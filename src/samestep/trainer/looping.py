"""The loop of one start, wired to its model, its callbacks and its saves."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from samestep.callbacks.base import Callback, Callbacks
from samestep.callbacks.best import BestRules
from samestep.callbacks.control import Control
from samestep.callbacks.garbage import GarbageCollection
from samestep.callbacks.intervals import Milestones, SaveByClock
from samestep.callbacks.programs import Programs
from samestep.callbacks.stopping import Divergence, Pause, Signals
from samestep.callbacks.watchdog import Watchdog, is_lost_peer, start_seconds
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.saver import Saver
from samestep.config.recipe import recipe
from samestep.distributed import World
from samestep.errors import first_line
from samestep.metrics import MetricSums
from samestep.modalities.base import Rig, Subject, evaluation
from samestep.optim.optimizer import Optimizer
from samestep.trainer import resume
from samestep.trainer.checkpoint_manager import CheckpointManager, writing
from samestep.trainer.live_config import LiveConfig
from samestep.trainer.loop import Loop
from samestep.trainer.monitoring import Monitoring
from samestep.trainer.recovery import Recovery
from samestep.types import Record, StepData

log = logging.getLogger(__name__)

_LAST_SAVE_SECONDS = 300  # that a run which has failed gives to a save in the background


@dataclass(frozen=True)
class Limits:
    stop_at: int | None = None
    deadline: float | None = None  # on the clock of time.monotonic()


class _BrokenOff(Exception):
    """Raised on all ranks between two passes of an evaluation."""


@dataclass
class Looping:
    subject: Subject
    world: World
    folder: RunFolder
    start: resume.Start
    steering: LiveConfig
    rig: Rig
    optimizer: Optimizer
    watchdog: Watchdog
    best: BestRules
    programs: Programs
    signals: Signals
    has_eval_sets: bool

    def run(self, limits: Limits, watching: Monitoring, users: Sequence[Callback]) -> None:
        config, state = self.subject.config, self.start.state
        with ExitStack() as stack:
            saver = stack.enter_context(self._saver())
            pause = Pause(limits.stop_at, limits.deadline, lambda: saver.seconds)
            clock = SaveByClock(lambda: self.steering.config.checkpoint, lambda: saving.saved_at)
            callbacks = self._callbacks(watching, [pause, clock] if self.world.rank == 0 else [pause], users)
            saving: CheckpointManager = self._saving(saver, callbacks, watching.metrics_file.sync)
            stack.callback(callbacks.tell, "on_end")
            stack.enter_context(_telling_errors(callbacks))
            self.optimizer.before_update = partial(callbacks.tell, "on_before_update")
            callbacks.tell("on_start")
            if config.eval.at_start and state.step == state.evaluations == 0:
                state.evaluation_due = "eval"
            first_step = state.step
            evaluates = bool(self.has_eval_sets or config.eval.train_rows or config.eval.prompts or config.data.test)
            recovery = stack.enter_context(Recovery(saving, watching.recorder, evaluates))
            callbacks.guard = recovery.guard
            loop = Loop(
                state=state,
                rate=self.steering.rate,
                train=partial(self._train, watching),
                # One that is being made up for ignores the time limit, or a short limit would never get past it.
                evaluate=lambda split: self._evaluate(split, pause if state.step > first_step else None),
                saves=saving,
                recovery=recovery,
                recorder=watching.recorder,
                callbacks=callbacks,
            )
            stack.enter_context(watching.running())
            if (chosen := self.start.chosen) and self.start.checkpoint:
                origin = {"checkpoint": str(self.start.checkpoint.path), "without": chosen.without}
                loop.publish({"kind": "resume", "step": state.step, **origin}, heard=False)
            if self.start.changes:
                loop.publish({"kind": "change", "step": state.step, "changes": self.start.changes}, heard=False)
            loop.run(stack.enter_context(closing(self.steering.steps(self.rig))), self.start.pending)

    def save(self) -> None:
        """The start as it is, with no loop around it."""
        with self._saver() as saver:
            nobody = Callbacks([], [], self.start.state, self.world)
            self._saving(saver, nobody).save(checkpoint=True, snapshot=False, last=True)

    @cached_property
    def _divergence(self) -> Divergence:
        return Divergence(self.subject.config.train.max_skipped_steps, scaled=self.rig.precision == "fp16")

    def _train(self, watching: Monitoring, data: StepData, step: int, lr: float) -> MetricSums:
        self.watchdog.before_step(step)
        self.optimizer.clip = self.steering.config.optimizer.clip
        with watching.step(data):
            return self.rig.train(data, self.optimizer, step, lr)

    def _evaluate(self, split: str, pause: Pause | None) -> list[Record] | None:
        """None if a signal or the time limit broke it off. A scheduler does not wait for a long one."""
        step = self.start.state.step

        def between() -> None:
            self.watchdog.beat(f"evaluating step {step}", slow=True)
            if self.world.all_reduce_max([bool(self.signals.received or (pause and pause.too_late()))])[0]:
                raise _BrokenOff

        try:
            return evaluation(self.rig, self.subject.config, split, step, between)
        except _BrokenOff:
            log.info(f"The evaluation of step {step} is broken off. It runs again when the run goes on")
            return None

    def _callbacks(self, watching: Monitoring, timing: Sequence[Callback], users: Sequence[Callback]) -> Callbacks:
        config, state = self.subject.config, self.start.state
        known = recipe(config) | self.subject.fingerprints()
        digest = hashlib.sha256(json.dumps(known, sort_keys=True, default=repr).encode()).hexdigest()[:16]
        control = Control(
            self.folder.path, self.world, self.steering.prepare, lambda note: callbacks.notes.append(note), digest
        )
        repeat, fresh = not (self.start.chosen or self.start.changes), self.start.checkpoint is None
        self.world.on_rank0(lambda: writing(self.folder, lambda: control.open(state.step, repeat, fresh)))
        members = [
            self.watchdog,
            *watching.callbacks,
            control,  # before all that ask whether this is the last step
            self.steering.intervals,
            self.programs,
            Milestones(config.checkpoint.after),
            self.best,
            *timing,
            self.signals,
            GarbageCollection(),
            self._divergence,
        ]
        callbacks = Callbacks(members, users, state, self.world)
        callbacks.load_state_dict(self.start.callbacks)
        callbacks.state_dict()  # refuses two of one name now, and not at the first save
        return callbacks

    @contextmanager
    def _saver(self) -> Iterator[Saver]:
        saver = Saver(self.world, start_seconds(self.subject.config.timeout), self.folder.upload)
        try:
            yield saver
        except BaseException as error:
            self.watchdog.allow_long()
            at_once = not isinstance(error, Exception)  # a second Ctrl-C
            saver.give_up(0 if at_once else 1 if is_lost_peer(error) else _LAST_SAVE_SECONDS)
            raise
        saver.close()

    def _saving(
        self, saver: Saver, callbacks: Callbacks, sync_records: Callable[[], None] = lambda: None
    ) -> CheckpointManager:
        state = self.start.state

        def metadata() -> dict[str, Any]:
            known = resume.metadata(self.subject, state, self.start.origin)
            return known | {"precision": self.rig.precision} | self.rig.metadata()

        return CheckpointManager(
            self.subject, self.folder, self.world, saver, self.watchdog, state, callbacks,
            weights=self.rig.tensors,
            optimizer=self.optimizer.tensors,
            metadata=metadata,
            in_trouble=lambda: self._divergence.in_a_row > 0,
            in_use=self.programs.steps_in_use,
            sync_records=sync_records,
            saved_step=state.step if self.start.is_ours else None,
            is_recovery=self.start.pending is not None,
        )  # fmt: skip


@contextmanager
def _telling_errors(callbacks: Callbacks) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for member in callbacks.members:
            try:
                member.on_error(callbacks.state, error)
            except Exception as other:  # the first error is the one to see
                log.warning(f"{member.name}.on_error failed too: {first_line(other)}")
        raise
