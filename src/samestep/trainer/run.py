"""One call of `fit`: claim the folder, find the start, run the loop, export."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

from samestep import storage
from samestep.callbacks.base import Callback, State
from samestep.callbacks.best import BestRules
from samestep.callbacks.programs import Programs
from samestep.callbacks.stopping import Signals
from samestep.callbacks.watchdog import Watchdog, start_seconds
from samestep.checkpoint.run_folder import RunFolder, exported_step, mark_outdated
from samestep.config import schema
from samestep.config.load import to_yaml
from samestep.console import Messages
from samestep.data.randomness import own_randomness
from samestep.distributed import World
from samestep.engine import hardware
from samestep.errors import Interrupted, RunError
from samestep.export.publish import publish_export
from samestep.modalities.base import Rig, Subject
from samestep.storage import Place
from samestep.trainer import arguments, resume, summary
from samestep.trainer.checkpoint_manager import writing
from samestep.trainer.live_config import LiveConfig
from samestep.trainer.looping import Limits, Looping
from samestep.trainer.monitoring import Monitoring

log = logging.getLogger(__name__)

_HOOKS_LOG = "hooks.log"


class Training:
    def __init__(
        self,
        subject: Subject,
        extra: Sequence[Any],
        messages: Messages,
        accept_changes: bool,
        stack: ExitStack,
    ) -> None:
        """The folder is claimed until `stack` closes. No weight is loaded yet."""
        self.subject, self.config, self._messages = subject, subject.config, messages
        stack.enter_context(own_randomness())
        for weight in () if subject.module is None else subject.module.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)  # model.freeze is for this run alone
        self._extra, self._theirs = arguments.callbacks_of(self.config, extra)
        # Before the job is joined, so that however long this takes, no collective is waiting.
        self._sets = subject.prepare(training=True)
        self._best = BestRules(self.config.eval.best, self._sets)
        self.world = world = World.join(self.config.layout.device, start_seconds(self.config.timeout))
        self.folder = RunFolder(str(self.config.output))
        self._watchdog = Watchdog(world, self.config.timeout)
        stack.enter_context(self._releasing(messages))
        unwatched = stack.enter_context(ExitStack())
        stack.enter_context(self._watchdog)
        stack.enter_context(hardware.numerics(world.device, self.config.layout, self.config.train.precision))
        if world.all_reduce_max([world.on_rank0(subject.fingerprints) != subject.fingerprints()])[0]:
            raise RunError("the ranks read different training data or model configs under the same paths")

        world.on_rank0(self.folder.claim)
        messages.copy_to(self.folder.log)
        self._watchdog.folder, self._watchdog.last_words = self.folder.hangs, self.folder.upload
        self.start = resume.find_start(subject, self.folder, world, accept_changes)
        self.state = self.start.state
        self._steering = LiveConfig(self.config, subject.course(self.start.origin), self.state, world.rank == 0)
        self._best.adopt(self.state, world.on_rank0(self.folder.checkpoints.steps))
        self._complete_older_state()
        self._signals = Signals()
        hooks = self.config.hooks if world.rank == 0 else schema.Hooks()
        self._programs = unwatched.enter_context(
            Programs(hooks, self.folder.path, self.folder.log.with_name(_HOOKS_LOG))
        )

    def run(self, limits: Limits) -> State:
        state, folder = self.state, self.folder
        if was_finished := state.finished and not state.evaluation_due:
            log.info(f"This run is finished, at step {state.step}. There is nothing left to train.")
            if not self.start.is_ours:
                self.save()
        elif limits.stop_at is None or state.step < limits.stop_at or state.finished:
            self._train(limits)
        if self.subject.module is not None:
            _ = self._rig  # which gives the module the run's weights, even if nothing was left to train
        if state.skipped_steps:
            log.warning(
                f"{state.skipped_steps} of {state.step} steps were skipped: their gradient was not finite, or a spike"
            )
        if state.finished and not state.evaluation_due:
            if state.finish_asked:
                log.info("Stopped early, as a callback asked")
            elif state.stopped_early:
                log.info(f"Stopped early, since the patience of eval.best has run out ({', '.join(state.best)})")
            self._watchdog.beat("exporting", slow=True)
            self.world.on_rank0(lambda: writing(folder, partial(self._export, was_finished)))
            summary.finished(self.subject, state, folder)
            return state
        paused = f"at step {state.step} of {state.total_steps}. The same command goes on from there."
        (number,) = self.world.all_reduce_max([self._signals.received])
        if number:
            raise Interrupted(number, f"{signal.Signals(number).name}: saved {paused}")
        log.info(f"Paused {paused}" if limits.stop_at is None else f"Paused {paused[:-1]}, without this --stop-at.")
        return state

    def save(self) -> Place:
        """A checkpoint of the start, in a folder that has none."""
        self._looping().save()
        return self.folder.checkpoints.at(self.state.step).path

    @cached_property
    def _rig(self) -> Rig:
        return self.subject.assemble(self.world, self.start.checkpoint, training=True)

    def _looping(self) -> Looping:
        optimizer = self._rig.optimizer()
        resume.load_optimizer(self.start, optimizer.tensors(), self._rig.precision)
        return Looping(
            self.subject, self.world, self.folder, self.start, self._steering, self._rig, optimizer,
            self._watchdog, self._best, self._programs, self._signals, bool(self._sets),
        )  # fmt: skip

    def _train(self, limits: Limits) -> None:
        looping, steering, world = self._looping(), self._steering, self.world
        chosen = summary.resolved(steering.config, steering.course, self._rig, world, self._messages.chosen)
        if advice := hardware.precision_advice(self.config.train.precision, world.device):
            log.info(advice)
        summary.opening(steering, self.start, chosen)
        world.on_rank0(lambda: writing(self.folder, self._prepare_folder))
        watching = Monitoring(steering, self.start, self.folder, world, self._rig, looping.optimizer, chosen)
        looping.run(limits, watching, [*self._extra, *self._adapted()])
        summary.time_spent(watching.time_split.summary, watching.display.last_step)

    def _adapted(self) -> list[Callback]:
        if not self._theirs:
            return []
        from samestep.callbacks.adapter import TransformersCallbacks  # slow to import

        parts = {"model": self.subject.module, "processing_class": self.subject.tokenizer}
        timeline = self._steering.course.timeline
        return [TransformersCallbacks(self._theirs, self.config, timeline, self.world, self._sets, parts)]

    def _complete_older_state(self) -> None:
        """A checkpoint may be from before the step within the epoch was kept."""
        state, timeline = self.state, self._steering.course.timeline
        if state.step and not state.epoch_step and not state.end_of_epoch:
            state.epoch_step = state.step - timeline.step_at(state.epoch * (timeline.course.epoch_rows or 0))
            state.end_of_epoch = not state.epoch_step

    @contextmanager
    def _releasing(self, messages: Messages) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            messages.note_failure(error)
            raise
        finally:
            try:
                self.folder.upload()
            except (OSError, RunError) as error:  # each checkpoint came with the records that it needs
                log.warning(f"The last lines of the log were not sent to {self.folder.path}: {error}")
            finally:
                self.folder.release()

    def _prepare_folder(self) -> None:
        """Only now that the start is known to load, so that a command that is refused changes nothing."""
        mark_outdated(self.folder.model)
        self.folder.set_aside_after(self.state.step, snapshots=bool(self.start.chosen or self.start.changes))
        storage.write_text(self.folder.config, to_yaml(self.config))
        there, here = self.folder.path / _HOOKS_LOG, self.folder.log.with_name(_HOOKS_LOG)
        if there != here and there.exists():  # at a URL, it would be replaced by this start's
            storage.copy(there, here)

    def _export(self, was_finished: bool) -> None:
        step, rule = self.state.step, self.config.eval.export_best
        if rule is not None:
            if (step := self.state.best[rule]["step"]) is None:
                raise RunError(f"eval.export_best: no evaluation has given {rule} a value, so nothing is exported")
            log.info(f"The export is step {step}, the best by {rule}")
        if outdated := exported_step(self.folder.model) != step:
            store = self.folder.holding(step)
            publish_export(store.at(step) if step == self.state.step else store.whole(step), self.folder.model)
        if outdated or not was_finished:
            last = self.folder.checkpoints.at(self.state.step).path
            self._programs.start("end", self.state, checkpoint=last, model=self.folder.model)
