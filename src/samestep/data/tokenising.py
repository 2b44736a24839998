"""From records to stores, a chunk at a time and on every core."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from samestep.data import pairs
from samestep.data.encoder import Encoder
from samestep.data.examples import BadRecord, Chat, Example, Pair, Text
from samestep.data.formats import Found, to_example
from samestep.data.locations import File
from samestep.data.readers.base import Reading, Record
from samestep.data.template import each_turn
from samestep.data.token_dataset import DatasetStats, TokenDataset

CHUNK_SIZE = 1 << 20  # characters or tokens
CHUNK_RECORDS = 2000

Chunk = list[tuple[int, Record]]  # each record with the number of its file


@dataclass(frozen=True)
class Tokeniser:
    files: Sequence[File]
    reading: Reading
    encoder: Encoder

    def __call__(self, chunk: Chunk) -> TokenDataset:
        """A pair becomes two records, and with `train_on: each_turn` a chat becomes one for each answer."""
        stats, items, origins, paired, siblings = DatasetStats(), [], [], [], list[int]()
        for file, (line, value, _) in chunk:
            try:
                if isinstance(value, BadRecord):
                    raise value
                example, shape, unused = read_as(value, self.reading)
                sides = [example.chosen, example.rejected] if isinstance(example, Pair) else [example]
                if isinstance(example, Chat) and self.reading.train_on == "each_turn":
                    sides = list(each_turn(example))
                sides, remarks = [with_template_kwargs(side, self.reading) for side in sides], Counter[str]()
                items += [self.encoder.render(side, self.reading.train_on, remarks) for side in sides]
            except BadRecord as error:
                if self.reading.bad_records != "skip":
                    raise self.files[file].bad(line, error) from None
                stats.add(DatasetStats(skipped=1, first_skipped=[(file, line, str(error))]))
            else:
                stats.shapes[shape.name] += 1
                stats.forms[_form(sides[0])] += 1
                stats.unused_columns.update(unused)
                stats.remarks.update(remarks.keys())  # once for a record, even if about both of its sides
                origins += [(file, line)] * len(sides)
                siblings += [len(items) - 1] * len(sides)
                if isinstance(example, Pair):
                    stats.remarks.update(pairs.remarks(example))
                    paired.append(example)
        encoded = self.encoder.encode(items)
        for at, pair in enumerate(paired):
            encoded[2 * at : 2 * at + 2] = pairs.aligned(pair, *encoded[2 * at : 2 * at + 2])
        store = TokenDataset.of([(each.ids, each.weights) for each in encoded], origins, stats)
        if self.reading.train_on == "each_turn":
            store.siblings = np.array(siblings, np.int64)
        if store.tokens.size:
            record = store.lengths.cumsum().searchsorted(store.tokens.argmax(), side="right")
            stats.largest_id = (int(store.tokens.max()), origins[record][0], origins[record][1])
        return store


def _form(example: Example) -> str:
    if isinstance(example, Text):
        return "completion" if example.trained_from else "text"
    return "chat" if isinstance(example, Chat) else "ids"


def with_template_kwargs(example: Example, reading: Reading) -> Example:
    """A record's own come before its source's."""
    if not isinstance(example, Chat) or not reading.chat_template_kwargs:
        return example
    return replace(example, template_kwargs={**reading.chat_template_kwargs, **example.template_kwargs})


def read_as(record: Any, reading: Reading) -> Found:
    return to_example(record, reading.columns, pairs.SHAPES if reading.pairs else ())


def in_chunks(records: Iterable[tuple[int, Record]], most_records: int, most_size: int) -> Iterator[Chunk]:
    """Where a chunk ends depends on the records alone."""
    chunk: Chunk = []
    size = 0
    for item in records:
        chunk.append(item)
        values = item[1].value.values() if isinstance(item[1].value, dict) else [item[1].value]
        size += sum(len(value) for value in values if isinstance(value, str | list | np.ndarray))
        if size >= most_size or len(chunk) >= most_records:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def on_every_core(work: Callable[[Chunk], TokenDataset], chunks: Iterator[Chunk]) -> Generator[TokenDataset]:
    """In order, with a bounded number under way.

    Processes, because templates are Python. They are forked, which hands them the tokenizer without
    a second import of torch. Where forking is unsafe, the tokenizer's own threads have to do.
    """
    first = list(islice(chunks, 2))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    cores = len(os.sched_getaffinity(0)) if can_fork else 1
    if cores == 1 or len(first) < 2:
        yield from map(work, chain(first, chunks))
        return
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _become_worker, (work, os.getpid()))
    try:
        under_way: deque[Future[TokenDataset]] = deque()
        for chunk in chain(first, chunks):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about threads, whose locks workers never take
                under_way.append(pool.submit(_work, chunk))
            if len(under_way) > 2 * cores:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


_assigned: list[Any] = []  # in a worker, its work


def _work(chunk: Chunk) -> TokenDataset:
    return _assigned[0](chunk)


def _become_worker(work: Callable[[Chunk], TokenDataset], parent: int) -> None:
    def exit_with_parent() -> None:  # an orphan would keep the cache's lock, which it inherited
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    _assigned.append(work)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
