"""Ending a job that hangs, with a report of where each rank stood.

It watches progress from a thread and not a group's timeout, so it notices a hang in any collective,
send, kernel or read. The ranks compare notes through the job's store, which is apart from all those.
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
from samestep.distributed import START_SECONDS, World
from samestep.errors import LostPeer, RunError, SamestepError, first_line, some
from samestep.storage import Place

log = logging.getLogger(__name__)

_STEP_SECONDS, _SLOWEST_TIMES = 600, 10
_SLOW_STEPS = 2  # after each start and in each new stage, for compiling and for opening connections
_TICK_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_COLLECTIVES = os.path.dirname(dist.__file__)
_INNARDS = os.path.dirname(torch.__file__), threading.__file__, contextlib.__file__  # which tell a reader little
_LOST_PEER = ("gloo/transport", "Connection closed by peer", "Connection reset by peer", "ncclRemoteError")


_watching: list["Watchdog"] = []


def still_working(doing: str) -> None:
    """For long work outside the loop, which has no watchdog at hand."""
    for watchdog in _watching:
        watchdog.beat(doing, slow=True)


def start_seconds(timeout: schema.Timeout) -> float:
    return START_SECONDS if timeout.start_s == "auto" else timeout.start_s


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PEER)


class Watchdog(Callback):
    """Watches the thread that enters it. With `auto` limits, a single process is not watched: nothing waits for it."""

    def __init__(self, world: World, timeout: schema.Timeout) -> None:
        self.folder: Place | None = None  # for the reports, once the run folder is this job's
        self.last_words: Callable[[], None] = lambda: None
        self._world, self._timeout = world, timeout
        self._doing, self._slow, self._quiet = "starting up", True, 0.0
        self._steps, self._slowest, self._stage = 0, 0.0, 0
        self._ended, self._overdue = threading.Event(), threading.Event()

    def beat(self, doing: str, *, slow: bool = False) -> None:
        """Work begins. `slow` work has the long limit."""
        self._quiet = 0.0
        self._doing, self._slow = doing, slow

    def allow_long(self) -> None:
        self.beat(self._doing, slow=True)

    def on_start(self, state: State) -> None:
        self._stage = state.stage
        self.beat(f"in step {state.step + 1}", slow=True)

    def on_step_end(self, state: State, requests: Requests) -> None:
        self._steps, self._slowest = self._steps + 1, max(self._slowest * (self._steps > 1), self._quiet)
        if state.stage != self._stage:  # other sources to open, and maybe longer rows to compile for
            self._steps, self._stage = 0, state.stage
        self.beat(f"after step {state.step}", slow=self._slow or not self._steps)

    def before_step(self, step: int) -> None:
        self.beat(f"in step {step}", slow=self._steps < _SLOW_STEPS)

    def __enter__(self) -> "Watchdog":
        self._watched = threading.get_ident()
        _watching.append(self)
        self._store = dist.group.WORLD.get_group_store() if self._world.size > 1 and dist.group.WORLD else None
        for work in (self._count, self._listen):
            threading.Thread(target=work, name="samestep-watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._overdue.is_set():  # a rank that has made its report is gone, and this one's is under way
            time.sleep(4 * _ANSWER_SECONDS)
        self._ended.set()
        _watching.remove(self)
        if self._world.size > 1 and isinstance(error, Exception) and not isinstance(error, SamestepError):
            where = f"rank {self._world.rank} on {socket.gethostname()}"
            if is_lost_peer(error):
                cause = re.sub(r"^\[.*?\] ", "", first_line(error)).partition(". ")[0]  # without a C++ file and advice
                raise LostPeer(f"{where} lost another rank {self._doing}: {cause}") from error
            error.add_note(f"This was {where}, {self._doing}.")

    def _limit(self) -> float:
        asked = self._timeout.start_s if self._slow else self._timeout.step_s
        if asked != "auto":
            return asked
        if self._world.size == 1:
            return float("inf")
        return max(START_SECONDS if self._slow else _STEP_SECONDS, _SLOWEST_TIMES * self._slowest)

    def _count(self) -> None:
        # Ticks and not the clock, so that a job that was suspended as a whole is not taken for hung.
        while not self._overdue.is_set():
            if self._ended.wait(_TICK_SECONDS):
                return
            self._quiet += _TICK_SECONDS
            if self._quiet > self._limit():
                self._overdue.set()
        time.sleep(3 * _ANSWER_SECONDS)  # the report may be stuck on the same thing as the job
        self._end(f"  rank {self._world.rank} cannot reach the others or the run folder\n{self._stacks()}")

    def _listen(self) -> None:
        while not self._overdue.wait(_TICK_SECONDS):
            if self._ended.is_set():
                return
            with suppress(RuntimeError):
                if self._store and self._quiet > _TICK_SECONDS and self._store.check(["samestep/hang"]):
                    self._overdue.set()
        self._end(self._compare_notes())

    def _compare_notes(self) -> str:
        rank, size, frames = self._world.rank, self._world.size, sys._current_frames()
        stack = traceback.extract_stack(frames[self._watched])
        ours = [at for at in stack if not at.filename.startswith(_INNARDS)]
        at = (ours or stack)[-1]
        notes: dict[int, Any] = {rank: {
            "place": f"{self._doing}, in {at.name} ({at.filename}:{at.lineno})",
            "waits": stack[-1].filename.startswith(_COLLECTIVES),
            "host": socket.gethostname(),
        }}  # fmt: skip
        deadline = time.monotonic() + _ANSWER_SECONDS
        with suppress(RuntimeError):
            if self._store:
                self._store.set(f"samestep/hang/{rank}", json.dumps(notes[rank]))
                self._store.set("samestep/hang", "")
        self._write_report()
        while self._store and len(notes) < size and time.monotonic() < deadline:
            time.sleep(_ANSWER_SECONDS / 20)
            with suppress(RuntimeError):
                for other in range(size):
                    if other not in notes and self._store.check([f"samestep/hang/{other}"]):
                        notes[other] = json.loads(self._store.get(f"samestep/hang/{other}"))
        if rank > 0:  # the launcher ends all ranks once one has exited, and rank 0 has the log to write
            time.sleep(_ANSWER_SECONDS / 5)
        return _verdict(notes, size) + (f"\nEach rank's stacks are in {self.folder}" if self.folder else "")

    def _write_report(self) -> None:
        text = f"rank {self._world.rank} on {socket.gethostname()}, {self._doing}, {time.ctime()}\n{self._stacks()}"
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
        frames = sorted(sys._current_frames().items(), key=lambda pair: pair[0] != self._watched)
        return "".join(f"\n{names.get(ident, ident)}:\n{''.join(traceback.format_stack(top))}" for ident, top in frames)

    def _end(self, details: str) -> None:
        """The watched thread may never run Python again, so no exception can end it."""
        key = "timeout.start_s" if self._slow else "timeout.step_s"
        try:
            raise RunError(f"the job hangs: no progress for {self._quiet:.0f} s ({key})\n{details}")
        except RunError as error:
            with suppress(OSError):
                get_error_handler().record_exception(error)
            if (
                os.environ.get("LOCAL_RANK", "0") == "0"
                or "rank 0 does not answer" in details
                or "cannot reach" in details
            ):
                print(f"error: {error}", file=sys.stderr, flush=True)
            log.warning("%s", error, extra={"file_only": True})
            closing = threading.Thread(target=self.last_words, daemon=True)
            closing.start()
            closing.join(_ANSWER_SECONDS)
        finally:
            os._exit(RunError.status)


def _verdict(notes: dict[int, Any], size: int) -> str:
    """The ranks at fault come first: those that are silent, then those that wait for no other."""
    silent = [str(rank) for rank in range(size) if rank not in notes]
    lines = [f"  rank {some(silent)} does not answer: it is frozen, dead or cut off"] if silent else []
    groups: dict[tuple[bool, str], list[int]] = {}
    for rank, note in sorted(notes.items()):
        groups.setdefault((note["waits"], note["place"]), []).append(rank)
    for (waits, place), ranks in sorted(groups.items(), key=lambda group: (group[0][0], len(group[1]))):
        who = some(f"{rank} (on {notes[rank]['host']})" for rank in ranks)
        lines.append(f"  rank {who}: {'waiting for other ranks' if waits else 'stuck'} {place}")
    return "\n".join(lines)
