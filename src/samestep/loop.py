"""The training loop. It knows no objective, modality, parallel axis or logger."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

from samestep.callbacks.base import Callbacks, State
from samestep.engine.recorder import Recorder
from samestep.metrics import Tally
from samestep.types import Record, StepData


@dataclass(frozen=True)
class Loop:
    state: State
    rate: Callable[[int], float]
    train: Callable[[StepData, int, float], Tally]  # (data, step, lr)
    evaluate: Callable[[], Iterable[Record]]
    save: Callable[[], Path]
    recorder: Recorder
    callbacks: Callbacks

    def run(self, steps: Iterable[StepData]) -> None:
        state = self.state
        for data in steps:
            before, lr = state.progress, self.rate(state.step + 1)
            self.recorder.add(before, data, lr, self.train(data, state.step + 1, lr))
            state.move_to(data.progress)

            asked = self.callbacks.ask()
            if any(astuple(asked)) or state.finished or self.recorder.wants_reading:
                for record in self.recorder.read():
                    state.skipped_steps += record.get("skipped", False)
                    self.publish(record, heard=asked.log and record["step"] == state.step)
            # Records come before the checkpoint, so that a resumed run finds all of its steps written.
            if asked.evaluate or state.finished:
                for record in self.evaluate():
                    self.publish(record, heard=True)
            if asked.save or asked.stop or state.finished:
                self.callbacks.tell("on_save", self.save())
            if asked.stop:
                return

    def publish(self, record: Record, heard: bool) -> None:
        self.callbacks.tell("on_metrics", record)
        if heard:
            self.callbacks.tell("on_log", record)
