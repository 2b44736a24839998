"""The training loop: it takes each step, and between steps it runs the callbacks, the evaluations and the saves."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from samestep.callbacks.base import HOOKS_AFTER_UPDATE, HOOKS_BEFORE_UPDATE, Callback, Callbacks, Requests
from samestep.callbacks.control import Control
from samestep.callbacks.garbage import GarbageCollection
from samestep.callbacks.intervals import Milestones, SaveByClock
from samestep.callbacks.stopping import Divergence, Pause
from samestep.checkpoint.saver import Saver
from samestep.config.recipe import recipe
from samestep.errors import first_line
from samestep.scoring.scorers import Position
from samestep.timers import phase, timed
from samestep.trainer.checkpoint_manager import CheckpointManager, open_saver, writing
from samestep.trainer.context import RunContext
from samestep.trainer.evaluation import Evaluator
from samestep.trainer.monitoring import Monitoring
from samestep.trainer.recovery import Recovery
from samestep.trainer.reference_logprobs import ScoringInterrupted
from samestep.trainer.resume import Pending
from samestep.types import Record, StepData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    """Where to save and pause."""

    stop_at: int | None = None
    deadline: float | None = None  # on the clock of time.monotonic()


class _EvaluationInterrupted(Exception):
    """Raised on all ranks between two groups of an evaluation's micro-batches."""


