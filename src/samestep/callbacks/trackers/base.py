"""The tracker interface, and the callback that keeps a tracker's failures and delays away from training."""

import json
import logging
import queue
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from samestep.callbacks.base import Callback, State
from samestep.callbacks.histograms import Histogram
from samestep.errors import why_unwritten
from samestep.storage import Place
from samestep.storage.remote import is_secret_name, without_secrets
from samestep.types import Record

log = logging.getLogger(__name__)

Outcome = Literal["finished", "paused", "failed"]

CLOSING_SECONDS = 60.0
_MAX_QUEUED = 10_000
_PRIVATE_SECTIONS = ("hooks", "callbacks")  # Their free-form values may contain credentials.


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same after a resume
    name: str
    project: str
    first_step: int  # of this start
    settings: Mapping[str, Any]  # see `hyperparameters`
    #: Whether this start resumes the run unchanged, so that it repeats any steps that a killed job has logged.
    repeats_steps: bool = False
    note: str | None = None


class Tracker(Protocol):
    title: str
    package: str

    def load(self) -> None:
        """Import the client library. For a remote tracker, only this method runs on the training thread."""

    def open(self, run: TrackedRun) -> str | None:
        """Start or resume the run. Returns where to see it, if the user needs to be told."""

    def write(self, step: int, metrics: Mapping[str, float], position: str) -> None:
        """A tracker that cannot delete metrics stores `position` with them, for the next start."""

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        """A tracker that cannot show them leaves them out."""
        return None

    def last_position(self) -> str | None:
        """The `position` that an earlier start of this run stored last."""
        return None

    def flush(self) -> None:
        """Only a tracker that buffers its writes in this process needs it."""
        return None

    def close(self, outcome: Outcome) -> None: ...


def hyperparameters(config: Mapping[str, Any], resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the config to dotted keys and scalars, without credentials. `resolved` replaces each `auto`."""
    flat: dict[str, Any] = {}

    def add(key: str, value: Any) -> None:
        value = resolved.get(key, value)
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for name, item in value.items():
                if not is_secret_name(str(name)):
                    add(f"{key}.{redact(str(name))}", item)
        elif isinstance(value, list):
            flat[key] = ", ".join(redact(str(item)) for item in value)
        elif value is not None:
            flat[key] = value if isinstance(value, int | float) else redact(str(value))

    for section in (section for section in config if section not in _PRIVATE_SECTIONS):
        add(section, config[section])
    return flat


def redact(text: str) -> str:
    """Remove the user names, passwords and queries from the URLs in `text`."""
    return re.sub(r"://\S+", lambda url: without_secrets(url[0]), text)


class Tracking(Callback):
    """A `remote` tracker runs on its own thread, so that an unresponsive server delays no step."""

    def __init__(
        self, tracker: Tracker, run: TrackedRun, remote: bool, means: Callable[[], Mapping[str, float]] = dict
    ) -> None:
        """`means` gives further metrics for the record that is being logged."""
        self._tracker, self._run, self._remote, self._means = tracker, run, remote, means
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_open, self._failures = False, 0
        self._error: BaseException | None = None
        # The last step that the tracker has, and which of its records, such as "train" and "eval/SET".
        self._logged_step, self._logged_groups = -1, list[str]()

    def on_start(self, state: State) -> None:
        try:
            self._tracker.load()
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError)
            return self._disable(f"it needs a package: pip install {self._tracker.package}" if missing else error)
        if self._remote:
            self._thread = threading.Thread(target=self._work, name="samestep-tracker", daemon=True)
            self._thread.start()
        self._send(self._open)

    def on_log(self, state: State, record: Record) -> None:
        group = "/".join(filter(None, (record["kind"], record.get("set"))))
        numbers = {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}
        if numbers:
            metrics = {f"{group}/{name}": float(value) for name, value in numbers.items()}
            self._use(partial(self._write, record["step"], group, {**metrics, **self._means()}))

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        def write() -> None:
            if step > self._logged_step:  # They come before their step's records.
                self._tracker.write_histograms(step, histograms)

        self._use(write)

    def on_save(self, state: State, path: Place) -> None:
        self._use(self._tracker.flush)

    def on_error(self, state: State, error: BaseException) -> None:
        self._error = error

    def on_end(self, state: State) -> None:
        outcome: Outcome = "failed" if self._error else "finished" if state.finished else "paused"
        self._send(partial(self._call_if_open, partial(self._tracker.close, outcome)))
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join(1 if isinstance(self._error, KeyboardInterrupt) else CLOSING_SECONDS)
            if self._thread.is_alive():
                log.warning(f"{self._tracker.title} does not answer, so it lacks metrics. metrics.jsonl has them all")
                with suppress(queue.Empty):
                    while self._queue.get_nowait():
                        pass
                self._queue.put(None)
        if self._failures > 1:
            log.warning(f"{self._tracker.title} failed {self._failures:,} times. metrics.jsonl has all the metrics")

    def _use(self, work: Callable[[], None]) -> None:
        if self._queue.qsize() < _MAX_QUEUED:
            self._send(partial(self._call_if_open, work))
        else:
            self._count_failure("it does not keep up")

    def _send(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            work()
        else:
            self._queue.put(work)

    def _work(self) -> None:
        while work := self._queue.get():
            work()

    def _open(self) -> None:
        try:
            location = self._tracker.open(self._run)
            if self._run.repeats_steps and (position := self._tracker.last_position()):
                self._logged_step, self._logged_groups = json.loads(position)
        except Exception as error:
            return self._disable(error)
        self._is_open = True
        if location:
            log.info(f"{self._tracker.title}: {redact(location)}")

    def _write(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        if step > self._logged_step:
            self._logged_step, self._logged_groups = step, []
        if step == self._logged_step and group not in self._logged_groups:
            self._logged_groups.append(group)
            self._tracker.write(step, metrics, json.dumps([step, self._logged_groups]))

    def _call_if_open(self, work: Callable[[], None]) -> None:
        try:
            if self._is_open:
                work()
        except Exception as error:  # Each client has its own exception types. The next call may succeed.
            self._count_failure(why_unwritten(error))

    def _count_failure(self, cause: str) -> None:
        self._failures += 1
        if self._failures == 1:
            log.warning(f"{self._tracker.title} misses some metrics, but training continues: {redact(cause)}")

    def _disable(self, cause: Exception | str) -> None:
        reason = cause if isinstance(cause, str) else why_unwritten(cause)
        log.warning(f"Training without {self._tracker.title}: {redact(reason)}")
