"""Ends a job that hangs, and reports where each rank was.

A thread watches for progress, so unlike a process group's timeout it detects a hang in any collective, kernel or read.
The ranks exchange their locations through the job's key-value store, which those hangs do not block.
"""

import contextlib
import json
import logging
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from samestep import storage
from samestep.callbacks.base import Callback, Requests, State
from samestep.config import schema
from samestep.config.schema.run import SCORER_FACTOR, START_SECONDS, STEP_SECONDS
from samestep.distributed import World
from samestep.errors import LostPeer, RunError, SamestepError, first_line, some
from samestep.storage import Place

log = logging.getLogger(__name__)

_SLOWEST_STEP_FACTOR = 10
_SLOW_STEPS = 2  # After each start and stage change, these steps may compile and open connections.
_TICK_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_COLLECTIVES = os.path.dirname(dist.__file__)
_LIBRARY_PATHS = os.path.dirname(torch.__file__), threading.__file__, contextlib.__file__  # Frames that a report skips.
_LOST_PEER = ("gloo/transport", "Connection closed by peer", "Connection reset by peer", "ncclRemoteError")


_active: list["Watchdog"] = []


def report_progress(activity: str) -> None:
    """Report progress from long work that has no reference to the watchdog."""
    for watchdog in _active:
        watchdog.beat(activity, slow=True)


def start_seconds(timeout: schema.Timeout) -> float:
    return START_SECONDS if timeout.start_s == "auto" else timeout.start_s


def is_lost_peer(error: BaseException) -> bool:
    if isinstance(error, dist.DistNetworkError):  # The job's store has gone with the rank that hosted it.
        return True
    return isinstance(error, RuntimeError) and any(pattern in str(error) for pattern in _LOST_PEER)


