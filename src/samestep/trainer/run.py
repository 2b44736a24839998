"""One call of `fit`: claim the run folder, find the checkpoint to start from, run the loop, and export."""

import logging
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

from samestep import storage
from samestep.callbacks.base import Callback, Callbacks, State, with_hook
from samestep.callbacks.best import BestRules
from samestep.callbacks.programs import Programs
from samestep.callbacks.stopping import Signals
from samestep.callbacks.watchdog import Watchdog, start_seconds
from samestep.checkpoint.run_folder import RunFolder, is_export_of, mark_outdated
from samestep.checkpoint.store import Checkpoint
from samestep.config.load import to_yaml
from samestep.console import Messages
from samestep.data.randomness import preserved_rng
from samestep.distributed import World
from samestep.engine import hardware
from samestep.errors import Interrupted, RanksDisagree, RunError
from samestep.export.publish import publish_export
from samestep.modalities.base import Modality
from samestep.models.hub import split_revision
from samestep.storage import Place
from samestep.trainer import arguments, bitwise, optimization, resume, summary
from samestep.trainer.build import Setup, build
from samestep.trainer.checkpoint_manager import CheckpointManager, open_saver, writing
from samestep.trainer.context import RunContext
from samestep.trainer.evaluation import Evaluator, fingerprint_sets
from samestep.trainer.live_config import LiveConfig
from samestep.trainer.loop import Limits, Loop
from samestep.trainer.monitoring import Monitoring
from samestep.trainer.reference_logprobs import ScoringInterrupted

log = logging.getLogger(__name__)

_HOOKS_LOG = "hooks.log"
_END_HOOK_DUE = ".end-hook-due"  # It exists until `hooks.end` has exited, so that an interrupted one is run again.