class Loop:
    """Every rank runs it. It knows no modality, objective or parallel axis."""

    def __init__(self, run: RunContext, monitoring: Monitoring, evaluator: Evaluator) -> None:
        self._run, self._monitoring, self._recorder = run, monitoring, monitoring.recorder
        self._config, self._state, self._first_step = run.config, run.start.state, run.start.state.step
        self._evaluator, settings = evaluator, run.config.eval
        self._evaluates = bool(
            evaluator.sets or settings.train_rows or settings.prompts or settings.tasks or run.config.data.test
        )

    def run(self, limits: Limits, user_callbacks: Sequence[Callback]) -> None:
        run, state, start = self._run, self._state, self._run.start
        with ExitStack() as stack:
            self._set_up(stack.enter_context(open_saver(run)), limits, user_callbacks)
            stack.callback(self._callbacks.call, "on_end")
            stack.enter_context(self._reporting_errors())
            self._callbacks.call("on_start")
            if self._config.eval.at_start and state.step == state.evaluations == 0:
                state.evaluation_due = "eval"
            self._recovery = stack.enter_context(Recovery(self._checkpoints, self._recorder, self._evaluates))
            self._callbacks.guard = self._recovery.guard
            stack.enter_context(self._monitoring.running())
            if start.chosen and start.checkpoint:
                origin = {"checkpoint": str(start.checkpoint.path), "without": start.chosen.without}
                self._publish({"kind": "resume", "step": state.step, **origin}, to_log=False)
            if start.changes:
                self._publish({"kind": "change", "step": state.step, "changes": start.changes}, to_log=False)
            if not (start.pending or state.evaluation_due) or self._finish_step(start.pending or Pending()):
                try:
                    self._take_steps(stack.enter_context(closing(run.live.steps(run.setup))))
                except ScoringInterrupted as interruption:  # A control file has made the run longer.
                    log.info(interruption)
                    self._evaluate_and_save(Requests(stop=True))

    def _take_steps(self, steps: Iterable[StepData]) -> None:
        run, state, callbacks = self._run, self._state, self._callbacks
        for data in timed("data", steps):
            state.last_epoch = run.live.timeline.is_last_epoch(state.epoch)
            if run.setup.rollouts or callbacks.users_override(*HOOKS_BEFORE_UPDATE):
                self._recovery.mark(Pending())
            if state.epoch_step == 0:
                callbacks.call("on_epoch_start")
            callbacks.call("on_step_start")
            before, step, lr = state.progress, state.step + 1, run.live.lr(state.step + 1)
            run.watchdog.before_step(step)
            run.optimizer.clip = run.live.config.optimizer.clip
            with self._monitoring.step(data):
                data = self._with_rollouts(data)
                sums = run.setup.engine.train_step(data, run.setup.objective, run.optimizer, step, lr)
            self._recorder.add(before, data, lr, sums)
            state.advance(data.progress, data.micro_batches, lr)

            # The built-in callbacks compare each step with the one before, so a resumed run cannot ask them again.
            callbacks.call_built_in("on_step_end", requests := Requests())
            notes, callbacks.notes = callbacks.notes, []
            if not self._finish_step(Pending(requests, step_end=True, notes=notes)):
                return

    def _with_rollouts(self, data: StepData) -> StepData:
        state, rollouts = self._state, self._run.setup.rollouts
        if not rollouts:
            return data
        rollouts.position = Position(state.step, state.total_steps, state.epoch, in_step=True)
        with self._recovery.guard():  # so that a scorer that fails loses no step
            rollouts.sample_round()
        data, shown = rollouts.sampled(data, state.progress, self._run.setup.objective)
        self._callbacks.notes += shown
        return data

    def _finish_step(self, pending: Pending) -> bool:
        """Publish the records, evaluate and save. Returns whether the run goes on."""
        state, callbacks, requests = self._state, self._callbacks, replace(pending.requests)
        ends_epoch = pending.step_end and state.end_of_epoch and callbacks.wants_epoch_ends
        if callbacks.users_override(*HOOKS_AFTER_UPDATE):
            self._recovery.mark(pending)
        if pending.step_end:
            callbacks.call_users("on_step_end", requests)
            requests = callbacks.combine_requests(requests)
            if any(requests.flags) or state.finished or ends_epoch or self._recorder.should_read:
                pending.records += self._recorder.read()
        for record in map(dict, pending.records):  # a copy, since callbacks add to it
            state.count(record)
            self._publish(record, to_log=requests.log and record["step"] == state.step)
        for note in pending.notes:
            self._publish(note, to_log=False)
        if ends_epoch:
            requests = callbacks.collect_requests("on_epoch_end", earlier=requests)
        if pending.step_end and (requests.evaluate or state.finished):
            state.evaluation_due = "eval"
        return self._evaluate_and_save(requests)

    def _evaluate_and_save(self, requests: Requests) -> bool:
        state = self._state
        saves = requests.save or requests.keep or requests.snapshot or requests.stop
        if state.evaluation_due or saves or self._callbacks.users_override("on_save"):
            self._recovery.mark(Pending(requests))
        with phase("checkpoint"):
            self._checkpoints.poll()
        if state.evaluation_due:
            with phase("checkpoint"):
                self._recovery.before_evaluation()
            with self._recovery.guard():
                requests = self._run_evaluations(requests)
        if requests.keep:
            state.kept.append(state.step)
        last = requests.stop or state.finished or state.evaluation_due is not None
        if (checkpoint := requests.save or requests.keep or last) or requests.snapshot:
            with phase("checkpoint"):
                self._checkpoints.save(checkpoint=checkpoint, snapshot=requests.snapshot, last=last)
        return not last

    def _run_evaluations(self, requests: Requests) -> Requests:
        state, after_batch = self._state, partial(self._callbacks.call, "on_evaluation_batch")
        position = Position(state.step, state.total_steps, state.epoch)
        while state.evaluation_due:
            try:
                with phase("evaluation"):
                    records = self._evaluator.evaluate(
                        self._run.setup, state.evaluation_due, position, self._during_evaluation, after_batch
                    )
            except _EvaluationInterrupted:
                log.info(f"The evaluation of step {state.step} was interrupted. It runs again when the run resumes")
                break
            self._run.world.on_rank0(self._run.folder.check_not_lost)
            for record in records:
                self._publish(record, to_log=True)
            if state.evaluation_due == "eval":
                if sets := [record for record in records if record["kind"] == "eval"]:
                    state.evaluations += 1
                    requests = self._callbacks.collect_requests("on_evaluate", sets, earlier=requests)
                else:  # A rule on the training loss needs no set.
                    self._run.best.on_evaluate(state, [], requests := replace(requests))
                state.recent_losses = [0.0, 0]
            state.evaluation_due = "test" if state.evaluation_due == "eval" and state.finished else None
        return requests

    def _during_evaluation(self) -> None:
        """A signal or the time limit interrupts an evaluation, since a scheduler does not wait for a long one.

        It is rerun on resume without the time limit; otherwise short jobs would never finish it.
        """
        run, step = self._run, self._state.step
        run.watchdog.beat(f"evaluating step {step}", slow=True)
        out_of_time = step > self._first_step and self._pause.is_out_of_time()
        if run.world.all_reduce_max([bool(run.signals.received or out_of_time)])[0]:
            raise _EvaluationInterrupted

    def _publish(self, record: Record, to_log: bool) -> None:
        self._callbacks.add_metrics(record)
        self._callbacks.call("on_metrics", record)
        if to_log:
            self._callbacks.call("on_log", record)

    def _set_up(self, saver: Saver, limits: Limits, user_callbacks: Sequence[Callback]) -> None:
        run, config, state = self._run, self._config, self._state
        self._pause = Pause(limits.stop_at, limits.deadline, lambda: saver.seconds)
        clock = SaveByClock(lambda: run.live.config.checkpoint, lambda: self._checkpoints.saved_at)
        divergence = Divergence(config.train.max_skipped_steps, scaled=run.setup.precision == "fp16")
        built_in = [
            run.watchdog,
            self._open_control(),  # It checks the folder and may change the run's length, so the others follow it.
            *self._monitoring.callbacks,
            run.live.intervals,
            run.programs,
            Milestones(config.checkpoint.after),
            run.best,
            self._pause,
            *([clock] if run.world.rank == 0 else []),
            run.signals,
            *([GarbageCollection(gc_every)] if (gc_every := config.layout.gc_every_steps) else []),
            divergence,
        ]
        self._callbacks = callbacks = Callbacks(built_in, user_callbacks, state, run.world)
        callbacks.load_state_dict(run.start.callbacks)
        callbacks.state_dict()  # refuses two callbacks of one name now, and not at the first save
        self._checkpoints: CheckpointManager = CheckpointManager(
            run, saver, callbacks, lambda: divergence.in_a_row > 0, self._monitoring.metrics_file.sync
        )
        run.optimizer.before_update = partial(callbacks.call, "on_before_update")

    def _open_control(self) -> Control:
        run, start = self._run, self._run.start
        identity = recipe(self._config) | run.setup.modality.fingerprints()
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()[:16]
        control = Control(
            run.folder, run.world, run.live.prepare, lambda note: self._callbacks.notes.append(note), digest
        )
        replay, fresh = not (start.chosen or start.changes), start.checkpoint is None
        run.world.on_rank0(lambda: writing(run.folder, lambda: control.open(self._state.step, replay, fresh)))
        return control

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for member in self._callbacks.members:
                try:
                    member.on_error(self._state, error)
                except Exception as other:  # the first error is the one to raise
                    log.warning(f"{member.name}.on_error failed too: {first_line(other)}")
            raise
