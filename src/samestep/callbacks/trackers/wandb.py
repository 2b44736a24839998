"""Weights & Biases. Its environment variables (WANDB_MODE, WANDB_ENTITY, ...) decide where the run goes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep import storage
from samestep.callbacks.histograms import Histogram
from samestep.callbacks.trackers import base
from samestep.callbacks.trackers.base import Outcome, TrackedRun, Tracker

_POSITION = "samestep_position"
_BINS = 64


class WeightsAndBiases(Tracker):
    title, package = "Weights & Biases", "wandb"

    def __init__(self, parent: Path) -> None:
        """The client creates a folder called wandb in `parent`."""
        self._parent = parent

    def load(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")  # A missing API key is then an error instead of a prompt.
        import wandb

        self._library: Any = wandb

    def open(self, run: TrackedRun) -> str:
        # The command line, the console and a git remote may all hold credentials.
        settings = self._library.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
        # Without a timeout, the client's exit hook holds the process and its GPUs until the server answers.
        if hasattr(settings, "finish_timeout") and "WANDB_FINISH_TIMEOUT" not in os.environ:
            settings.finish_timeout, settings.finish_timeout_raises = 0.9 * base.CLOSING_SECONDS, True
        self._run = self._library.init(
            id=os.environ.get("WANDB_RUN_ID", run.id),
            name=os.environ.get("WANDB_NAME", run.name),
            project=os.environ.get("WANDB_PROJECT", run.project),
            dir=os.environ.get("WANDB_DIR", self._parent),
            notes=os.environ.get("WANDB_NOTES", run.note),
            config=dict(run.settings),
            resume="allow",
            reinit="create_new",  # Do not touch a run that the user has opened.
            settings=settings,
        )
        # The client's step counter cannot decrease, but ours does when a run resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")
        return f"offline, in {self._run.settings.sync_dir}" if self._run.offline else self._run.url

    def write(self, step: int, metrics: Mapping[str, float], position: str) -> None:
        self._run.log({"step": step, **metrics})
        if self._run.offline:
            storage.write_text(self._position_file(), position)
        else:
            self._run.summary[_POSITION] = position

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        binned = {name: self._library.Histogram(np_histogram=each.in_bins(_BINS)) for name, each in histograms.items()}
        self._run.log({"step": step, **binned})

    def last_position(self) -> str | None:
        if not self._run.offline:
            return self._run.summary.get(_POSITION)
        with suppress(FileNotFoundError):
            return self._position_file().read_text()
        return None

    def _position_file(self) -> Path:
        """Offline, each start has a new folder and an empty summary, so the position is kept beside those folders."""
        return Path(self._run.settings.wandb_dir, f"{_POSITION}-{self._run.id}.json")

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "failed"))
