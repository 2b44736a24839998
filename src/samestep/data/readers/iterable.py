"""Streams the records of a Python iterable. A small file in the cache stands for it while its program runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any
from weakref import WeakValueDictionary

from samestep.data.readers.base import Record, Records, Request
from samestep.errors import InputError


@dataclass
class LiveIterable:
    """The `first` records are kept, because they are read several times before the first step."""

    first: list[Any]
    rest: Iterator[Any] | None  # None once it has been read from
    again: Iterable[Any] | None  # all the records, unless they can be read only once

    def __iter__(self) -> Iterator[Any]:
        return chain(self.first, self._after_first())

    def _after_first(self) -> Iterator[Any]:
        rest, self.rest = self.rest, None
        if rest is None and self.again is None:
            raise InputError("train_data is an iterator that has been read from; give a list or an iterable")
        yield from rest or islice(self.again or (), len(self.first), None)


#: By the path of the file that stands for each.
LIVE: WeakValueDictionary[str, LiveIterable] = WeakValueDictionary()


def read_iterable(request: Request) -> Records:
    if (iterable := LIVE.get(request.file.path)) is None:
        raise InputError(f"{request.file} stands for an iterable that was given to a Trainer; run that program again")
    return (Record(number, value) for number, value in enumerate(iterable, start=1))
