"""A user's dataset as steps. A row is one item, and which items a step has does not depend on the layout.

The global random generators are seeded before each item is read, so that an augmentation depends only on the seed,
the epoch and the item's index.
"""

import copy
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from samestep.config import Config, Duration, Length
from samestep.data.custom_batch import CustomBatch
from samestep.data.iterable_reader import IterableReader, content_digest, read_epoch
from samestep.data.loader import CollateJob
from samestep.data.permutation import permute
from samestep.data.randomness import preserved_rng, seed_item
from samestep.data.steps import StepRows, evaluation_indices
from samestep.errors import InputError
from samestep.schedule import EpochInfo, Ramp, Timeline, derive_seed
from samestep.types import Progress

log = logging.getLogger(__name__)

_FINGERPRINTED_ITEMS = 16
_NO_TOKENS = "train_data's tokens are not known beforehand, so give lengths in steps, rows or epochs"


class Item(NamedTuple):
    """The index of a map-style dataset's item, or an iterable's item itself."""

    value: Any
    epoch: int = 0
    length: int = 0  # `split_by_rows` reads these two
    kind: int = 0


class ItemDataset:
    """A user's dataset. It is map-style if it can be indexed and has a length, and otherwise iterable."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset, self._was_read = name, dataset, False
        sized = hasattr(dataset, "__len__")
        self.is_map_style = sized and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        is_readable = self.is_map_style or hasattr(dataset, "__iter__")
        if not is_readable or isinstance(dataset, DataLoader | str | bytes | Mapping):
            raise InputError(
                f"{name} should be a dataset of single items, with __len__ and __getitem__ or with __iter__, "
                f"and is a {type(dataset).__name__}"
            )
        self.is_iterator = isinstance(dataset, Iterator) and not self.is_map_style
        self.size: int | None = len(dataset) if self.is_map_style else None
        if self.size == 0:
            raise InputError(f"{name} is empty")

    @cached_property
    def counted_size(self) -> int:
        """The size of an iterable, which a length in epochs needs."""
        if hasattr(self.dataset, "__len__"):
            return len(self.dataset)
        if self.is_iterator:
            raise InputError(f"{self.name} can be read only once, so give train.length in steps or rows")
        log.info(f"Reading {self.name} once to count it, since a length is given in epochs")
        with preserved_rng():
            return sum(1 for _ in self.read_epoch(0, seed=0))

    def first(self, count: int, seed: int) -> list[Any]:
        with preserved_rng():
            return list(itertools.islice(self.read_epoch(0, seed), count))

    def fingerprint(self, seed: int) -> str:
        """The size, and a hash of a few items unless they differ between two reads. Reading all could take hours."""

        def sample_digest() -> str:
            if self.size is None:
                items = [] if self.is_iterator else self.first(_FINGERPRINTED_ITEMS, seed)
            else:
                indices = range(0, self.size, self.size // _FINGERPRINTED_ITEMS + 1)
                with preserved_rng():
                    seed_item(seed, "fingerprint")
                    items = [self.dataset[index] for index in indices]
            return content_digest(items)

        digest = sample_digest()
        return f"{self.size} {digest if digest == sample_digest() else ''}"

    def begin_reading(self) -> None:
        if self.is_iterator and self._was_read:
            raise InputError(f"{self.name} is an iterator that has been read from; give a list or an iterable")
        self._was_read = True

    def read_epoch(self, epoch: int, seed: int) -> Iterator[Any]:
        """The items of an iterable."""
        return read_epoch(self.name, self.dataset, epoch, seed)

    def evaluation_rows(self, max_rows: int | None, seed: int) -> Iterator[list[Item]]:
        """Every item once. With `max_rows`, the same sample each time, or the first items of an iterable."""
        if self.size is None:
            return ([Item(item)] for item in itertools.islice(self.read_epoch(0, seed), max_rows))
        return ([Item(index)] for index in evaluation_indices(self.size, max_rows).tolist())


@dataclass(frozen=True)
class ItemCollator:
    items: ItemDataset
    collate: Callable[[list[Any]], Any]
    seed: int

    def __call__(self, job: CollateJob) -> CustomBatch:
        items = list(map(self._read, job.documents))
        seed_item(self.seed, "collate", job.step, *job.place)
        return CustomBatch.of(self.collate(items), len(items))

    def _read(self, item: Item) -> Any:
        if not self.items.is_map_style:
            # A collate function may pop keys, and the step is collated again if memory runs out.
            return copy.copy(item.value) if isinstance(item.value, dict | list) else item.value
        seed_item(self.seed, item.epoch, item.value)
        return self.items.dataset[item.value]


@dataclass(frozen=True)
class ItemSampler:
    """Decides which items each step has, as `data.sampler.Sampler` does for the config's files."""

    config: Config
    items: ItemDataset
    origin: Progress  # see Timeline
    length: Length | None = None  # in place of the config's

    def until(self, length: Length) -> "ItemSampler":
        if self.items.is_iterator:
            raise InputError("train_data can be read only once, so the run's length cannot change")
        if any(each.unit == "epochs" for each in length.alternatives) and self._size is None:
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
                (run,) = length.alternatives
                amount, unit = run.amount * amount / 100, run.unit
            if unit == "tokens":
                raise InputError(_NO_TOKENS)
            ramp_length = math.ceil(amount * (size or 1 if unit == "epochs" else 1))
            ramp = Ramp(train.batch_ramp.start, ramp_length, unit == "steps")
        epochs = EpochInfo(size, _no_tokens, whole_epochs=size is not None)
        epochs = epochs.without_short_step(train.batch_size) if train.drop_last else epochs
        return Timeline.of(self.length or length, train.batch_size, epochs, self.origin, ramp)

    def steps(self, start: Progress) -> Iterator[StepRows]:
        """The loader adds each step's tokens, beginning at those of `start`."""
        steps = self._iterated(start) if self.items.size is None else self._indexed(self.items.size, start)
        for items, progress in steps:
            yield StepRows([[item] for item in items], replace(progress, tokens=start.tokens), {"rows": len(items)})

    def _indexed(self, size: int, progress: Progress) -> Iterator[tuple[list[Item], Progress]]:
        epoch_rows = self.timeline.epoch_rows
        while progress.step < self.timeline.total_steps:
            count, (epoch, first) = self.timeline.next_rows(progress), divmod(progress.rows, epoch_rows)
            indices = np.arange(first, first + count)
            if self.config.data.shuffle:
                indices = permute(indices, size, derive_seed(self.config.seed, "items", epoch))
            progress = Progress(progress.step + 1, progress.rows + count, epoch=(progress.rows + count) // epoch_rows)
            yield [Item(index, epoch) for index in indices.tolist()], progress

    def _iterated(self, progress: Progress) -> Iterator[tuple[list[Item], Progress]]:
        reader = IterableReader(
            self.items.name, self.items.dataset, self.config.seed, progress, self.timeline.epoch_info
        )
        while progress.step < self.timeline.total_steps:
            items = reader.take(self.timeline.next_rows(progress))
            progress = reader.progress(progress.step + 1)
            yield list(map(Item, items)), progress

    @property
    def _size(self) -> int | None:
        train, schedule = self.config.train, self.config.schedule
        lengths = *getattr(train.length, "alternatives", ()), train.batch_ramp and train.batch_ramp.length
        units = [getattr(length, "unit", None) for length in (*lengths, *dict(schedule).values())]
        if self.items.size is None and ("epochs" in units or hasattr(self.items.dataset, "__len__")):
            return self.items.counted_size
        return self.items.size


def _no_tokens(position: int, tokens: int) -> int:
    raise InputError(_NO_TOKENS)
