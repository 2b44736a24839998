"""A source that is too large to prepare first.

It is read in blocks of records. Each block is tokenised, packed and shuffled by itself, and the
files come in a new order in each epoch. Row n is still a function of n alone, and every rank reads
all of it. A checkpoint keeps the cursor of the current block, only to save reading up to there.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count as count_from
from itertools import islice
from typing import Any

import numpy as np

from samestep.data.locations import TOKEN_KINDS
from samestep.data.permutation import permute
from samestep.data.readers import read_records
from samestep.data.readers.base import Mark, Record, Request
from samestep.data.rows import RowRules, Rows
from samestep.data.token_dataset import DatasetStats, Document, TokenDataset
from samestep.data.tokenising import Chunk, Tokeniser, in_chunks
from samestep.errors import InputError, first_line
from samestep.schedule import derive_seed

log = logging.getLogger(__name__)

_BLOCK_SIZE = 1 << 24  # characters or tokens at which a block ends, if its count of records has not ended it


@dataclass(frozen=True)
class _Cursor:
    """Where a block begins."""

    row: int = 0
    epoch: int = 0
    file: int = 0  # in this epoch's order
    record: int = 0  # in that file
    mark: Mark | None = None
    carried: list[Any] = field(default_factory=list)  # the [ids, weights] that did not fill a last row


@dataclass(frozen=True)
class _Block:
    start: _Cursor
    end: _Cursor
    rows: Rows
    order: np.ndarray


class Stream:
    """`inspect` sees each new block, to check it and to say what it lost."""

    size: int | None = None

    def __init__(
        self,
        name: str,
        tokeniser: Tokeniser,
        rules: RowRules,
        block_records: int,
        seed: int | None,
        inspect: Callable[[Rows], None],
    ) -> None:
        """No `seed` means no shuffling."""
        self.name, self._tokeniser, self._block_records = name, tokeniser, block_records
        self._seed, self._inspect = seed, inspect
        files = tokeniser.files
        if in_place := [file for file in files if file.kind in TOKEN_KINDS]:
            raise InputError(f"{in_place[0]} is read in place, so it needs no data.stream")
        first = self._store(next(self._chunks(_Cursor(), in_order=True), []), [])
        self._rules = replace(rules, packing=rules.packing_of(first))
        self.rows = Rows(first, self._rules)
        self.rows.longest_row = self.rows.longest_document = rules.seq_len  # later blocks may reach it
        try:
            sizes = [file.info()["size"] for file in files]
        except OSError as error:
            raise InputError(f"cannot read the files of {name}: {first_line(error)}") from None
        # Options that a run does not use are left out, so that adding one changes no stored run's fingerprint.
        options = filter(None, [files[-1].max_records, dict(tokeniser.reading.chat_template_kwargs)])
        identity = repr([sizes, tokeniser.encoder.fingerprint, self._rules, block_records, seed, *options]).encode()
        weights = b"" if first.weights is None else first.weights.tobytes()
        self.fingerprint = hashlib.sha256(identity + first.tokens.tobytes() + weights).hexdigest()
        self._start = self._end = _Cursor()  # of the current block
        self._block: _Block | None = None
        self._reader = ThreadPoolExecutor(1, "samestep-stream")

    def take(self, first: int, count: int, label: int) -> list[list[Document]]:
        """Each call goes on where the last one ended."""
        if self._block is None:
            self._blocks = self._read_blocks(self._start)
            self._coming: Future[_Block] = self._reader.submit(next, self._blocks)
        rows = []
        for row in range(first, first + count):
            while self._block is None or row >= self._block.end.row:
                self._block, self._coming = self._coming.result(), self._reader.submit(next, self._blocks)
                self._start, self._end = self._block.start, self._block.end
                self._inspect(self._block.rows)
            rows.append(self._block.rows.documents(int(self._block.order[row - self._block.start.row]), label))
        return rows

    def tokens(self, first: int, count: int) -> int:
        if self._rules.packing != "concat":
            raise InputError(f"{self.name} is a stream of uneven rows, so give lengths in steps or rows, not tokens")
        return count * self._rules.seq_len

    def done(self, taken: int) -> tuple[int, int]:
        at = self._end if taken >= self._end.row else self._start
        return at.epoch, at.epoch * len(self._tokeniser.files) + at.file

    def cursor(self) -> Any:
        return {"start": vars(self._start), "end": vars(replace(self._end, carried=[]))}

    def seek(self, cursor: Any) -> None:
        self._start, self._end = _Cursor(**cursor["start"]), _Cursor(**cursor["end"])
        if self._start.record and self._start.mark is None:
            file = self._tokeniser.files[self._file_order(self._start.epoch)[self._start.file]]
            log.info(f"{file} cannot be entered midway, so its first {self._start.record:,} records are read again")

    def in_file_order(self) -> Iterator[Rows]:
        for chunk in self._chunks(_Cursor(), in_order=True):
            yield Rows(self._store(chunk, []), self._rules)

    def _file_order(self, epoch: int) -> list[int]:
        numbers = np.arange(len(self._tokeniser.files))
        if self._seed is not None:
            numbers = permute(numbers, len(numbers), derive_seed(self._seed, "files", epoch))
        return numbers.tolist()

    def _chunks(self, start: _Cursor, in_order: bool = False) -> Iterator[Chunk]:
        """The rest of an epoch."""
        files, reading = self._tokeniser.files, self._tokeniser.reading

        def records() -> Iterator[tuple[int, Record]]:
            mark, passed = start.mark, 0 if start.mark else start.record
            for number in (range(len(files)) if in_order else self._file_order(start.epoch))[start.file :]:
                request = Request(files[number], reading, lambda note, at=number: self._notes.append((at, note)), mark)  # type: ignore[misc]
                yield from ((number, record) for record in islice(read_records(request), passed, None))
                mark, passed = None, 0

        self._notes: list[tuple[int, str]] = []
        return in_chunks(records(), self._block_records, _BLOCK_SIZE)

    def _store(self, chunk: Chunk, carried: list[Any]) -> TokenDataset:
        new = self._tokeniser(chunk)
        new.stats.add(DatasetStats(notes=list(dict.fromkeys(self._notes))))
        self._notes.clear()
        if carried:
            parts = [(np.array(ids), np.array(weights)) for ids, weights in carried] + [(new.tokens, new.weights)]
            lengths = np.append([len(ids) for ids, _ in carried], new.lengths).astype(np.int64)
            origins = np.concatenate([np.zeros((len(carried), 2), np.int64), new.origins])
            new = replace(TokenDataset.of(parts, origins, new.stats), lengths=lengths)
        new.files = self._tokeniser.files
        return new

    def _read_blocks(self, at: _Cursor) -> Iterator[_Block]:
        for epoch in count_from(at.epoch):
            places = {number: place for place, number in enumerate(self._file_order(epoch))}
            barren = not at.file and not at.record
            chunks = self._chunks(at)
            chunk = next(chunks, None)
            while chunk is not None:
                following = next(chunks, None)
                rows = Rows(self._store(chunk, at.carried), self._rules)
                barren &= rows.counts.examples <= len(at.carried)
                size, carried = len(rows), []
                if rows.packing == "concat" and rows.counts.tokens % rows.seq_len:  # keep every row full
                    size -= 1
                    carried = [[part.tolist() for part in d.read()] for d in rows.documents(size) if d.length > 1]
                end = _Cursor(at.row + size, epoch + 1, carried=carried)
                if following is not None:
                    number, last = chunk[-1]
                    if following[0][0] != number:
                        end = replace(end, epoch=epoch, file=places[number] + 1)
                    else:
                        read = sum(other == number for other, _ in chunk) + at.record * (places[number] == at.file)
                        end = replace(end, epoch=epoch, file=places[number], record=read, mark=last.mark)
                order = np.arange(size)
                if self._seed is not None:
                    order = permute(order, size, derive_seed(self._seed, "block", at.row))
                yield _Block(at, end, rows, order)
                at, chunk = end, following
            if barren:
                raise InputError(f"{self.name}: no record of the stream has a token to train on")
