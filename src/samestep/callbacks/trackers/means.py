"""The means of the steps' metrics between two logs, for the trackers."""

from collections.abc import Callable
from typing import Any

from samestep.callbacks.base import Callback, State
from samestep.types import Record

_NOT_AVERAGED = ("lr", "time_left_s", "peak_memory_gib")  # nor are counters, which are integers


class TrainMeans(Callback):
    """The sums are in the checkpoint, so a resumed run gives the same means. It comes before the trackers."""

    def __init__(self, is_extra_log: Callable[[int], bool]) -> None:
        """An extra log ends no mean, or the means would depend on where the run was resumed."""
        self._is_extra_log = is_extra_log
        self._sums: dict[str, list[float]] = {}  # [sum, count]
        #: The means that end with the record that is being logged.
        self.latest: dict[str, float] = {}

    def on_metrics(self, state: State, record: Record) -> None:
        for name, value in record.items() if record["kind"] == "train" else ():
            if isinstance(value, float) and name not in _NOT_AVERAGED:
                total, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = [total + value, count + 1]

    def on_log(self, state: State, record: Record) -> None:
        self.latest = {}
        if record["kind"] == "train" and not self._is_extra_log(record["step"]):
            self.latest = {f"train_mean/{name}": total / count for name, (total, count) in self._sums.items()}
            self._sums = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._sums)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._sums = dict(saved)
