"""The callback interface, and the group that the loop talks to."""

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

#: Fields of a record that give way to a callback's metric of the same name.
_YIELDING = (MEASURED - {"tokens_per_s", "rows_per_s", "mfu"}) | BY_RANK | AVERAGES | {"tokens_seen", "skipped_steps"}

HOOKS_BEFORE_UPDATE = "on_epoch_start", "on_step_start", "on_before_update"
HOOKS_AFTER_UPDATE = "on_step_end", "add_metrics", "on_metrics", "on_log", "on_epoch_end"
_HOOKS_IN_LOOP = (*HOOKS_BEFORE_UPDATE, *HOOKS_AFTER_UPDATE, "on_evaluate", "on_save", "state_dict")


@dataclass
class State:
    """Where a run stands. The same on every rank; callbacks read it and do not write it."""

    step: int = 0  # steps done
    rows: int = 0
    tokens: int = 0
    epoch: int = 0  # whole epochs done
    stage: int = 0  # of the next step, from 0
    files: int = 0  # source files finished
    places: dict[str, Any] = field(default_factory=dict, repr=False)  # the data's own business
    total_steps: int = 0
    skipped_steps: int = 0
    best: dict[str, dict[str, Any]] = field(default_factory=dict)  # by rule of eval.best
    stopped_early: bool = False
    kept: list[int] = field(default_factory=list)  # the steps whose checkpoints stay for good
    evaluation_due: str | None = None  # "eval" or "test", until it has run to its end
    epoch_step: int = 0  # steps done in the epoch under way
    end_of_epoch: bool = False  # whether the last step ended one
    epoch_loss: float | None = None  # the mean over the last step's epoch, of the steps that have a record
    epoch_losses: list[int] = field(default_factory=lambda: [0, 0], repr=False)  # that epoch, and those steps
    evaluations: int = 0
    finish_asked: bool = False
    steered: dict[str, Any] = field(default_factory=dict)  # what control files have changed
    # These depend on the layout, or on where the run paused.
    micro_step: int = field(default=0, compare=False)  # passes done, by the busiest rank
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

    def advance(self, progress: Progress, passes: int) -> None:
        self.end_of_epoch = progress.epoch > self.epoch
        self.epoch_step = 0 if self.end_of_epoch else self.epoch_step + 1
        self.micro_step += passes
        vars(self).update(vars(progress))

    def count(self, record: Record) -> None:
        """Take in a step's record."""
        self.skipped_steps += record.get("skipped", False)
        if record["epoch"] != self.epoch_losses[0]:
            self.epoch_loss, self.epoch_losses = None, [record["epoch"], 0]
        if record["loss"] is not None:
            mean, steps = self.epoch_loss or 0.0, self.epoch_losses[1] + 1
            self.epoch_loss, self.epoch_losses = mean + (record["loss"] - mean) / steps, [record["epoch"], steps]


@dataclass
class Requests:
    """What is to happen after this step. If any callback on any rank asks, all ranks do it."""

    log: bool = False
    evaluate: bool = False
    save: bool = False
    stop: bool = False  # save, and pause the run
    keep: bool = False  # save, and never remove that checkpoint
    snapshot: bool = False  # save the weights alone
    finish: bool = False  # end the run for good, and export it

    @property
    def flags(self) -> list[bool]:
        return [getattr(self, name) for name in self.__dataclass_fields__]


