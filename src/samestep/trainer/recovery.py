"""Recovery checkpoints, with which a failure in an evaluation or in a user's callback costs no trained step.

The loop *marks* its state before such code runs, and runs that code inside a *guard*. The weights do not change
inside a guard, and no rank leaves it before all have finished it. So when one rank fails there, every rank still
has the marked weights, even one whose main thread waits in a collective for the rank that failed. A thread on
each rank learns of the failure through the job's store, and the threads save over the saver's own process group.

A process that is killed can do none of this, so an evaluation is also preceded by a save, within a time budget.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from pydantic_core import from_json, to_json
from torch import Tensor

from samestep.callbacks.watchdog import is_lost_peer
from samestep.distributed import World
from samestep.engine.recorder import Recorder
from samestep.errors import InputError, first_line
from samestep.trainer.checkpoint_manager import CheckpointManager
from samestep.trainer.resume import Pending

log = logging.getLogger(__name__)

# Saves before evaluations may take this many seconds in all, plus this share of the time since the loop began.
_FREE_SECONDS, _SHARE_OF_TIME = 10.0, 0.02
_POLL_SECONDS = 0.25
_MEETING_SECONDS = 300  # that a rank which has failed waits for the others to join the save


@dataclass(frozen=True)
class _Mark:
    step: int
    state: bytes  # JSON, which is a much faster way to copy than `copy.deepcopy`
    callbacks: dict[str, bytes]
    pending: Pending
    buffers: dict[str, Tensor]
    updated: torch.cuda.Event | None  # the GPU has finished the step's update


class Recovery:
    """Every rank makes the same calls."""

    def __init__(self, saving: CheckpointManager, recorder: Recorder, evaluates: bool) -> None:
        """`evaluates` is false for a run whose evaluations have nothing to do."""
        self._saving, self._recorder, self._evaluates = saving, recorder, evaluates
        self._world, self._state, self._callbacks = saving.world, saving.state, saving.callbacks
        self._first_step, self._began, self._spent = saving.state.step, time.monotonic(), 0.0
        self._mark: _Mark | None = None
        self._guards = 0  # entered so far, which names a guard to the other ranks
        self._inside: int | None = None
        self._met, self._closed = threading.Event(), threading.Event()
        self._listener = threading.Thread(target=self._listen, name="samestep-recovery", daemon=True)

    def __enter__(self) -> "Recovery":
        if self._world.size > 1 and dist.group.WORLD:
            name = self._world.on_rank0(lambda: uuid.uuid4().hex)
            self._store = dist.PrefixStore(f"samestep/failed/{name}", dist.group.WORLD.get_group_store())
            self._listener.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()

    def mark(self, pending: Pending) -> None:
        states, failure = self._callback_states()
        updated = torch.cuda.Event() if self._world.device.type == "cuda" else None
        buffers = self._buffers()
        if updated is not None:
            updated.record()
        self._mark = _Mark(self._state.step, _frozen(vars(self._state)), states, pending, buffers, updated)
        if self._callbacks.users_listen("state_dict") or failure is not None:
            with self.guard():
                if failure is not None:
                    raise failure

    @contextmanager
    def guard(self) -> Iterator[None]:
        if self._inside is not None:
            yield
            return
        self._inside = self._guards = self._guards + 1
        try:
            try:
                yield
            except (Exception, SystemExit) as error:
                if not is_lost_peer(error):
                    self._save_after_failure()
                raise
            self._world.all_reduce_max([0])
        finally:
            self._inside = None

    def before_evaluation(self) -> None:
        if not self._evaluates or not self._has_unsaved_steps():
            return
        began = time.monotonic()
        over_budget = self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (began - self._began)
        # The run's last save has to be waited for in any case.
        if self._state.finished or not self._world.all_reduce_max([over_budget])[0]:
            self._saving.finish()
            self._save(self._world)
            self._spent += time.monotonic() - began

    def _callback_states(self) -> tuple[dict[str, bytes], BaseException | None]:
        """A callback that cannot give its state keeps the one that it gave last."""
        states, failure = dict(self._mark.callbacks) if self._mark else {}, None
        for member in self._callbacks.stateful:
            try:
                states[member.name] = _frozen(member.state_dict(), f"{member.name}.state_dict()")
            except (Exception, SystemExit) as error:
                failure = failure or error
        return states, failure

    def _buffers(self) -> dict[str, Tensor]:
        """`on_before_update` comes after the forward passes, which may have changed buffers such as BatchNorm's."""
        module = self._saving.modality.model.module
        if module is None or not self._callbacks.users_listen("on_before_update"):
            return {}
        return {f"model/{name}": buffer.clone() for name, buffer in module.named_buffers()}

    def _has_unsaved_steps(self) -> bool:
        step = self._state.step
        return self._mark is not None and self._mark.step == step not in (self._first_step, self._saving.saved_step)

    def _save_after_failure(self) -> None:
        if not self._has_unsaved_steps():
            if (step := self._state.step) == self._saving.saved_step:
                log.warning(f"Step {step} was saved before the failure. The same command goes on from there")
            return
        self._saving.watchdog.allow_long()
        if self._world.size == 1:
            return self._rescue()
        with suppress(RuntimeError):  # the store went with a rank that is gone
            self._store.set(str(self._inside), "")
            if self._met.wait(_MEETING_SECONDS):
                self._listener.join()

    def _listen(self) -> None:
        """Asks the store only while a guard lasts long, so that steps cost it nothing."""
        seen = None
        with suppress(RuntimeError):
            while not self._closed.wait(_POLL_SECONDS):
                before, seen = seen, self._inside
                if seen is not None and seen == before and self._store.check([str(seen)]):
                    return self._rescue()

    def _rescue(self) -> None:
        assert self._mark is not None
        saver, step = self._saving.saver, self._mark.step
        try:
            with ExitStack() as stack:
                if self._mark.updated is not None:  # the default stream may be stuck in a collective
                    stack.enter_context(torch.cuda.device(self._world.device))
                    stack.enter_context(torch.cuda.stream(stream := torch.cuda.Stream()))
                    stream.wait_event(self._mark.updated)
                saver.wait()
                saver.world.all_reduce_max([0])
                self._met.set()
                self._save(saver.world)
            log.warning(f"Saved step {step} after the failure. The same command goes on from there")
        except Exception as error:  # the first failure is the one to raise
            log.warning(f"Step {step} could not be saved after the failure: {first_line(error)}")
        finally:
            self._met.set()

    def _save(self, world: World) -> None:
        mark = self._mark
        assert mark is not None
        state = from_json(mark.state)
        if mark.pending.step_end and mark.step >= state["total_steps"]:  # or the run would pass for finished
            state["evaluation_due"] = "eval"
        pending = replace(mark.pending, records=[*mark.pending.records, *self._recorder.read(world)])
        callbacks = {name: saved for name, text in mark.callbacks.items() if (saved := from_json(text))}
        self._saving.save_for_recovery({"state": state, "callbacks": callbacks}, asdict(pending), mark.buffers)


def _frozen(values: dict[str, Any], what: str = "the run's state") -> bytes:
    try:
        return to_json(values, inf_nan_mode="constants")
    except ValueError as error:
        raise InputError(f"{what} has to be JSON values: {first_line(error)}") from None
