"""Streams a source that is too large to tokenize before the run.

It is read in blocks of records. Each block is tokenized, packed and shuffled by itself, and the files are reordered in
each epoch. Row n still depends on n alone, and every rank reads every block. A checkpoint stores the position of the
current block, so that a resumed run need not read everything before it.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count as count_from
from itertools import cycle, islice
from typing import Any

import numpy as np

from samestep.data.locations import TOKEN_KINDS
from samestep.data.permutation import permute
from samestep.data.readers import read_records
from samestep.data.readers.base import Mark, Record, Request
from samestep.data.rows import RowRules, Rows
from samestep.data.snapshot import file_info
from samestep.data.token_dataset import DatasetStats, Document, TokenDataset
from samestep.data.tokenizing import Chunk, RecordTokenizer, in_chunks
from samestep.errors import InputError
from samestep.schedule import derive_seed

log = logging.getLogger(__name__)

_BLOCK_SIZE = 1 << 24  # a block ends at this many characters or tokens, even if it has fewer records than asked
_WATCHED_FILES_PER_STEP = 8


@dataclass(frozen=True)
class _Cursor:
    """Where a block begins."""

    row: int = 0
    epoch: int = 0
    file: int = 0  # in this epoch's order
    record: int = 0  # in that file
    mark: Mark | None = None
    carried: list[Any] = field(default_factory=list)  # [ids, weights] left over from the previous block's last row


@dataclass(frozen=True)
class _Block:
    start: _Cursor
    end: _Cursor
    rows: Rows
    order: np.ndarray


class Stream:
    """`inspect` is called with each new block, to validate it and to report dropped records."""

    size: int | None = None

    def __init__(
        self,
        name: str,
        tokenizer: RecordTokenizer,
        rules: RowRules,
        block_records: int,
        seed: int | None,
        inspect: Callable[[Rows], None],
    ) -> None:
        """No `seed` means no shuffling."""
        self.name, self._tokenizer, self._block_records = name, tokenizer, block_records
        self._seed, self._inspect = seed, inspect
        files = tokenizer.files
        if token_files := [file for file in files if file.kind in TOKEN_KINDS]:
            raise InputError(f"{token_files[0]} is read in place, so it needs no data.stream")
        self._infos = [file_info(file) for file in files]
        first = self._tokenize(next(self._chunks(_Cursor(), in_order=True), []), [])
        self._rules = replace(rules, packing=rules.packing_of(first))
        self.rows = Rows(first, self._rules)
        self.rows.longest_document = rules.seq_len  # later blocks may reach it
        self.rows.longest_row = rules.seq_len * (2 if first.pairs else 1)
        sizes = [info["size"] for info in self._infos]
        # Options that a run does not use are left out, so that adding one changes no stored run's fingerprint.
        options = filter(None, [files[-1].max_records, dict(tokenizer.reading.chat_template_kwargs)])
        identity = repr([sizes, tokenizer.encoder.fingerprint, self._rules, block_records, seed, *options]).encode()
        weights = b"" if first.weights is None else first.weights[:].tobytes()
        self.fingerprint = hashlib.sha256(
            identity + b"".join([first.tokens.tobytes(), weights, *first.annotations])
        ).hexdigest()
        self._start = self._end = _Cursor()  # of the current block
        self._block: _Block | None = None
        self._watched = cycle(number for number, file in enumerate(files) if not file.is_remote)
        self._reader = ThreadPoolExecutor(1, "samestep-stream")

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        """Calls must ask for consecutive rows."""
        if self._block is None:
            self._blocks = self._read_blocks(self._start)
            self._next_block: Future[_Block] = self._reader.submit(next, self._blocks)
        # Blocks are checked as they are read. This stops the run sooner, before it saves what could not be resumed.
        for number in islice(self._watched, min(_WATCHED_FILES_PER_STEP, len(self._tokenizer.files))):
            self._check_unchanged(number)
        rows = []
        for row in range(first, first + count):
            while self._block is None or row >= self._block.end.row:
                self._block, self._next_block = self._next_block.result(), self._reader.submit(next, self._blocks)
                self._start, self._end = self._block.start, self._block.end
                self._inspect(self._block.rows)
            rows.append(self._block.rows.documents(int(self._block.order[row - self._block.start.row]), label))
        return rows

    def tokens(self, first: int, count: int) -> int:
        if self._rules.packing != "concat":
            raise InputError(f"{self.name} is a stream of uneven rows, so give lengths in steps or rows, not tokens")
        return count * self._rules.seq_len

    def done(self, taken: int) -> tuple[int, int]:
        cursor = self._end if taken >= self._end.row else self._start
        return cursor.epoch, cursor.epoch * len(self._tokenizer.files) + cursor.file

    def cursor(self) -> Any:
        return {"start": vars(self._start), "end": vars(replace(self._end, carried=[]))}

    def seek(self, cursor: Any) -> None:
        self._start, self._end = _Cursor(**cursor["start"]), _Cursor(**cursor["end"])
        if self._start.record and self._start.mark is None:
            file = self._tokenizer.files[self._file_order(self._start.epoch)[self._start.file]]
            log.info(f"{file} cannot be entered midway, so its first {self._start.record:,} records are read again")

    def in_file_order(self) -> Iterator[Rows]:
        for chunk in self._chunks(_Cursor(), in_order=True):
            yield Rows(self._tokenize(chunk, []), self._rules)

    def _check_unchanged(self, number: int) -> None:
        if file_info(file := self._tokenizer.files[number], refresh=True) != self._infos[number]:
            raise InputError(f"{file} has changed during the run, which streams it; put it back as it was") from None

    def _file_order(self, epoch: int) -> list[int]:
        numbers = np.arange(len(self._tokenizer.files))
        if self._seed is not None:
            numbers = permute(numbers, len(numbers), derive_seed(self._seed, "files", epoch))
        return numbers.tolist()

    def _chunks(self, start: _Cursor, in_order: bool = False) -> Iterator[Chunk]:
        """The records from `start` to the end of its epoch."""
        files, reading = self._tokenizer.files, self._tokenizer.reading

        def note(file: int, text: str) -> None:
            self._notes.append((file, text))

        def records() -> Iterator[tuple[int, Record]]:
            mark, skip = start.mark, 0 if start.mark else start.record
            for number in (range(len(files)) if in_order else self._file_order(start.epoch))[start.file :]:
                request = Request(files[number], reading, partial(note, number), mark)
                self._check_unchanged(number)
                try:
                    yield from ((number, record) for record in islice(read_records(request), skip, None))
                except InputError:
                    self._check_unchanged(number)
                    raise
                self._check_unchanged(number)
                mark, skip = None, 0

        self._notes: list[tuple[int, str]] = []
        return in_chunks(records(), self._block_records, _BLOCK_SIZE)

    def _tokenize(self, chunk: Chunk, carried: list[Any]) -> TokenDataset:
        for number, _ in chunk[-1:]:  # the earlier files were checked when they had been read to the end
            self._check_unchanged(number)
        dataset = self._tokenizer(chunk)
        dataset.stats.add(DatasetStats(notes=list(dict.fromkeys(self._notes))))
        self._notes.clear()
        if carried:
            ids, weights = zip(*carried, strict=True)
            own_weights = np.ones(len(dataset.tokens)) if dataset.weights is None else dataset.weights[:]
            dataset.tokens = np.concatenate([*ids, dataset.tokens], dtype=np.int32)
            dataset.weights = np.concatenate([*weights, own_weights], dtype=np.float32)
            dataset.lengths = np.append([*map(len, ids)], dataset.lengths[:]).astype(np.int64)
            dataset.origins = np.concatenate([np.zeros((len(carried), 2), np.int64), dataset.origins[:]])
        dataset.files = self._tokenizer.files
        return dataset

    def _read_blocks(self, cursor: _Cursor) -> Iterator[_Block]:
        for epoch in count_from(cursor.epoch):
            positions = {number: position for position, number in enumerate(self._file_order(epoch))}
            is_empty = not cursor.file and not cursor.record
            chunks = self._chunks(cursor)
            chunk = next(chunks, None)
            while chunk is not None:
                following = next(chunks, None)
                rows = Rows(self._tokenize(chunk, cursor.carried), self._rules)
                is_empty &= rows.counts.examples <= len(cursor.carried)
                size, carried = len(rows), []
                if rows.packing == "concat" and rows.counts.tokens % rows.seq_len:  # keep every row full
                    size -= 1
                    carried = [[part.tolist() for part in d.read()] for d in rows.documents(size) if d.length > 1]
                end = _Cursor(cursor.row + size, epoch + 1, carried=carried)
                if following is not None:
                    number, last = chunk[-1]
                    if following[0][0] != number:
                        end = replace(end, epoch=epoch, file=positions[number] + 1)
                    else:
                        earlier = cursor.record if positions[number] == cursor.file else 0
                        read = earlier + sum(other == number for other, _ in chunk)
                        end = replace(end, epoch=epoch, file=positions[number], record=read, mark=last.mark)
                order = np.arange(size)
                if self._seed is not None:
                    order = permute(order, size, derive_seed(self._seed, "block", cursor.row))
                yield _Block(cursor, end, rows, order)
                cursor, chunk = end, following
            if is_empty:
                raise InputError(f"{self.name}: no record of the stream has a token to train on")