class Callback:
    """Override what you need. Every rank calls every hook."""

    @property
    def name(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__name__

    def on_start(self, state: State) -> None:
        """Before the first step of this process, after `load_state_dict` if the run resumes."""

    def on_epoch_start(self, state: State) -> None:
        """Before an epoch's first step. A run that resumes within one does not hear of it again."""

    def on_step_start(self, state: State) -> None:
        """`state.step` does not count this step yet."""

    def on_before_update(self, state: State, gradients: Mapping[str, Tensor]) -> None:
        """The whole step's gradients, to read: not clipped, DTensors if sharded, and under fp16 still scaled."""

    def on_step_end(self, state: State, requests: Requests) -> None:
        """Set fields of `requests` to True to ask. The step's figures may still be on the device."""

    def on_epoch_end(self, state: State, requests: Requests) -> None:
        """After the records of an epoch's last step, and before its evaluation and save."""

    def add_metrics(self, state: State, record: Record) -> Mapping[str, Any] | None:
        """More figures for a step's or a set's record. Over the ranks, (sum, count) is added and a number averaged."""
        return None

    def on_metrics(self, state: State, record: Record) -> None:
        """Every line of metrics.jsonl but `restart` and `layout`, in order. On a GPU, steps come several at a time."""

    def on_log(self, state: State, record: Record) -> None:
        """The lines that `log.every` picks, and all evaluations."""

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        """After an evaluation of all the sets of `data.eval`. A save or a stop that is asked for is of this step."""

    def on_save(self, state: State, path: Place) -> None:
        """The checkpoint at `path` is whole. `state` is the saved one, and training may be further by now."""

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
    """The users' callbacks come after the built-in ones, and within the loop they run inside `guard`."""

    def __init__(self, built_in: Sequence[Callback], users: Sequence[Callback], state: State, world: World) -> None:
        self.members, self.state, self._world = [*built_in, *users], state, world
        self.notes: list[Record] = []  # to be published after the step's own record
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        # Most have few hooks, and a call that does nothing still costs each step.
        hooks = (*_HOOKS_IN_LOOP, "on_start", "on_end")
        self._built_in = {hook: _overriding(hook, built_in) for hook in hooks}
        self._users = {hook: _overriding(hook, users) for hook in hooks}
        self.stateful = self._built_in["state_dict"] + self._users["state_dict"]
        # A guard costs a collective, so the ranks agree whether anyone listens.
        listening = world.all_reduce_max([bool(self._users[hook]) for hook in _HOOKS_IN_LOOP])
        self._guarded = {hook for hook, anyone in zip(_HOOKS_IN_LOOP, listening, strict=True) if anyone}
        self.wants_epoch_ends = self.users_listen("on_epoch_end")

    def users_listen(self, *hooks: str) -> bool:
        """Whether a user's callback on any rank has one of these hooks."""
        return not self._guarded.isdisjoint(hooks)

    def add_metrics(self, record: Record) -> None:
        if record["kind"] not in ("train", "eval") or not self.users_listen("add_metrics"):
            return
        pairs = {}
        taken = record.keys() - _YIELDING - ({"perplexity"} if record["kind"] == "train" else set())
        with self.guard():
            for member in self._users["add_metrics"]:
                for name, value in (member.add_metrics(self.state, record) or {}).items():
                    if name in taken or name in pairs:
                        raise InputError(f"{member.name} adds the metric {name}, which the record has already")
                    above, below = value if isinstance(value, tuple | list) else (value, 1)
                    pairs[name] = float(above), float(below)
        summed = summed_over_ranks(pairs, self._world)
        record.update(strict({name: above / (below or math.nan) for name, (above, below) in summed.items()}))

    def tell(self, hook: str, *arguments: Any, state: State | None = None) -> None:
        self.tell_built_in(hook, *arguments, state=state)
        self.tell_users(hook, *arguments, state=state)

    def tell_built_in(self, hook: str, *arguments: Any, state: State | None = None) -> None:
        self._call(self._built_in[hook], hook, state or self.state, *arguments)

    def tell_users(self, hook: str, *arguments: Any, state: State | None = None) -> None:
        with self._guard_for(hook):
            self._call(self._users[hook], hook, state or self.state, *arguments)

    def ask(self, hook: str, *arguments: Any, besides: Requests) -> Requests:
        self.tell(hook, *arguments, requests := Requests())
        return self.agree(Requests(*(now or before for now, before in zip(requests.flags, besides.flags, strict=True))))

    def agree(self, requests: Requests) -> Requests:
        """What any rank has asked for."""
        agreed = Requests(*map(bool, self._world.all_reduce_max(requests.flags)))
        if agreed.finish and not self.state.last_step:
            self.state.finish_asked = self.state.stopped_early = True
        return agreed

    def state_dict(self) -> dict[str, Any]:
        with self._guard_for("state_dict"):
            states = [(member.name, state) for member in self.stateful if (state := member.state_dict())]
        names = [name for name, _ in states]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two callbacks keep their state under the name {twice[0]}; give one another `name`")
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


def _overriding(hook: str, members: Sequence[Callback]) -> list[Callback]:
    idle = getattr(Callback, hook)
    return [member for member in members if getattr(getattr(member, hook), "__func__", None) is not idle]
