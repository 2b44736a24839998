"""The data of a run with a user's parts: their datasets, or the config's files. Both give (batch, rows) passes."""

import copy
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from samestep.config import Config, Duration
from samestep.data.items import Dealt, ItemLoader, Items
from samestep.data.loader import Loader
from samestep.data.nested import from_documents, tokens_in
from samestep.distributed import World
from samestep.engine.own_step import Passes
from samestep.errors import InputError
from samestep.metrics import summed_over_ranks
from samestep.modalities.base import TRAIN_SAMPLE
from samestep.modalities.datasets import Datasets
from samestep.modalities.text import held_out
from samestep.schedule import EpochInfo, Ramp, Timeline
from samestep.types import Progress, StepData

_TOKENS_PER_PASS = 2048
_NO_TOKENS = "train_data's tokens are not known beforehand, so give lengths in steps, rows or epochs"


@dataclass(frozen=True)
class ItemCourse:
    """See `modalities.base.Course`."""

    config: Config
    items: Items
    origin: Progress
    length: Duration | None = None  # in place of the config's

    def until(self, length: Duration) -> "ItemCourse":
        if self.items.once:
            raise InputError("train_data can be read only once, so the run's length cannot change")
        if length.unit == "epochs" and self._size is None:
            raise InputError("train_data's size is not known, so give train.length in steps or rows")
        return replace(self, length=length)

    @cached_property
    def timeline(self) -> Timeline:
        train, size, ramp = self.config.train, self._size, None
        if train.length == "auto" and size is None:
            raise InputError("train_data is an iterable, which may be endless; set train.length, like 500 or 2 epochs")
        length = Duration.parse("1 epoch") if train.length == "auto" else train.length
        if train.batch_ramp:
            amount, unit = train.batch_ramp.length.amount, train.batch_ramp.length.unit
            if unit == "percent":
                amount, unit = length.amount * amount / 100, length.unit
            if unit == "tokens":
                raise InputError(_NO_TOKENS)
            ramp = Ramp(
                train.batch_ramp.start, math.ceil(amount * (size or 1 if unit == "epochs" else 1)), unit == "steps"
            )
        course = EpochInfo(size, _no_tokens, whole_epochs=size is not None)
        return Timeline(self.length or length, train.batch_size, course, self.origin, ramp)

    @property
    def _size(self) -> int | None:
        train, schedule = self.config.train, self.config.schedule
        lengths = train.length, train.batch_ramp and train.batch_ramp.length
        units = [getattr(each, "unit", None) for each in (*lengths, *dict(schedule).values())]
        if self.items.size is None and ("epochs" in units or hasattr(self.items.dataset, "__len__")):
            return self.items.counted
        return self.items.size


def _no_tokens(position: int, tokens: int) -> int:
    raise InputError(_NO_TOKENS)


class Feeds:
    """See `modalities.whole_rig.Feeding`."""

    def __init__(
        self, inputs: Datasets, train: Items | None, sets: dict[str, Items], collate: Callable[..., Any], world: World
    ) -> None:
        self._inputs, self._config, self._train, self._sets, self._world = inputs, inputs.config, train, sets, world
        layout = self._config.layout
        self._rows = None if layout.micro_batch_rows == "auto" else layout.micro_batch_rows
        self._items = ItemLoader(collate, world.rank, world.size, self._rows, layout.loader_workers, self._config.seed)

    def training(self, course: Any, start: Progress) -> Generator[StepData]:
        if self._train is None:
            with closing(self._documents.training(course, start)) as steps:
                for data in steps:
                    yield replace(data, batches=_passes(data))
            return
        _ = self._first_items
        tokens = start.tokens
        with closing(self._items.training(self._train, course.timeline, start, self._config.data.shuffle)) as dealt:
            for step in dealt:
                assert step.progress is not None
                own = {"tokens": (sum(tokens_in(batch) for batch, _ in step.passes), 0)}
                tokens += (seen := int(summed_over_ranks(own, self._world)["tokens"][0]))
                passes = step.passes + [None] * (step.most_passes - len(step.passes))
                yield StepData(passes, replace(step.progress, tokens=tokens), {"rows": step.rows, "tokens": seen})

    def held_out(self, split: str) -> Iterator[tuple[str, Generator[Passes]]]:
        settings, size = self._config.eval, self._config.train.batch_size
        if split == "train" and self._train is not None:
            # A copy, since a collate may change its items.
            items = Items(self._train.name, copy.deepcopy(self._first_items)) if self._first_items else self._train
            yield TRAIN_SAMPLE, _groups(self._items.evaluation(items, settings.train_rows, size))
        elif split == "eval" and self._sets:
            for name, items in self._sets.items():
                yield name, _groups(self._items.evaluation(items, settings.max_rows, size))
        else:
            sets, max_rows = held_out(self._inputs, split)
            for name, rows in sets.items():
                yield name, (list(filter(None, _passes(data))) for data in self._documents.evaluation(rows, max_rows))

    @cached_property
    def _first_items(self) -> list[Any]:
        """An iterable's sample, drawn before training: reading it again meanwhile could disturb its epoch."""
        train, rows = self._train, self._config.eval.train_rows
        return train.first(rows, self._config.seed) if train and rows and not train.indexed else []

    @cached_property
    def _documents(self) -> Loader:
        asked, longest = self._config.layout.micro_batch_tokens, self._inputs.longest_row
        tokens = asked if asked != "auto" else self._rows * longest if self._rows else _TOKENS_PER_PASS
        return Loader(self._world, "padded", max(longest, tokens))


def _groups(steps: Generator[Dealt]) -> Generator[Passes]:
    with closing(steps):
        yield from (step.passes for step in steps)


def _passes(data: StepData) -> list[Any]:
    return [None if batch.fillers else (from_documents(batch), len(batch.lengths)) for batch in data.batches]
