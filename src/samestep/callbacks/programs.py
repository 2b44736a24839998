"""Runs the commands of the `hooks` section one after another, while training continues."""

import logging
import os
import shlex
import signal
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import psutil

from samestep.callbacks.base import Callback, Requests, State
from samestep.callbacks.stopping import STOP_SIGNALS
from samestep.callbacks.watchdog import report_progress
from samestep.config import schema
from samestep.distributed import World
from samestep.errors import first_line
from samestep.storage import Place

log = logging.getLogger(__name__)

# These are removed, or a command that uses torch or samestep would try to join this job as a rank.
_RANK_VARIABLES = (
    "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "SLURM_PROCID", "SLURM_LOCALID",
)  # fmt: skip


_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL


class Programs(Callback):
    """Only rank 0 runs commands. Leaving the context waits for those that are still queued.

    Outside the training loop, a stop signal ends the process at once. It then ends the running command first.
    """

    def __init__(self, hooks: schema.Hooks, world: World, run: Place, output: Path) -> None:
        self._world, self._run, self._output = world, run, output
        self._has_commands = any((hooks.checkpoint, hooks.epoch, hooks.end))
        self._hooks = hooks if world.rank == 0 else schema.Hooks()
        self._previous_handlers: dict[int, Any] = {}
        self._canceled, self._starting = False, threading.RLock()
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

    def wait(self) -> None:
        """All ranks wait for rank 0's commands, because a launcher kills the other ranks soon after one has exited."""
        if self.steps_in_use():
            log.info("Waiting for the hooks' commands")
        while self._has_commands and self._world.all_reduce_max([len(self.steps_in_use())])[0]:
            report_progress("waiting for the hooks' commands")
            time.sleep(_POLL_SECONDS)

    def __enter__(self) -> "Programs":
        if self._has_commands and threading.current_thread() is threading.main_thread():
            handled = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
            self._previous_handlers = {number: signal.signal(number, self._exit_on_signal) for number in handled}
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt):
                if self.steps_in_use():
                    log.info("Waiting for the hooks' commands")
                self._thread.shutdown()
        finally:
            self._cancel()
            self._thread.shutdown(wait=False, cancel_futures=True)
            for number, handler in self._previous_handlers.items():
                signal.signal(number, handler)

    def _exit_on_signal(self, number: int, frame: FrameType | None) -> None:
        self._cancel()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _cancel(self) -> None:
        with self._starting:
            self._canceled = True
        self._terminate()

    def _execute(self, title: str, command: list[str], variables: dict[str, str]) -> None:
        try:
            with self._starting, self._output.open("ab", buffering=0) as output:
                if self._canceled:
                    return
                output.write(f"== {title}, {time.ctime()}: {shlex.join(command)}\n".encode())
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
                )
            failure = f"it ended with status {status}" if (status := self._process.wait(self._hooks.timeout_s)) else ""
        except subprocess.TimeoutExpired:
            self._terminate()
            failure = f"it was ended after {self._hooks.timeout_s:g} s (hooks.timeout_s)"
        except (OSError, ValueError) as error:
            failure = first_line(error)
        if failure:
            log.warning(f"{title} failed: {failure}. Its output is in {self._run / self._output.name}")

    def _terminate(self) -> None:
        """End the running command and its descendants. It gets a few seconds to clean up."""
        if (process := self._process) is None or process.poll() is not None:
            return
        tree = []
        with suppress(psutil.Error):
            tree = [root := psutil.Process(process.pid), *root.children(recursive=True)]
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for member in tree:
                with suppress(psutil.Error):
                    end(member)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
