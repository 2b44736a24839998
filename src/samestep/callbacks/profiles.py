"""Profiler traces of chosen steps, in which the timers' phases are labeled."""

import gzip
import logging
import os
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from samestep import storage
from samestep.callbacks.base import Callback, Requests, State
from samestep.callbacks.watchdog import report_progress
from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.errors import why_unwritten
from samestep.storage import Place
from samestep.timers import Timers

log = logging.getLogger(__name__)


class Profiles(Callback):
    """A trace starts at the end of the previous step, so it covers the same time as the step's `step_s`."""

    def __init__(self, steps: Collection[int], timers: Timers, world: World, folder: Place) -> None:
        self._steps, self._timers, self._world, self._folder = steps, timers, world, folder
        self._profiler: Any = None

    def on_start(self, state: State) -> None:
        if state.step + 1 in self._steps and not state.finished:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise Kineto prints over the progress bar.
            on_gpu, only_cpu = is_gpu(self._world.device), [torch.profiler.ProfilerActivity.CPU]
            activities = torch.profiler.supported_activities() if on_gpu else only_cpu
            profiler = torch.profiler.profile(activities=activities, record_shapes=True)
            try:
                with warnings.catch_warnings():
                    # torch 2.11 warns about this. Its suggested fix parses every event in Python, which is slow.
                    warnings.filterwarnings("ignore", ".*Profiler clears events")
                    profiler.start()
            except RuntimeError as error:
                log.warning(f"Step {state.step + 1} is not profiled: {why_unwritten(error)}")
            else:
                self._profiler = profiler
                self._timers.start_labels()

    def on_step_end(self, state: State, requests: Requests) -> None:
        if profiler := self._stop():
            file = self._folder / f"step-{state.step:06d}-rank-{self._world.rank}.json.gz"
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    profiler.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
                    content = gzip.compress(trace.read_bytes(), compresslevel=3)
                storage.create(file, lambda stream: stream.write(content))
                log.info(f"The profile of step {state.step} is in {file}")
            except (OSError, RuntimeError) as error:
                log.warning(f"The profile of step {state.step} was not written: {why_unwritten(error)}")
        self.on_start(state)

    def on_end(self, state: State) -> None:
        self._stop()

    def _stop(self) -> Any:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            report_progress("writing a profile")
            self._timers.stop_labels()
            profiler.stop()
        return profiler
