"""Reading a user's iterable epoch after epoch, and finding a checkpoint's place in it again.

An iterable with `state_dict` and `load_state_dict` is put back at that place. Any other is read up to it.
"""

import base64
import copy
import hashlib
import io
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from samestep.data.randomness import seed_item
from samestep.errors import InputError, first_line
from samestep.schedule import EpochInfo
from samestep.types import Progress

log = logging.getLogger(__name__)

_END = object()


def read_epoch(name: str, dataset: Any, epoch: int, seed: int, first: int = 0) -> Iterator[Any]:
    """`first` is the index of the item with which the dataset is about to begin."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    seed_item(seed, epoch, -1)
    items = iter(dataset)
    for index in itertools.count(first):
        seed_item(seed, epoch, index)
        if (item := next(items, _END)) is _END:
            if index == 0:
                raise InputError(f"{name} " + ("has run out before the run's end" if epoch else "is empty"))
            return
        yield item


class IterableReader:
    """It is always one item ahead, so that a step knows whether it has ended an epoch."""

    def __init__(self, name: str, dataset: Any, seed: int, start: Progress, epochs: EpochInfo) -> None:
        self._name, self._dataset, self._seed, self._epochs = name, dataset, seed, epochs
        self._rows, self._epoch, self._epoch_began = start.rows, start.epoch, start.places.get("epoch_began", 0)
        self._has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._source = dataset  # what this epoch is read from: the dataset, or a restored copy of it
        self._items: Iterator[Any] | None = None  # None between epochs
        self._read, self._ahead = 0, _END  # the number of this epoch's items before the one that is read ahead
        self._bookmark: dict[str, Any] | None = None  # the dataset's state, and which item has to follow it
        bookmark = start.places.get("bookmark") if self._has_state else None
        if not (bookmark and self._restore(bookmark)) and (done := self._rows - self._epoch_began):
            self._begin_epoch()
            while self._read < done and self._ahead is not _END:
                self._advance()
            if bookmark and content_digest(self._ahead) != bookmark["next"]:
                log.warning(f"{name} does not give the same items as before the checkpoint")
        self._end_epoch_if_due()

    def take(self, count: int) -> list[Any]:
        items = []
        for left in reversed(range(count)):
            if self._items is None:
                self._begin_epoch()
            items.append(self._ahead)
            self._rows += 1
            state = None if left else self._saved_state()
            self._advance()
            if not left:
                place = {"epoch": self._epoch, "read": self._read}
                self._bookmark = {"state": state, "next": content_digest(self._ahead), **place} if state else None
            self._end_epoch_if_due()
        return items

    def progress(self, step: int) -> Progress:
        places = {"epoch_began": self._epoch_began} | ({"bookmark": self._bookmark} if self._bookmark else {})
        return Progress(step, self._rows, epoch=self._epoch, places=places)

    def _begin_epoch(self) -> None:
        self._items = read_epoch(self._name, self._dataset, self._epoch, self._seed)
        self._source, self._read, self._ahead = self._dataset, 0, next(self._items)

    def _advance(self) -> None:
        assert self._items is not None
        self._read, self._ahead = self._read + 1, next(self._items, _END)
        rows, dropped = self._epochs.epoch_rows, self._epochs.dropped_rows
        if rows is not None and (self._ahead is _END) != (self._read == rows + dropped):
            raise InputError(f"{self._name} should give {rows + dropped} items in each epoch, and does not")

    def _end_epoch_if_due(self) -> None:
        rows = self._epochs.epoch_rows
        if self._items is not None and (self._ahead is _END or (rows is not None and self._read >= rows)):
            self._drain()
            self._epoch, self._epoch_began = self._epoch + 1, self._rows

    def _drain(self) -> None:
        """Read what `train.drop_last` leaves out, since an iterable may start afresh only after its last item."""
        while self._ahead is not _END:
            self._advance()
        self._items = None

    def _saved_state(self) -> str | None:
        """As text for a checkpoint's metadata. JSON alone would lose the tuples and tensors of a random generator."""
        if not self._has_state:
            return None
        try:
            torch.save(self._source.state_dict(), buffer := io.BytesIO())
        except Exception as error:  # whatever the user's method, or pickling its result, raises
            log.warning(f"{self._name}'s state_dict cannot be saved, so resuming reads it again: {first_line(error)}")
            self._has_state = False
            return None
        return base64.b64encode(buffer.getvalue()).decode()

    def _restore(self, bookmark: Mapping[str, Any]) -> bool:
        """Whether the state has led to the expected item. That of `datasets`, for one, lacks the shuffle buffer."""
        dataset, datasets = self._dataset, sys.modules.get("datasets")
        if datasets and isinstance(dataset, datasets.IterableDataset):
            dataset = copy.deepcopy(dataset)  # it keeps a loaded state, and would apply it in a later run too
        before = copy.deepcopy(dataset.state_dict())
        try:
            dataset.load_state_dict(torch.load(io.BytesIO(base64.b64decode(bookmark["state"])), weights_only=True))
            items = read_epoch(self._name, dataset, bookmark["epoch"], self._seed, bookmark["read"])
            ahead = next(items, _END)
            problem = None if content_digest(ahead) == bookmark["next"] else "leads to another item than before"
        except Exception as error:  # the user's code again, or a type that is not safe to load
            problem = f"cannot be loaded ({first_line(error)})"
        if problem:
            log.info(f"Reading {self._name} up to the checkpoint, because its state_dict {problem}")
            dataset.load_state_dict(before)
            return False
        self._source, self._items, self._read, self._ahead = dataset, items, bookmark["read"], ahead
        if bookmark["epoch"] < self._epoch:
            self._drain()
        return True


def content_digest(value: Any) -> str:
    return "end" if value is _END else hashlib.sha256(b"".join(_content_bytes(value))).hexdigest()


def _content_bytes(value: Any) -> Iterator[bytes]:
    """The numbers and text in an item. Other objects are skipped, since their repr may hold an address."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            yield value.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _content_bytes(part)
