"""What a run trains: a config's language model (`modalities.text`), or a user's parts (`modalities.custom`)."""

from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, Duration
from samestep.distributed import World
from samestep.errors import InputError
from samestep.metrics import MetricSums, strict
from samestep.optim.optimizer import Optimizer
from samestep.schedule import Timeline
from samestep.types import Progress, Record, StepData

TRAIN_SAMPLE = "train_sample"


class Course(Protocol):
    """The run's data, laid out in steps."""

    @property
    def timeline(self) -> Timeline: ...

    def until(self, length: Duration) -> Self:
        """The same, with another end."""


class Rig(Protocol):
    """The model on the job's devices. Every rank makes every call."""

    precision: str

    def metadata(self) -> dict[str, Any]:
        """For a checkpoint."""

    def tensors(self) -> dict[str, Tensor]:
        """The weights, under their names in a checkpoint."""

    def optimizer(self) -> Optimizer: ...

    def steps(self, course: Any, start: Progress) -> Generator[StepData]: ...

    def train(self, data: StepData, optimizer: Optimizer, step: int, lr: float) -> MetricSums: ...

    def flops(self, tokens: int, targets: int, pairs: int) -> float: ...

    def evaluate(self, split: str, between: Callable[[], None]) -> Iterator[tuple[str, dict[str, float]]]:
        """Each set of "eval" or "test", or the sample of "train". `between` is called before each group of passes."""

    def samples(self, between: Callable[[], None]) -> list[str]:
        """For `eval.prompts`."""


class Subject(Protocol):
    config: Config
    #: The user's own module, which is to have the run's weights afterwards.
    module: Any

    def prepare(self, *, training: bool) -> list[str]:
        """Check what can be checked without weights or other ranks. Returns the names of the evaluation's sets."""

    @property
    def tokenizer(self) -> Any | None: ...

    def fingerprints(self) -> dict[str, str]:
        """Of what the config only points to."""

    def save_files(self, folder: Path) -> None:
        """What an export needs beside the weights."""

    def course(self, origin: Progress) -> Course: ...

    def assemble(self, world: World, checkpoint: Checkpoint | None, *, training: bool) -> Rig:
        """With the weights of `checkpoint`, or else the initial ones."""


def check_names(config: Config, sets: Sequence[str]) -> None:
    if config.eval.train_rows and TRAIN_SAMPLE in sets:
        raise InputError(f"eval.train_rows makes a set called {TRAIN_SAMPLE}; give yours another name")


def evaluation(rig: Rig, config: Config, split: str, step: int, between: Callable[[], None]) -> list[Record]:
    """The records of "eval" or "test"."""
    sets = dict(rig.evaluate(split, between))
    if split == "eval" and config.eval.train_rows:
        ((_, seen),) = rig.evaluate("train", between)
        sets = {name: values | {"gap": values["loss"] - seen["loss"]} for name, values in sets.items()}
        sets[TRAIN_SAMPLE] = seen
    records = [strict({"kind": "eval", "step": step, "set": name, **values}) for name, values in sets.items()]
    if split == "eval" and config.eval.prompts:
        pairs = zip(config.eval.prompts, rig.samples(between), strict=True)
        records += [{"kind": "sample", "step": step, "prompt": prompt, "text": text} for prompt, text in pairs]
    return records