class Watchdog(Callback):
    """Watches the thread that enters it. With `auto` timeouts, a single process has no limit."""

    def __init__(self, world: World, timeout: schema.Timeout) -> None:
        self.folder: Place | None = None  # For hang reports. It is set once the run folder is locked.
        self.on_hang: Callable[[], None] = lambda: None
        self._world, self._timeout = world, timeout
        self._activity, self._slow, self._idle_seconds = "starting up", True, 0.0
        self._steps, self._slowest, self._stage = 0, 0.0, 0
        self._ended, self._overdue = threading.Event(), threading.Event()

    def beat(self, activity: str, *, slow: bool = False) -> None:
        """Report progress, and name the work that starts now. `slow` work has `timeout.start_s` as its limit."""
        self._idle_seconds = 0.0
        self._activity, self._slow = activity, slow

    def allow_long(self) -> None:
        self.beat(self._activity, slow=True)

    def on_start(self, state: State) -> None:
        self._stage = state.stage
        self.beat(f"in step {state.step + 1}", slow=True)

    def on_step_end(self, state: State, requests: Requests) -> None:
        self._steps, self._slowest = self._steps + 1, max(self._slowest * (self._steps > 1), self._idle_seconds)
        if state.stage != self._stage:  # A new stage opens other sources, and may recompile for longer rows.
            self._steps, self._stage = 0, state.stage
        self.beat(f"after step {state.step}", slow=self._slow or not self._steps)

    def before_step(self, step: int) -> None:
        self.beat(f"in step {step}", slow=self._steps < _SLOW_STEPS)

    def __enter__(self) -> "Watchdog":
        self._watched_thread = threading.get_ident()
        _active.append(self)
        self._store = dist.group.WORLD.get_group_store() if self._world.size > 1 and dist.group.WORLD else None
        for work in (self._count_idle_time, self._wait_for_hang):
            threading.Thread(target=work, name="samestep-watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._overdue.is_set():  # Another rank has reported a hang and exited. Let this rank's report finish.
            time.sleep(4 * _ANSWER_SECONDS)
        self._ended.set()
        _active.remove(self)
        if self._world.size > 1 and isinstance(error, Exception) and not isinstance(error, SamestepError):
            where = f"rank {self._world.rank} on {socket.gethostname()}"
            if is_lost_peer(error):
                cause = re.sub(r"^\[.*?\] ", "", first_line(error)).partition(". ")[0]  # Drop the C++ location.
                raise LostPeer(f"{where} lost another rank {self._activity}: {cause}") from error
            error.add_note(f"This was {where}, {self._activity}.")

    def _limit(self) -> float:
        configured = self._timeout.start_s if self._slow else self._timeout.step_s
        if configured != "auto":
            return configured
        if self._world.size == 1:
            return float("inf")
        scoring = 0 if self._timeout.scorer_s == "auto" else SCORER_FACTOR * self._timeout.scorer_s
        return max(START_SECONDS if self._slow else STEP_SECONDS, _SLOWEST_STEP_FACTOR * self._slowest, scoring)

    def _count_idle_time(self) -> None:
        # Ticks are counted in place of wall time, so that a suspended job does not look hung when it wakes.
        while not self._overdue.is_set():
            if self._ended.wait(_TICK_SECONDS):
                return
            self._idle_seconds += _TICK_SECONDS
            if self._idle_seconds > self._limit():
                self._overdue.set()
        time.sleep(3 * _ANSWER_SECONDS)  # Writing the report may hang for the same reason as the job.
        self._end(f"  rank {self._world.rank} cannot reach the others or the run folder\n{self._stacks()}")

    def _wait_for_hang(self) -> None:
        while not self._overdue.wait(_TICK_SECONDS):
            if self._ended.is_set():
                return
            with suppress(RuntimeError):
                if self._store and self._idle_seconds > _TICK_SECONDS and self._store.check(["samestep/hang"]):
                    self._overdue.set()
        self._end(self._collect_locations())

    def _collect_locations(self) -> str:
        rank, size, frames = self._world.rank, self._world.size, sys._current_frames()
        stack = traceback.extract_stack(frames[self._watched_thread])
        relevant = [frame for frame in stack if not frame.filename.startswith(_LIBRARY_PATHS)]
        frame = (relevant or stack)[-1]
        locations: dict[int, Any] = {rank: {
            "place": f"{self._activity}, in {frame.name} ({frame.filename}:{frame.lineno})",
            "waits": stack[-1].filename.startswith(_COLLECTIVES),
            "host": socket.gethostname(),
        }}  # fmt: skip
        deadline = time.monotonic() + _ANSWER_SECONDS
        with suppress(RuntimeError):
            if self._store:
                self._store.set(f"samestep/hang/{rank}", json.dumps(locations[rank]))
                self._store.set("samestep/hang", "")
        self._write_report()
        while self._store and len(locations) < size and time.monotonic() < deadline:
            time.sleep(_ANSWER_SECONDS / 20)
            with suppress(RuntimeError):
                for other in range(size):
                    if other not in locations and self._store.check([f"samestep/hang/{other}"]):
                        locations[other] = json.loads(self._store.get(f"samestep/hang/{other}"))
        if rank > 0:  # The launcher kills all ranks once one exits, so give rank 0 time to write the log.
            time.sleep(_ANSWER_SECONDS / 5)
        return _describe_hang(locations, size) + (f"\nEach rank's stacks are in {self.folder}" if self.folder else "")

    def _write_report(self) -> None:
        text = f"rank {self._world.rank} on {socket.gethostname()}, {self._activity}, {time.ctime()}\n{self._stacks()}"
        if self.folder is None:
            return print(text, file=sys.stderr)
        files = {f"rank-{self._world.rank}.txt": text.encode()}
        for backend, name in (("gloo", "_dump_fr_trace"), ("nccl", "_dump_nccl_trace")):
            if self._store and (dump := getattr(torch._C._distributed_c10d, name, None)):
                files[f"{backend}/trace_{self._world.rank}"] = dump()
        try:
            for name, content in files.items():
                storage.create(self.folder / name, lambda stream, content=content: stream.write(content))  # type: ignore[misc]
        except OSError:
            print(text, file=sys.stderr)

    def _stacks(self) -> str:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        frames = sorted(sys._current_frames().items(), key=lambda pair: pair[0] != self._watched_thread)
        return "".join(f"\n{names.get(ident, ident)}:\n{''.join(traceback.format_stack(top))}" for ident, top in frames)

    def _end(self, details: str) -> None:
        """Exit the process. An exception would not do, since the watched thread may never run Python again."""
        key = "timeout.start_s" if self._slow else "timeout.step_s"
        try:
            raise RunError(f"the job hangs: no progress for {self._idle_seconds:.0f} s ({key})\n{details}")
        except RunError as error:
            with suppress(OSError):
                get_error_handler().record_exception(error)
            is_cut_off = "rank 0 does not answer" in details or "cannot reach" in details
            if os.environ.get("LOCAL_RANK", "0") == "0" or is_cut_off:
                print(f"error: {error}", file=sys.stderr, flush=True)
            log.warning("%s", error, extra={"file_only": True})
            closing = threading.Thread(target=self.on_hang, daemon=True)
            closing.start()
            closing.join(_ANSWER_SECONDS)
        finally:
            os._exit(RunError.status)


def _describe_hang(locations: dict[int, Any], size: int) -> str:
    """List the likely culprits first: ranks that do not answer, then ranks that are not waiting in a collective."""
    silent = [str(rank) for rank in range(size) if rank not in locations]
    lines = [f"  rank {some(silent)} does not answer: it is frozen, dead or cut off"] if silent else []
    groups: dict[tuple[bool, str], list[int]] = {}
    for rank, location in sorted(locations.items()):
        groups.setdefault((location["waits"], location["place"]), []).append(rank)
    for (waits, place), ranks in sorted(groups.items(), key=lambda group: (group[0][0], len(group[1]))):
        who = some(f"{rank} (on {locations[rank]['host']})" for rank in ranks)
        lines.append(f"  rank {who}: {'waiting for other ranks' if waits else 'stuck'} {place}")
    return "\n".join(lines)
