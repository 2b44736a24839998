"""Recovery checkpoints, which save the last trained step when an evaluation or a user's callback raises.

The loop *marks* its state before it runs such code, and runs the code inside a *guard*. The weights do not change
inside a guard, and no rank leaves it until all have finished it. So when one rank fails there, every rank still has the
marked weights, even if its main thread is blocked in a collective. A listener thread on each rank learns of the failure
through the job's key-value store, and these threads save over the saver's process group.

A killed process cannot do this, so the run also saves before an evaluation, within a time budget.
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
from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.engine.recorder import Recorder
from samestep.errors import InputError, first_line, reraise_as
from samestep.trainer.checkpoint_manager import CheckpointManager
from samestep.trainer.resume import Pending
from samestep.user_calls import before_forced_exit

log = logging.getLogger(__name__)

# The budget for saves before evaluations: these seconds, plus this fraction of the time since the loop began.
_FREE_SECONDS, _TIME_FRACTION = 10.0, 0.02
_POLL_SECONDS = 0.25
_JOIN_SECONDS = 300  # How long a failed rank waits for the others to join the save.


@dataclass(frozen=True)
class _Mark:
    step: int
    state: bytes  # JSON, which copies much faster than `copy.deepcopy`.
    callbacks: dict[str, bytes]
    pending: Pending
    buffers: dict[str, Tensor]
    updated: torch.Event | None  # Completes when the GPU has finished the step's update.


class Recovery:
    """Every rank makes the same calls."""

    def __init__(self, checkpoints: CheckpointManager, recorder: Recorder, evaluates: bool) -> None:
        """`evaluates` is false for a run whose evaluations have nothing to do."""
        self._checkpoints, self._recorder, self._evaluates = checkpoints, recorder, evaluates
        self._world, self._state, self._callbacks = checkpoints.world, checkpoints.state, checkpoints.callbacks
        self._first_step, self._began, self._seconds_saving = checkpoints.state.step, time.monotonic(), 0.0
        self._mark: _Mark | None = None
        self._guards = 0  # The number of guards entered, which identifies a guard across ranks.
        self._current_guard: int | None = None
        self._all_joined, self._closed = threading.Event(), threading.Event()
        self._listener = threading.Thread(target=self._listen, name="samestep-recovery", daemon=True)

    def __enter__(self) -> "Recovery":
        if self._world.size > 1 and dist.group.WORLD:
            name = self._world.on_rank0(lambda: uuid.uuid4().hex)
            self._store = dist.PrefixStore(f"samestep/failed/{name}", dist.group.WORLD.get_group_store())
            self._listener.start()
        before_forced_exit.append(self._save_if_guarded)
        return self

    def __exit__(self, *error: object) -> None:
        before_forced_exit.remove(self._save_if_guarded)
        self._closed.set()

    def mark(self, pending: Pending) -> None:
        states, failure = self._callback_states()
        updated = torch.Event(self._world.device) if is_gpu(self._world.device) else None
        buffers = self._buffers()
        if updated is not None:
            updated.record()
        self._mark = _Mark(self._state.step, _to_json(vars(self._state)), states, pending, buffers, updated)
        if self._callbacks.users_override("state_dict") or failure is not None:
            with self.guard():
                if failure is not None:
                    raise failure

    @contextmanager
    def guard(self) -> Iterator[None]:
        if self._current_guard is not None:
            yield
            return
        self._current_guard = self._guards = self._guards + 1
        try:
            try:
                yield
            except (Exception, SystemExit) as error:
                if not is_lost_peer(error):
                    self._save_after_failure()
                raise
            self._world.all_reduce_max([0])
        finally:
            self._current_guard = None

    def before_evaluation(self) -> None:
        if not self._evaluates or not self._has_unsaved_steps():
            return
        began = time.monotonic()
        over_budget = self._seconds_saving > _FREE_SECONDS + _TIME_FRACTION * (began - self._began)
        # The budget does not apply to the last step, whose save the run must wait for anyway.
        if self._state.finished or not self._world.all_reduce_max([over_budget])[0]:
            self._checkpoints.finish()
            self._save(self._world)
            self._seconds_saving += time.monotonic() - began

    def _callback_states(self) -> tuple[dict[str, bytes], BaseException | None]:
        """A callback whose `state_dict` raises keeps the state from its last successful call."""
        states, failure = dict(self._mark.callbacks) if self._mark else {}, None
        for callback in self._callbacks.stateful:
            try:
                states[callback.name] = _to_json(callback.state_dict(), f"{callback.name}.state_dict()")
            except (Exception, SystemExit) as error:
                failure = failure or error
        return states, failure

    def _buffers(self) -> dict[str, Tensor]:
        """Copy the buffers if `on_before_update` can fail, since the forward pass before it changes BatchNorm's."""
        module = self._checkpoints.modality.model.module
        if module is None or not self._callbacks.users_override("on_before_update"):
            return {}
        return {f"model/{name}": buffer.clone() for name, buffer in module.named_buffers()}

    def _has_unsaved_steps(self) -> bool:
        saved_steps = self._first_step, self._checkpoints.saved_step
        return self._mark is not None and self._mark.step == self._state.step not in saved_steps

    def _save_if_guarded(self) -> None:
        if self._current_guard is not None:
            self._save_after_failure()

    def _save_after_failure(self) -> None:
        if not self._has_unsaved_steps():
            if (step := self._state.step) == self._checkpoints.saved_step:
                log.warning(f"Step {step} was saved before the failure. The same command resumes from there")
            return
        self._checkpoints.watchdog.allow_long()
        if self._world.size == 1:
            return self._save_on_all_ranks()
        with suppress(RuntimeError):  # The store is gone if its host rank has died.
            self._store.set(str(self._current_guard), "")
            if self._all_joined.wait(_JOIN_SECONDS):
                self._listener.join()

    def _listen(self) -> None:
        """Polls the store only while one guard lasts a long time, so that normal steps cause no traffic."""
        seen = None
        with suppress(RuntimeError):
            while not self._closed.wait(_POLL_SECONDS):
                before, seen = seen, self._current_guard
                if seen is not None and seen == before and self._store.check([str(seen)]):
                    return self._save_on_all_ranks()

    def _save_on_all_ranks(self) -> None:
        assert self._mark is not None
        saver, step = self._checkpoints.saver, self._mark.step
        try:
            with ExitStack() as stack:
                if self._mark.updated is not None:  # The default stream may be blocked in a collective.
                    stack.enter_context(torch.accelerator.device_index(self._world.device.index))
                    stack.enter_context(stream := torch.Stream(self._world.device))
                    stream.wait_event(self._mark.updated)
                saver.wait()
                saver.world.all_reduce_max([0])
                self._all_joined.set()
                self._save(saver.world)
            log.warning(f"Saved step {step} after the failure. The same command resumes from there")
        except Exception as error:  # The original failure is the one to raise.
            log.warning(f"Step {step} could not be saved after the failure: {first_line(error)}")
        finally:
            self._all_joined.set()

    def _save(self, world: World) -> None:
        mark = self._mark
        assert mark is not None
        state = from_json(mark.state)
        if mark.pending.step_end and mark.step >= state["total_steps"]:  # Otherwise it would look finished.
            state["evaluation_due"] = "eval"
        pending = replace(mark.pending, records=[*mark.pending.records, *self._recorder.read(world)])
        callbacks = {name: saved for name, text in mark.callbacks.items() if (saved := from_json(text))}
        self._checkpoints.save_for_recovery({"state": state, "callbacks": callbacks}, asdict(pending), mark.buffers)


def _to_json(values: dict[str, Any], what: str = "the run's state") -> bytes:
    with reraise_as(InputError, f"{what} has to be JSON values", ValueError):
        return to_json(values, inf_nan_mode="constants")
