"""Calling a user's function, plain or async, with a time limit.

A plain function runs on the caller's thread, because many use signals or hold connections that work only there. At the
limit a signal raises an exception inside it. Async functions share one event loop on a thread of its own, so they run
side by side, and also where the caller's thread has a running loop, as in a notebook.
"""

import asyncio
import inspect
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

from samestep.errors import RunError

log = logging.getLogger(__name__)

_INTERRUPT_SECONDS, _INTERRUPTS = 0.25, 40  # The signal is repeated, since a function may catch the exception.
_LONGEST_SECONDS = 1e6  # which every platform's timers take
_CANCEL_SECONDS = 1.0  # How long the event loop gets to cancel a coroutine.

#: Called, on another thread, before the process ends because a function cannot be interrupted.
before_forced_exit: list[Callable[[], None]] = []


class _Interrupt(BaseException):
    """`except Exception` does not catch it."""


class Call:
    """Making one starts it. After `wait_for`, it has timed out, or has an `error` or a `value`."""

    def __init__(self, function: Callable[[], Any], seconds: float, subject: str) -> None:
        """`subject` names the function in messages, such as "the scorer mine"."""
        self.seconds, self._subject = min(seconds, _LONGEST_SECONDS), subject
        self.value: Any = None
        self.error: BaseException | None = None
        self.timed_out = False
        #: Where it was when it raised or timed out.
        self.frames: Sequence[traceback.FrameSummary] = ()
        #: Whether it timed out only because another call kept the event loop from running.
        self.was_held_up = False
        self._done, self._task = threading.Event(), None
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill"):
            self._run_until_interrupted(function)
        else:
            self._run_on_a_thread(function)
        if inspect.isawaitable(self.value):
            asyncio.run_coroutine_threadsafe(self._await(self.value), _event_loop()[0])
        else:
            self._done.set()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self.value = function()
        except (Exception, SystemExit) as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.error, self.frames = error, self.frames or traceback.extract_tb(error.__traceback__)

    def _run_until_interrupted(self, function: Callable[[], Any]) -> None:
        """A thread sends the signal. It cannot while one operation holds the GIL, so a timer of CPU time does too."""
        returned, deadline = threading.Event(), time.monotonic() + self.seconds

        def interrupt(number: int, frame: FrameType | None) -> None:
            callers = traceback.walk_stack(frame) if frame and time.monotonic() >= deadline else ()
            if any(caller.f_code is Call._run.__code__ for caller, _ in callers):
                self.timed_out, self.frames = True, self.frames or traceback.extract_stack(frame)
                raise _Interrupt

        watcher = threading.Thread(target=self._watch, args=(returned, threading.get_ident()), daemon=True)
        previous = signal.signal(signal.SIGVTALRM, interrupt)  # Users' functions, and math-verify, take SIGALRM.
        signal.setitimer(signal.ITIMER_VIRTUAL, self.seconds, _INTERRUPT_SECONDS)
        watcher.start()
        try:
            with suppress(_Interrupt):
                self._run(function)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            returned.set()
            watcher.join()
            signal.signal(signal.SIGVTALRM, previous)

    def _watch(self, returned: threading.Event, thread: int) -> None:
        for seconds in (self.seconds, *[_INTERRUPT_SECONDS] * _INTERRUPTS):
            if returned.wait(seconds):
                return
            signal.pthread_kill(thread, signal.SIGVTALRM)
        frame = traceback.extract_stack(sys._current_frames()[thread])[-1]
        problem = f"{self._subject} did not return in {self.seconds:g} s, and cannot be interrupted"
        try:
            for handler in before_forced_exit:
                handler()
            message = f"{problem} (at {frame.filename}, line {frame.lineno})"
            print(f"error: {message}", file=sys.stderr, flush=True)
            log.warning(message, extra={"file_only": True})
        finally:
            os._exit(RunError.status)

    def _run_on_a_thread(self, function: Callable[[], Any]) -> None:
        """Where no signal can interrupt the caller. A function that times out is left running."""
        thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        thread.start()
        thread.join(self.seconds)
        if thread.is_alive():
            self.timed_out, self.frames = True, _frames_of(thread)

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        self._task = asyncio.current_task()  # type: ignore[assignment]
        limit = asyncio.timeout(self.seconds)
        try:
            async with limit:
                self.value = await awaitable
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._fail(error.__context__ or error if limit.expired() else error)
        self.timed_out |= limit.expired()
        self._done.set()


def wait_for(calls: Sequence[Call]) -> None:
    """If a coroutine cannot be cancelled, all unfinished calls time out, and later ones get a new event loop."""
    if all(call._done.wait(call.seconds + _CANCEL_SECONDS) for call in calls):
        return
    loop, thread = _event_loop()
    _event_loop.cache_clear()
    loop.call_soon_threadsafe(loop.stop)
    blocking = asyncio.current_task(loop)
    is_known = blocking is not None and any(call._task is blocking for call in calls)
    for call in (call for call in calls if not call._done.is_set()):
        call.timed_out, call.frames = True, _frames_of(thread)
        call.was_held_up = is_known and call._task is not blocking


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, defining_function(function))))


def defining_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind partial applications and decorators, or the `__call__` of an object."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return defining_function(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _frames_of(thread: threading.Thread) -> Sequence[traceback.FrameSummary]:
    frame = sys._current_frames().get(thread.ident or 0)
    return traceback.extract_stack(frame) if frame else ()


@cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One loop serves every call, since async clients stay bound to theirs."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="samestep-async", daemon=True)
    thread.start()
    return loop, thread