class Run:
    def __init__(
        self,
        modality: Modality,
        callbacks: Sequence[Any],
        messages: Messages,
        accept_changes: bool,
        stack: ExitStack,
    ) -> None:
        """The folder is claimed until `stack` closes. No weight is loaded yet."""
        self.modality, self.config, self._messages = modality, modality.config, messages
        stack.enter_context(preserved_rng())
        self._callbacks, self._from_transformers = arguments.callbacks_of(self.config, callbacks)
        # The data is prepared before the process group exists, so that no collective can time out meanwhile.
        self._sets = modality.prepare(training=True)
        fingerprints = modality.fingerprints()  # which may download and read a teacher's weights
        self.world = world = World.join(self.config.layout.device, start_seconds(self.config.timeout))
        self.folder = RunFolder(str(self.config.output))
        self._watchdog = Watchdog(world, self.config.timeout)
        stack.enter_context(self._releasing(messages))
        unwatched = stack.enter_context(ExitStack())
        stack.enter_context(self._watchdog)
        stack.enter_context(hardware.process_settings(world.device, self.config.layout, self.config.train))
        _, commit = split_revision(self.config.model.source.base)
        inputs = fingerprints, commit
        if world.all_reduce_max([world.on_rank0(lambda: inputs) != inputs])[0]:
            raise RunError("the ranks read different training data or model configs under the same paths")
        self._evaluator = evaluator = Evaluator(modality, world, self._sets, training=True)
        self._best = BestRules(
            self.config.eval.best, self._sets, evaluator.task_metrics, evaluator.metric_fingerprints()
        )

        world.on_rank0(self.folder.claim)
        messages.copy_to(self.folder.log, self.folder.is_lost)
        self._watchdog.folder, self._watchdog.on_hang = self.folder.hangs, self.folder.upload
        self.start = resume.find_start(modality, self.folder, world, accept_changes)
        self.state = self.start.state
        self._sampler = modality.sampler(self.start.origin)
        self._live = LiveConfig(self.config, self._sampler, self.state, world.rank == 0)
        if self.config.eval.best or self._from_transformers:
            self._best.fingerprints = world.on_rank0(lambda: fingerprint_sets(modality))
        self._changed_sets = resume.changed_evaluation_sets(self.start, self.config, self._best.fingerprints)
        self._best.adopt(self.state, world.on_rank0(self.folder.checkpoints.steps), self._changed_sets)
        self._complete_older_state()
        self._signals, self._limits = Signals(), Limits()
        hooks_log = self.folder.log.with_name(_HOOKS_LOG)
        self._programs = unwatched.enter_context(Programs(self.config.hooks, world, self.folder.path, hooks_log))

    def fit(self, limits: Limits) -> State:
        state, folder, self._limits = self.state, self.folder, limits
        if was_finished := state.finished and not state.evaluation_due:
            more = "a larger patience" if state.stopped_early else "a longer train.length with --accept-changes"
            advice = "set another output" + ("" if state.finish_asked else f", or {more}")
            log.info(f"This run is finished, at step {state.step}. There is nothing left to train; {advice}.")
            if not self.start.is_ours:
                self.save()
        elif limits.stop_at is None or state.step < limits.stop_at or state.finished:
            try:
                self._train(limits)
            except ScoringInterrupted as interruption:
                log.info(interruption)
        if self.modality.model.module is not None:
            self._setup.engine.model.write_back()  # the module gets the run's weights, even if no step was left
        if state.skipped_steps:
            log.warning(
                f"{state.skipped_steps} of {state.step} steps were skipped: their gradient was not finite, or a spike"
            )
        (number,) = self.world.all_reduce_max([self._signals.received])
        if state.finished and not state.evaluation_due:
            if state.finish_asked:
                log.info("Stopped early, as a callback asked")
            elif state.stopped_early:
                log.info(f"Stopped early, since the patience of eval.best has run out ({', '.join(state.best)})")
            self._watchdog.beat("exporting", slow=True)
            self.world.on_rank0(lambda: writing(folder, partial(self._export, was_finished)))
            summary.finished(self.modality, state, folder)
            if number and self.config.hooks.end:  # The scheduler is about to end this job.
                raise Interrupted(number, f"{signal.Signals(number).name}: the same command will run hooks.end")
            self._run_end_hook()
            return state
        paused = f"at step {state.step} of {state.total_steps}. The same command resumes from there."
        self._programs.wait()
        if number:
            raise Interrupted(number, f"{signal.Signals(number).name}: saved {paused}")
        log.info(f"Paused {paused}" if limits.stop_at is None else f"Paused {paused[:-1]}, without this --stop-at.")
        return state

    def save(self) -> Place:
        """Save the state that the run starts from, in a folder that has no checkpoint."""
        run = self._context()
        with open_saver(run) as saver:
            no_callbacks = Callbacks([], [], self.state, self.world)
            CheckpointManager(run, saver, no_callbacks).save(checkpoint=True, snapshot=False, last=True)
        return self.folder.checkpoints.at(self.state.step).path

    def checkpoint(self) -> Checkpoint | None:
        """The last one that this call has saved or resumed from. It needs no other rank, since one may have failed."""
        steps = [step for step in self.folder.checkpoints.steps() if step <= self.state.step]
        return self.folder.checkpoints.at(steps[-1]) if steps else None

    def free(self) -> None:
        """Let go of the model, so that its memory can be used while this object lives on."""
        vars(self).pop("_setup", None)

    @cached_property
    def _setup(self) -> Setup:
        return build(self.modality, self.world, self.start.checkpoint, self._sampler, self._should_stop)

    def _should_stop(self) -> bool:
        deadline = self._limits.deadline
        return bool(self._signals.received) or (deadline is not None and time.monotonic() >= deadline)

    def _context(self) -> RunContext:
        optimizer = optimization.optimizer_for(self._setup)
        resume.load_optimizer(self.start, optimizer.tensors(), self._setup.precision)
        return RunContext(
            self.config, self._live, self.world, self.folder, self.start, self._setup, optimizer,
            self._watchdog, self._signals, self._best, self._programs,
        )  # fmt: skip

    def _train(self, limits: Limits) -> None:
        run, world = self._context(), self.world
        chosen = summary.resolved(run, self._messages.chosen)
        if advice := hardware.precision_advice(self.config.train.precision, world.device):
            log.info(advice)
        adds_metrics = bool(with_hook("add_metrics", self._callbacks))
        self._evaluator.check_metrics(run.setup, bool(world.all_reduce_max([adds_metrics])[0]))
        summary.opening(run, chosen)
        world.on_rank0(lambda: writing(self.folder, self._prepare_folder))
        monitoring = Monitoring(run, chosen)
        try:
            Loop(run, monitoring, self._evaluator).run(limits, [*self._callbacks, *self._adapted_callbacks()])
        except RanksDisagree as error:
            advice = world.on_rank0(lambda: bitwise.how_to_resume(run.setup.engine, self.folder.checkpoints.steps()))
            raise RanksDisagree(f"before step {self.state.step + 1}, {error}. {advice}") from None
        summary.time_spent(monitoring.time_split.summary, monitoring.display.last_step)

    def _adapted_callbacks(self) -> list[Callback]:
        if not self._from_transformers:
            return []
        from samestep.callbacks.adapter import TransformersCallbacks  # slow to import

        parts = {"model": self.modality.model.module, "processing_class": self.modality.model.tokenizer}
        run_info = self.config, self._live.sampler.timeline, self.world, self._sets
        return [TransformersCallbacks(self._from_transformers, *run_info, parts, self._changed_sets)]

    def _complete_older_state(self) -> None:
        """Older checkpoints do not store the step within the epoch, so it is computed."""
        state, timeline = self.state, self._live.sampler.timeline
        if state.step and not state.epoch_step and not state.end_of_epoch:
            state.epoch_step = state.step - timeline.step_at(state.epoch * (timeline.epoch_info.epoch_rows or 0))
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
            except (OSError, RunError) as error:  # no loss: each checkpoint was uploaded with its records
                log.warning(f"The last lines of the log were not sent to {self.folder.path}: {error}")
            finally:
                self.folder.release()

    def _prepare_folder(self) -> None:
        """This comes after the checkpoint has loaded, so that a command which is refused changes nothing."""
        mark_outdated(self.folder.model)
        self.folder.set_aside_after(self.state.step, snapshots=bool(self.start.chosen or self.start.changes))
        storage.write_text(self.folder.config, to_yaml(self.config))
        there, here = self.folder.path / _HOOKS_LOG, self.folder.log.with_name(_HOOKS_LOG)
        if there != here and there.exists():  # at a URL, this start's log would otherwise replace it
            storage.copy(there, here)

    def _export(self, was_finished: bool) -> None:
        step, rule = self.state.step, self.config.eval.export_best
        if rule is not None:
            if (step := self.state.best[rule]["step"]) is None:
                raise RunError(f"eval.export_best: no evaluation has given {rule} a value, so nothing is exported")
            log.info(f"The export is step {step}, the best by {rule}")
        store = self.folder.store_of(step)
        if not was_finished or not is_export_of(self.folder.model, store.at(step)):
            if self.config.hooks.end:
                storage.write_text(self.folder.path / _END_HOOK_DUE, "")
            publish_export(store.at(step) if step == self.state.step else store.verified(step), self.folder.model)

    def _run_end_hook(self) -> None:
        folder, marker = self.folder, self.folder.path / _END_HOOK_DUE
        if is_due := bool(self.config.hooks.end) and self.world.on_rank0(lambda: writing(folder, marker.exists)):
            last = folder.checkpoints.at(self.state.step).path
            self._programs.start("end", self.state, checkpoint=last, model=folder.model)
        self._programs.wait()
        if is_due:
            self.world.on_rank0(lambda: writing(folder, marker.unlink))
