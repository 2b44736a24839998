"""The callback interface, and the list of callbacks that the training loop calls."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from samestep.distributed import World
from samestep.errors import InputError
from samestep.metrics import AVERAGES, BY_RANK, MEASURED, strict, summed_over_ranks
from samestep.storage import Place
from samestep.timers import phase
from samestep.types import Progress, Record

#: A callback's metric may replace these fields of a record.
_REPLACEABLE = {
    *MEASURED, *BY_RANK, *AVERAGES, "tokens_seen", "skipped_steps", "accuracy_gap", "perplexity_gap",
} - {"tokens_per_s", "rows_per_s", "mfu"}  # fmt: skip

HOOKS_BEFORE_UPDATE = "on_epoch_start", "on_step_start", "on_before_update"
HOOKS_AFTER_UPDATE = "on_step_end", "add_metrics", "on_metrics", "on_log", "on_epoch_end"
_HOOKS_IN_LOOP = (
    *HOOKS_BEFORE_UPDATE,
    *HOOKS_AFTER_UPDATE,
    "on_evaluation_batch",
    "on_evaluate",
    "on_save",
    "state_dict",
)


@dataclass
class State:
    """The run's progress. It is the same on every rank. Callbacks read it, and must not write it."""

    step: int = 0  # steps done
    rows: int = 0
    tokens: int = 0
    epoch: int = 0  # completed epochs
    stage: int = 0  # of the next step, from 0
    files: int = 0  # source files finished
    places: dict[str, Any] = field(default_factory=dict, repr=False)  # the positions in each stage, source and stream
    total_steps: int = 0
    skipped_steps: int = 0
    best: dict[str, dict[str, Any]] = field(default_factory=dict)  # the best result under each rule of eval.best
    stopped_early: bool = False
    kept: list[int] = field(default_factory=list)  # the steps whose checkpoints are never removed
    evaluation_due: str | None = None  # "eval" or "test", until that evaluation has completed
    epoch_step: int = 0  # steps done in the current epoch
    end_of_epoch: bool = False  # whether the last step ended one
    last_epoch: bool = False  # whether the step under way, or just done, is in the run's last epoch. Never for a stream
    lr: float | None = None  # of the last step
    epoch_loss: float | None = None  # the mean loss so far of the last step's epoch
    epoch_losses: list[int] = field(default_factory=lambda: [0, 0], repr=False)  # [that epoch, steps in the mean]
    evaluations: int = 0
    recent_losses: list[float] = field(default_factory=lambda: [0.0, 0], repr=False)  # [sum, count] since eval.every
    finish_asked: bool = False
    steered: dict[str, Any] = field(default_factory=dict)  # the config keys that control files have changed
    # These depend on the layout, or on where the run paused.
    micro_step: int = field(default=0, compare=False)  # micro-batches done by the busiest rank
    checkpoints: int = field(default=0, compare=False)
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12], compare=False)

    @property
    def last_step(self) -> bool:
        return self.step >= self.total_steps

    @property
    def finished(self) -> bool:
        return self.last_step or self.stopped_early

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.rows, self.tokens, self.epoch, self.stage, self.files, self.places)

    def to_dict(self) -> dict[str, Any]:
        """JSON values."""
        return asdict(self) | {"last_step": self.last_step, "finished": self.finished}

    def advance(self, progress: Progress, micro_batches: int, lr: float | None = None) -> None:
        self.lr = lr
        self.end_of_epoch = progress.epoch > self.epoch
        self.epoch_step = 0 if self.end_of_epoch else self.epoch_step + 1
        self.micro_step += micro_batches
        vars(self).update(vars(progress))

    def count(self, record: Record) -> None:
        """Add a step's record to the count of skipped steps and to the mean losses."""
        self.skipped_steps += record.get("skipped", False)
        if record["epoch"] != self.epoch_losses[0]:
            self.epoch_loss, self.epoch_losses = None, [record["epoch"], 0]
        if record["loss"] is not None:
            mean, steps = self.epoch_loss or 0.0, self.epoch_losses[1] + 1
            self.epoch_loss, self.epoch_losses = mean + (record["loss"] - mean) / steps, [record["epoch"], steps]
            self.recent_losses = [self.recent_losses[0] + record["loss"], self.recent_losses[1] + 1]


@dataclass
class Requests:
    """Actions to take after this step. If any callback on any rank requests one, all ranks take it."""

    log: bool = False
    evaluate: bool = False
    save: bool = False
    stop: bool = False  # save, and pause the run
    keep: bool = False  # save, and never remove that checkpoint
    snapshot: bool = False  # save only the weights
    finish: bool = False  # end the run early, and export it

    @property
    def flags(self) -> list[bool]:
        return [getattr(self, name) for name in self.__dataclass_fields__]


