"""The training loop. It knows no objective, modality, parallel axis or logger."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

from samestep.callbacks.base import HOOKS_AFTER_UPDATE, HOOKS_BEFORE_UPDATE, Callbacks, Requests, State
from samestep.engine.recorder import Recorder
from samestep.metrics import MetricSums
from samestep.timers import phase, timed
from samestep.types import Record, StepData


@dataclass
class Pending:
    """What the loop has yet to do for the last trained step. A run that resumes from a recovery checkpoint does it."""

    requests: Requests = field(default_factory=Requests)
    step_end: bool = False  # whether the users' `on_step_end`, and all that follows it, is still to come
    records: list[Record] = field(default_factory=list)  # read from the device, and not yet published
    notes: list[Record] = field(default_factory=list)


class Saves(Protocol):
    def save(self, *, checkpoint: bool, snapshot: bool, last: bool) -> None:
        """Unless it is the `last`, it may go on in the background."""

    def poll(self) -> None:
        """Announce a save that has become whole, or raise its failure."""


class Recovers(Protocol):
    def mark(self, pending: Pending) -> None:
        """Remember the run's state. A failure inside `guard` saves it, with the weights as they are now."""

    def guard(self) -> AbstractContextManager[None]:
        """Around code that may fail and that leaves the weights alone."""

    def before_evaluation(self) -> None:
        """Save the marked state now if that is affordable, since a process that is killed saves nothing."""


@dataclass(frozen=True)
class Loop:
    state: State
    rate: Callable[[int], float]
    train: Callable[[StepData, int, float], MetricSums]  # (data, step, lr)
    evaluate: Callable[[str], list[Record] | None]  # of "eval" or "test"; None if a stop broke it off
    saves: Saves
    recovery: Recovers
    recorder: Recorder
    callbacks: Callbacks

    def run(self, steps: Iterable[StepData], pending: Pending | None = None) -> None:
        state, callbacks = self.state, self.callbacks
        if (pending or state.evaluation_due) and not self._finish_step(pending or Pending()):
            return
        for data in timed("data", steps):
            if callbacks.users_listen(*HOOKS_BEFORE_UPDATE):
                self.recovery.mark(Pending())
            if state.epoch_step == 0:
                callbacks.tell("on_epoch_start")
            callbacks.tell("on_step_start")
            before, lr = state.progress, self.rate(state.step + 1)
            self.recorder.add(before, data, lr, self.train(data, state.step + 1, lr))
            state.advance(data.progress, len(data.batches))

            # The built-in callbacks compare each step with the one before, so a resumed run cannot ask them again.
            callbacks.tell_built_in("on_step_end", requests := Requests())
            notes, callbacks.notes = callbacks.notes, []
            if not self._finish_step(Pending(requests, step_end=True, notes=notes)):
                return

    def publish(self, record: Record, heard: bool) -> None:
        self.callbacks.add_metrics(record)
        self.callbacks.tell("on_metrics", record)
        if heard:
            self.callbacks.tell("on_log", record)

    def _finish_step(self, pending: Pending) -> bool:
        """Publish the records, evaluate and save, and say whether the run goes on."""
        state, callbacks, asked = self.state, self.callbacks, replace(pending.requests)
        sums_up = pending.step_end and state.end_of_epoch and callbacks.wants_epoch_ends
        if callbacks.users_listen(*HOOKS_AFTER_UPDATE):
            self.recovery.mark(pending)
        if pending.step_end:
            callbacks.tell_users("on_step_end", asked)
            asked = callbacks.agree(asked)
            if any(asked.flags) or state.finished or sums_up or self.recorder.wants_reading:
                pending.records += self.recorder.read()
        for record in map(dict, pending.records):  # a copy, since callbacks add to it
            state.count(record)
            self.publish(record, heard=asked.log and record["step"] == state.step)
        for note in pending.notes:
            self.publish(note, heard=False)
        if sums_up:
            asked = callbacks.ask("on_epoch_end", besides=asked)
        if pending.step_end and (asked.evaluate or state.finished):
            state.evaluation_due = "eval"
        return self._conclude(asked)

    def _conclude(self, asked: Requests) -> bool:
        state = self.state
        saving = asked.save or asked.keep or asked.snapshot or asked.stop
        if state.evaluation_due or saving or self.callbacks.users_listen("on_save"):
            self.recovery.mark(Pending(asked))
        with phase("checkpoint"):
            self.saves.poll()
        if state.evaluation_due:
            with phase("checkpoint"):
                self.recovery.before_evaluation()
            with self.recovery.guard():
                asked = self._run_evaluations(asked)
        if asked.keep:
            state.kept.append(state.step)
        last = asked.stop or state.finished or state.evaluation_due is not None
        if (checkpoint := asked.save or asked.keep or last) or asked.snapshot:
            with phase("checkpoint"):
                self.saves.save(checkpoint=checkpoint, snapshot=asked.snapshot, last=last)
        return not last

    def _run_evaluations(self, asked: Requests) -> Requests:
        state = self.state
        while state.evaluation_due:
            with phase("evaluation"):
                records = self.evaluate(state.evaluation_due)
            if records is None:
                break
            for record in records:
                self.publish(record, heard=True)
            if state.evaluation_due == "eval" and (sets := [each for each in records if each["kind"] == "eval"]):
                state.evaluations += 1
                asked = self.callbacks.ask("on_evaluate", sets, besides=asked)
            state.evaluation_due = "test" if state.evaluation_due == "eval" and state.finished else None
        return asked
