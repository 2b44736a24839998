"""TensorBoard: curves called train/NAME and eval/SET/NAME, the hyperparameters, and histograms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.callbacks.histograms import Histogram
from samestep.callbacks.trackers.base import Outcome, TrackedRun, Tracker


class TensorBoard(Tracker):
    title, package = "TensorBoard", "tensorboard"

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def load(self) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils import tensorboard  # It is slow to import.

        self._library: Any = tensorboard
        self._summary: Any = Summary

    def open(self, run: TrackedRun) -> None:
        # purge_step hides what a killed run logged after its last checkpoint, so those steps are written again.
        options = {"purge_step": run.first_step, "max_queue": 1000, "flush_secs": 10}
        self._writer = self._library.SummaryWriter(self._folder, **options)
        # add_hparams would log them as a separate run, apart from the curves.
        shown = dict.fromkeys(("train/loss", "eval/eval/loss"))
        experiment, start, _ = self._library.summary.hparams(dict(run.settings), shown)
        for summary in (experiment, start):
            self._writer.file_writer.add_summary(summary)
        if run.note:
            self._writer.add_text("note", run.note, run.first_step)

    def write(self, step: int, metrics: Mapping[str, float], position: str) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._writer.file_writer.add_summary(self._summary(value=values), step)

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, histogram in histograms.items():
            moments = histogram.min, histogram.max, sum(histogram.counts), histogram.sum, histogram.sum_of_squares
            self._writer.add_histogram_raw(name, *moments, histogram.limits, histogram.counts, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, outcome: Outcome) -> None:
        self._writer.close()