class Callback:
    """Override the hooks that you need. Every rank calls every hook."""

    @property
    def name(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__name__

    def on_start(self, state: State) -> None:
        """Before the first step of this process, after `load_state_dict` if the run resumes."""

    def on_epoch_start(self, state: State) -> None:
        """Before an epoch's first step. It is not called again when a run resumes within the epoch."""

    def on_step_start(self, state: State) -> None:
        """Before a step, which `state.step` does not count yet."""

    def on_before_update(self, state: State, gradients: Mapping[str, Tensor]) -> None:
        """Read the step's gradients here. They are unclipped, DTensors if sharded, and still scaled under fp16."""

    def on_step_end(self, state: State, requests: Requests) -> None:
        """Set fields of `requests` to True to request actions. The step's metrics may still be on the device."""

    def on_epoch_end(self, state: State, requests: Requests) -> None:
        """After the records of an epoch's last step, and before its evaluation and save."""

    def add_metrics(self, state: State, record: Record) -> Mapping[str, Any] | None:
        """Extra metrics for a train or eval record. A number is averaged over ranks, and a (sum, count) is summed."""
        return None

    def on_metrics(self, state: State, record: Record) -> None:
        """Each record of metrics.jsonl in order, except `restart` and `layout`. On a GPU they arrive in groups."""

    def on_log(self, state: State, record: Record) -> None:
        """The train records that `log.every` selects, and all evaluation records."""

    def on_evaluation_batch(self, state: State, set_name: str, micro_batches: Sequence[Any]) -> None:
        """After each batch of a set, with this rank's micro-batches of it. Their number depends on the layout."""

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        """After all sets of `data.eval` are evaluated. A requested save or stop applies to this step."""

    def on_save(self, state: State, path: Place) -> None:
        """The checkpoint at `path` is complete. `state` is the saved state; training may have moved on."""

    def on_error(self, state: State, error: BaseException) -> None:
        """On each rank that fails, before `on_end`. The other ranks may be gone."""

    def on_end(self, state: State) -> None:
        """The last call, whether the run finished, paused or failed."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in a checkpoint. Rank 0's are kept. It is called at every step, so keep it cheap."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Not called if nothing was saved."""


class Callbacks:
    """Calls the built-in callbacks and then the user's. Within the loop, the user's run inside `guard`."""

    def __init__(self, built_in: Sequence[Callback], users: Sequence[Callback], state: State, world: World) -> None:
        self.members, self.state, self._world = [*built_in, *users], state, world
        self.notes: list[Record] = []  # Records to publish after the step's train record.
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        # Only overridden hooks are called, because even an empty call adds to every step.
        hooks = (*_HOOKS_IN_LOOP, "on_start", "on_end")
        self._built_in = {hook: with_hook(hook, built_in) for hook in hooks}
        self._users = {hook: with_hook(hook, users) for hook in hooks}
        self.stateful = self._built_in["state_dict"] + self._users["state_dict"]
        # A guard costs a collective, so it is used only for hooks that some rank's user callback overrides.
        overridden = world.all_reduce_max([bool(self._users[hook]) for hook in _HOOKS_IN_LOOP])
        self._guarded = {hook for hook, on_any_rank in zip(_HOOKS_IN_LOOP, overridden, strict=True) if on_any_rank}
        self.wants_epoch_ends = self.users_override("on_epoch_end")

    def users_override(self, *hooks: str) -> bool:
        """Whether a user's callback on any rank has one of these hooks."""
        return not self._guarded.isdisjoint(hooks)

    def add_metrics(self, record: Record) -> None:
        if record["kind"] not in ("train", "eval") or not self.users_override("add_metrics"):
            return
        pairs = {}
        reserved = record.keys() - _REPLACEABLE - ({"perplexity"} if record["kind"] == "train" else set())
        with self.guard():
            for member in self._users["add_metrics"]:
                for name, value in (member.add_metrics(self.state, record) or {}).items():
                    if name in reserved or name in pairs:
                        raise InputError(f"{member.name} adds the metric {name}, which the record has already")
                    total, count = value if isinstance(value, tuple | list) else (value, 1)
                    pairs[name] = float(total), float(count)
        summed = summed_over_ranks(pairs, self._world)
        record.update(strict({name: total / (count or math.nan) for name, (total, count) in summed.items()}))

    def call(self, hook: str, *arguments: Any, state: State | None = None) -> None:
        self.call_built_in(hook, *arguments, state=state)
        self.call_users(hook, *arguments, state=state)

    def call_built_in(self, hook: str, *arguments: Any, state: State | None = None) -> None:
        self._call(self._built_in[hook], hook, state or self.state, *arguments)

    def call_users(self, hook: str, *arguments: Any, state: State | None = None) -> None:
        with self._guard_for(hook):
            self._call(self._users[hook], hook, state or self.state, *arguments)

    def collect_requests(self, hook: str, *arguments: Any, earlier: Requests) -> Requests:
        self.call(hook, *arguments, requests := Requests())
        return self.combine_requests(Requests(*map(any, zip(requests.flags, earlier.flags, strict=True))))

    def combine_requests(self, requests: Requests) -> Requests:
        """Combine the requests of all ranks."""
        agreed = Requests(*map(bool, self._world.all_reduce_max(requests.flags)))
        if agreed.finish and not self.state.last_step:
            self.state.finish_asked = self.state.stopped_early = True
        return agreed

    def state_dict(self) -> dict[str, Any]:
        with self._guard_for("state_dict"):
            states = [(member.name, state) for member in self.stateful if (state := member.state_dict())]
        names = [name for name, _ in states]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two callbacks keep their state under the name {duplicates[0]}; give one another `name`")
        return dict(states)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for member in self.members:
            if member.name in saved:
                member.load_state_dict(saved[member.name])

    def _guard_for(self, hook: str) -> AbstractContextManager[None]:
        return self.guard() if hook in self._guarded else nullcontext()

    def _call(self, members: Sequence[Callback], hook: str, *arguments: Any) -> None:
        if members:
            with phase("callbacks"):
                for member in members:
                    getattr(member, hook)(*arguments)


def with_hook(hook: str, members: Sequence[Callback]) -> list[Callback]:
    default = getattr(Callback, hook)
    return [member for member in members if getattr(getattr(member, hook), "__func__", None) is not default]
