"""Sets up the logging for one start of a run: metrics.jsonl, the console, the trackers, timers and profilers."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from transformers import PreTrainedConfig

from samestep.callbacks.base import Callback
from samestep.callbacks.display import Display
from samestep.callbacks.histograms import Histogram, Histograms
from samestep.callbacks.memory import MemorySnapshots
from samestep.callbacks.metrics_file import MetricsFile
from samestep.callbacks.profiles import Profiles
from samestep.callbacks.time_split import TimeSplit
from samestep.callbacks.trackers.base import TrackedRun, Tracker, Tracking, hyperparameters, redact
from samestep.callbacks.trackers.means import TrainMeans
from samestep.callbacks.trackers.mlflow import MLflow
from samestep.callbacks.trackers.tensorboard import TensorBoard
from samestep.callbacks.trackers.wandb import WeightsAndBiases
from samestep.config.recipe import differences
from samestep.console import in_notebook
from samestep.engine import hardware
from samestep.engine.engine import is_out_of_memory, when_out_of_memory
from samestep.engine.recorder import Recorder, RunInfo
from samestep.errors import counted, some
from samestep.timers import Timers
from samestep.trainer.context import RunContext
from samestep.trainer.notebook_curves import NotebookCurves
from samestep.types import StepData

log = logging.getLogger(__name__)


class Monitoring:
    def __init__(self, context: RunContext, chosen: Mapping[str, Any]) -> None:
        """`chosen` maps each config key that was `auto` to its resolved value."""
        live, start, world, folder, setup = context.live, context.start, context.world, context.folder, context.setup
        config, state, optimizer = live.config, start.state, context.optimizer
        self._live, self._start, self._world, self._setup = live, start, world, setup
        self._timers, self._had_oom = Timers(world.device), False
        peak = config.log.peak_tflops or hardware.peak_tflops(world.device, setup.precision)
        work = RunInfo(setup.flops, peak, lambda: state.total_steps, staged=len(config.data.training_stages) > 1)
        unpublished = start.pending.records if start.pending else []
        skipped = state.skipped_steps + sum(record.get("skipped", False) for record in unpublished)
        self.recorder = Recorder(world, self._timers, work, skipped)
        self._check_steps()

        self.display, self.metrics_file = Display(setup.objective.progress_metrics), MetricsFile(folder)
        tensorboard, local_folder = TensorBoard(folder.tensorboard), folder.persistent_local_path
        settings = config.model_dump(mode="json") | {"model_config": _model_config(setup.engine.model.network.model)}
        settings = hyperparameters(settings, chosen) | {"processes": world.size}
        note = config.log.note and redact(config.log.note)
        name, repeats_steps = config.log.name or folder.name, start.is_ours and not (start.chosen or start.changes)
        run = TrackedRun(state.run_id, name, config.log.project, state.step + 1, settings, repeats_steps, note)
        remote: dict[str, Tracker] = {
            "wandb": WeightsAndBiases(local_folder),
            "mlflow": MLflow(local_folder / "mlflow"),
        }
        names = config.log.to if world.rank == 0 else []
        means = TrainMeans(lambda step: step == live.intervals.extra_log)
        self._trackers = [
            Tracking(remote.get(name, tensorboard), run, name in remote, lambda: means.latest)
            for name in dict.fromkeys(names)
        ]
        self._histograms = Histograms(world, setup.state_dict, lambda: optimizer.scaler.scale, self._write_histograms)
        self.time_split = TimeSplit(self._timers, world, folder.timers)
        self._memory = MemorySnapshots(config.log.memory_steps, world, folder.memory, is_out_of_memory)
        self.callbacks: list[Callback] = [
            *([means] if names else []),
            *([self.metrics_file, *self._trackers, self.display] if world.rank == 0 else []),
            *([NotebookCurves(folder.metrics)] if world.rank == 0 and in_notebook() else []),
            self._histograms,
            self.time_split,
            self._memory,
            Profiles(config.log.profile_steps, self._timers, world, folder.profiles),
        ]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the training loop. The callbacks must have started."""
        self._record_restart()
        token = when_out_of_memory.set(self._on_oom)
        try:
            with self._timers.running():
                yield
        finally:
            when_out_of_memory.reset(token)
        self._timers.read_span(self._timers.end_span())  # the last evaluation and checkpoint belong to no step
        self.time_split.write()

    @contextmanager
    def step(self, data: StepData) -> Iterator[None]:
        if (every := self._live.config.log.histograms_every) is not None:
            self._histograms.due = self._live.sampler.timeline.due(every, self._start.state.progress, data.progress)
        yield
        if self._had_oom:
            self._had_oom = False
            self._record_layout_change()

    def _on_oom(self) -> None:
        self._had_oom = True
        self._memory.on_oom()

    def _write_histograms(self, step: int, histograms: dict[str, Histogram]) -> None:
        for tracking in self._trackers:
            tracking.write_histograms(step, histograms)

    def _record_restart(self) -> None:
        start = self._start
        resumes = start.is_ours or start.state.step
        self._layout = _layout(start.checkpoint.metadata if start.checkpoint and resumes else self._setup.metadata())
        if start.is_ours:
            self._write_event("restart", time=datetime.now(UTC).isoformat(timespec="seconds"))
        self._record_layout_change()

    def _record_layout_change(self) -> None:
        before, self._layout = self._layout, _layout(self._setup.metadata())
        if changes := differences(before, {key: value for key, value in self._layout.items() if key in before}):
            self._write_event("layout", changes=changes)

    def _write_event(self, kind: str, **fields: Any) -> None:
        """Events of the job go only to metrics.jsonl, so that callbacks see the same records on any job."""
        if self._world.rank == 0:
            state = self._start.state
            self.metrics_file.on_metrics(state, {"kind": kind, "step": state.step, **fields})

    def _check_steps(self) -> None:
        settings, state = self._live.config.log, self._start.state
        for key in ("profile_steps", "memory_steps"):
            if too_late := [str(step) for step in getattr(settings, key) if step > state.total_steps]:
                log.warning(
                    f"log.{key}: the run has {counted(state.total_steps, 'step')}, and so no step {some(too_late)}"
                )


def _model_config(module: Any) -> dict[str, Any]:
    """The fields of a transformers model's config.json, without its tables of labels, which may be long."""
    config = getattr(module, "config", None)
    fields = config.to_diff_dict() if isinstance(config, PreTrainedConfig) else {}
    return {key: value for key, value in fields.items() if key not in ("id2label", "label2id", "dtype")}


def _layout(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The layout that a checkpoint's metadata describes."""
    layout, signature = metadata["layout"], metadata.get("circumstances") or {}
    processes = signature.get("processes") or layout.get("replicate", 1) * layout.get("shard", 1)
    device = {"device": signature["device"]} if "device" in signature else {}
    return {"processes": processes, **device, "precision": metadata["precision"], **layout}
