"""Curves for TensorBoard: train/NAME, and eval/SET/NAME."""

from pathlib import Path
from typing import Any

from samestep.callbacks.base import Callback, State
from samestep.types import Record


class TensorBoard(Callback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def on_start(self, state: State) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and not every run wants it

        # purge_step hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(self._folder), purge_step=state.step + 1, flush_secs=10)

    def on_log(self, state: State, record: Record) -> None:
        group = "/".join(filter(None, (record["kind"], record.get("set"))))
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, record["step"])

    def on_save(self, state: State, path: Path) -> None:
        self._writer.flush()

    def on_end(self, state: State) -> None:
        if self._writer is not None:
            self._writer.close()
