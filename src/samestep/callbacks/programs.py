"""Runs the commands of the `hooks` section one after another, while training continues."""

import logging
import os
import shlex
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import TracebackType

import psutil

from samestep.callbacks.base import Callback, Requests, State
from samestep.config import schema
from samestep.errors import first_line
from samestep.storage import Place

log = logging.getLogger(__name__)

# These are removed, or a command that uses torch or samestep would try to join this job as a rank.
_RANK_VARIABLES = (
    "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "SLURM_PROCID",
)  # fmt: skip


class Programs(Callback):
    """Only rank 0 runs commands. Leaving the context waits for those that are still queued."""

    def __init__(self, hooks: schema.Hooks, run: Place, output: Path) -> None:
        self._hooks, self._run, self._output = hooks, run, output
        self._thread = ThreadPoolExecutor(1, "samestep-hooks")
        self._started: list[tuple[int, Future[None]]] = []
        self._process: subprocess.Popen[bytes] | None = None

    def steps_in_use(self) -> set[int]:
        """The steps whose commands have not finished, and whose checkpoints must therefore be kept."""
        self._started = [(step, future) for step, future in self._started if not future.done()]
        return {step for step, _ in self._started}

    def on_step_end(self, state: State, requests: Requests) -> None:
        requests.save |= state.end_of_epoch and self._hooks.epoch is not None

    def on_save(self, state: State, path: Place) -> None:
        self.start("checkpoint", state, checkpoint=path)
        if state.end_of_epoch:
            self.start("epoch", state, checkpoint=path)

    def start(self, event: str, state: State, **paths: Place) -> None:
        if (command := getattr(self._hooks, event)) is not None:
            context = {"event": event, "run_id": state.run_id, "step": state.step, "epoch": state.epoch, **paths}
            variables = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
            variables |= {f"SAMESTEP_{name.upper()}": str(value) for name, value in context.items()}
            variables["SAMESTEP_RUN"], title = str(self._run), f"hooks.{event} of step {state.step}"
            self._started.append((state.step, self._thread.submit(self._execute, title, command, variables)))

    def __enter__(self) -> "Programs":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt):
                if self.steps_in_use():
                    log.info("Waiting for the hooks' programs")
                self._thread.shutdown()
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)
            self._kill()

    def _execute(self, title: str, command: list[str], variables: dict[str, str]) -> None:
        try:
            with self._output.open("ab", buffering=0) as output:
                output.write(f"== {title}, {time.ctime()}: {shlex.join(command)}\n".encode())
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
                )
            failure = f"it ended with status {status}" if (status := self._process.wait(self._hooks.timeout_s)) else ""
        except subprocess.TimeoutExpired:
            self._kill()
            failure = f"it was ended after {self._hooks.timeout_s:g} s (hooks.timeout_s)"
        except (OSError, ValueError) as error:
            failure = first_line(error)
        if failure:
            log.warning(f"{title} failed: {failure}. Its output is in {self._run / self._output.name}")

    def _kill(self) -> None:
        if (process := self._process) is not None and process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()
