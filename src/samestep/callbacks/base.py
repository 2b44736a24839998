"""The callback interface, and the group that the loop talks to."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.mesh import World
from samestep.types import Progress, Record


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

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.rows, self.tokens, self.epoch, self.stage, self.files, self.places)

    def move_to(self, progress: Progress) -> None:
        vars(self).update(vars(progress))


@dataclass
class Requests:
    """What is to happen after this step. If any callback on any rank asks, all ranks do it."""

    log: bool = False
    evaluate: bool = False
    save: bool = False
    stop: bool = False  # save, and pause the run


class Callback:
    """Override what you need. Every rank calls every hook."""

    @property
    def name(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__name__

    def on_start(self, state: State) -> None:
        """Before the first step of this process, after `load_state_dict` if the run resumes."""

    def on_step_end(self, state: State, requests: Requests) -> None:
        """Set fields of `requests` to True to ask. The step's figures may still be on the device."""

    def on_metrics(self, state: State, record: Record) -> None:
        """Every line of metrics.jsonl, in order. On a GPU, steps arrive several at a time."""

    def on_log(self, state: State, record: Record) -> None:
        """The lines that `log.every` picks, and all evaluations."""

    def on_save(self, state: State, path: Path) -> None:
        """The checkpoint at `path` is whole."""

    def on_end(self, state: State) -> None:
        """The last call, whether the run finished, paused or failed."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in a checkpoint. Rank 0's are kept."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Not called if nothing was saved."""


class Callbacks:
    def __init__(self, members: Sequence[Callback], state: State, world: World) -> None:
        self.members, self._state, self._world = list(members), state, world

    def tell(self, hook: str, *arguments: Any) -> None:
        for member in self.members:
            getattr(member, hook)(self._state, *arguments)

    def ask(self) -> Requests:
        requests = Requests()
        self.tell("on_step_end", requests)
        return Requests(*map(bool, self._world.largest(astuple(requests))))

    def state_dict(self) -> dict[str, Any]:
        states = [(member.name, state) for member in self.members if (state := member.state_dict())]
        names = [name for name, _ in states]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two callbacks keep their state under the name {twice[0]}; give one another `name`")
        return dict(states)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for member in self.members:
            if member.name in saved:
                member.load_state_dict(saved[member.name])
