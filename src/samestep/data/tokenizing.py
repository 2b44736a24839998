"""Encodes records in chunks, on every core."""

import json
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
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from samestep.data import pairs, scored
from samestep.data.encoder import Encoder
from samestep.data.examples import Annotated, BadRecord, Chat, Example, Pair, Text, Tokens
from samestep.data.formats import ParsedRecord, to_example
from samestep.data.locations import File
from samestep.data.prompt_records import encode_prompt_record, prompt_dataset
from samestep.data.prompts import formats_for, hold_back, in_form, with_template_kwargs
from samestep.data.readers.base import Reading, Record
from samestep.data.template import each_turn
from samestep.data.token_dataset import DatasetStats, TokenDataset
from samestep.errors import RunError

CHUNK_SIZE = 1 << 20  # characters or tokens
CHUNK_RECORDS = 2000

Chunk = list[tuple[int, Record]]  # each record with the number of its file
T = TypeVar("T")


def map_records(
    encode: Callable[[Any, File, DatasetStats], Sequence[T]], chunk: Chunk, files: Sequence[File], reading: Reading
) -> tuple[list[T], list[tuple[int, int]], DatasetStats]:
    """Apply `encode` to each record, and follow `data.bad_records` when it raises `BadRecord`.

    A record may give several results. Returns all of them, the file number and line of each, and the statistics.
    """
    results, origins, stats = list[T](), list[tuple[int, int]](), DatasetStats()
    for file, (line, value, _) in chunk:
        try:
            if isinstance(value, BadRecord):
                raise value
            results += encode(value, files[file], stats)
        except BadRecord as error:
            if reading.bad_records != "skip":
                raise files[file].bad(line, error) from None
            stats.add(DatasetStats(skipped=1, first_skipped=[(file, line, str(error))]))
        origins += [(file, line)] * (len(results) - len(origins))
    return results, origins, stats


@dataclass(frozen=True)
class RecordTokenizer:
    files: Sequence[File]
    reading: Reading
    encoder: Encoder

    def __call__(self, chunk: Chunk) -> TokenDataset:
        """A pair becomes two records, and with `train_on: each_turn` a chat becomes one record per answer."""
        if self.reading.prompts:
            return prompt_dataset(*map_records(self._prompt, chunk, self.files, self.reading), self.reading)
        reading, chunk_pairs, group_sizes = self.reading, dict[int, Pair](), list[int]()
        annotations: list[bytes] = []

        def render(record: Any, file: File, stats: DatasetStats) -> list[Any]:
            example, record_format, unused = read_as(record, reading)
            example, values = (example.example, example.values) if isinstance(example, Annotated) else (example, None)
            sides: list[Any] = [example.chosen, example.rejected] if isinstance(example, Pair) else [example]
            if isinstance(example, Chat) and reading.train_on == "each_turn":
                sides = list(each_turn(example))
            sides, remarks = [with_template_kwargs(side, reading) for side in sides], Counter[str]()
            rendered = [self.encoder.render(side, reading.train_on, remarks) for side in sides]
            stats.shapes[record_format.name] += 1
            stats.forms[_form(sides[0])] += 1
            stats.unused_columns.update(unused)
            stats.remarks.update(remarks.keys())  # once per record, even if a remark concerns both sides
            if reading.feedback and isinstance(example, Pair):
                annotations.extend(json.dumps({"label": label}).encode() for label in (True, False))
            elif values is not None:
                annotations.extend([json.dumps(values).encode()] * len(sides))
            if isinstance(example, Pair):
                stats.remarks.update(pairs.remarks(example))
                chunk_pairs[len(group_sizes)] = example
            group_sizes.append(len(sides))
            return rendered

        rendered, origins, stats = map_records(render, chunk, self.files, reading)
        encoded = self.encoder.encode(rendered)
        ends = np.cumsum(group_sizes, dtype=np.int64)
        for group, pair in () if reading.scored else chunk_pairs.items():
            sides = slice(ends[group] - 2, ends[group])
            encoded[sides] = pairs.aligned(pair, *encoded[sides])
        dataset = TokenDataset.of(encoded, origins, stats)
        dataset.pairs, dataset.scored, dataset.annotations = reading.pairs, reading.scored, annotations
        if reading.train_on == "each_turn" or reading.feedback:
            dataset.siblings = np.repeat(ends - 1, group_sizes)
        return dataset

    def _prompt(self, record: Any, file: File, stats: DatasetStats) -> list[tuple[Tokens, bytes]]:
        example, record_format, _ = read_as(record, self.reading)
        prompt = hold_back(example, self.encoder.tokenizer, needs_answer=False).prompt
        encoded = encode_prompt_record(self.encoder.encode_prompt(in_form(prompt, "chats", self.reading)), record)
        stats.shapes[record_format.name] += 1
        stats.forms[_form(prompt)] += 1
        return [encoded]


def _form(example: Example) -> str:
    if isinstance(example, Text):
        return "completion" if example.trained_from else "text"
    return "chat" if isinstance(example, Chat) else "ids"


def read_as(record: Any, reading: Reading) -> ParsedRecord:
    if reading.prompts or reading.feedback:
        return to_example(record, reading.columns, formats_for(reading))
    if reading.scored:
        return to_example(record, reading.columns, scored.PAIR_FORMATS if reading.pairs else scored.FORMATS)
    return to_example(record, reading.columns, pairs.FORMATS if reading.pairs else ())


def in_chunks(records: Iterable[tuple[int, Record]], max_records: int, max_size: int) -> Iterator[Chunk]:
    """Group records into chunks. A stream's row order depends on where chunks end, so this rule must not change."""
    chunk: Chunk = []
    size = 0
    for file, record in records:
        chunk.append((file, record))
        values = record.value.values() if isinstance(record.value, dict) else [record.value]
        size += sum(len(value) for value in values if isinstance(value, str | list | np.ndarray))
        if size >= max_size or len(chunk) >= max_records:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def on_every_core(encode: Callable[[Chunk], TokenDataset], chunks: Iterator[Chunk]) -> Generator[TokenDataset]:
    """Map `encode` over `chunks` in order, with a bounded number of chunks in flight.

    The workers are processes, because chat templates run in Python. They are forked, so that they inherit the
    tokenizer and need not import torch again. Where forking is unsafe, only the tokenizer's own threads are used.
    """
    first = list(islice(chunks, 2))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    cores = len(os.sched_getaffinity(0)) if can_fork else 1
    if cores == 1 or len(first) < 2:
        yield from map(encode, chain(first, chunks))
        return
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _init_worker, (encode, os.getpid()))
    try:
        in_flight: deque[Future[TokenDataset]] = deque()
        for chunk in chain(first, chunks):
            # Python warns about forking a process that has threads, but the workers never take those threads' locks.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                in_flight.append(pool.submit(_encode_in_worker, chunk))
            if len(in_flight) > 2 * cores:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            "a process that prepares the data was killed, perhaps for lack of memory; nothing was cached. "
            "Run again, or on fewer cores (taskset limits them)"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_worker_function: list[Any] = []  # inherited through the fork, since it cannot be pickled


def _encode_in_worker(chunk: Chunk) -> TokenDataset:
    return _worker_function[0](chunk)


def _init_worker(encode: Callable[[Chunk], TokenDataset], parent: int) -> None:
    def exit_with_parent() -> None:  # an orphan would keep the cache's lock, which it inherited
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    _worker_function.append(encode)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's thread pool does not survive the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
