"""Finding the records in a source's files that a dataset's examples were made from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from samestep.data.checked_array import Array
from samestep.data.locations import File
from samestep.data.readers import read_records
from samestep.data.readers.base import Reading, Record, Request
from samestep.data.token_dataset import TokenDataset
from samestep.data.tokenizing import Chunk
from samestep.errors import InputError


@dataclass(frozen=True)
class Origins:
    """A dataset stores each entry's file and line, but a JSON array may have many records on one line."""

    files: Sequence[File]
    reading: Reading
    origins: Array  # (entries, 2), in ascending order
    #: How many entries each record has become. If that varies, None, and `encode` is run again to tell.
    per_record: int | None
    encode: Callable[[Chunk], TokenDataset]

    @classmethod
    def of(cls, dataset: TokenDataset, reading: Reading, encode: Callable[[Chunk], TokenDataset]) -> "Origins":
        varies = dataset.stats.skipped or reading.train_on == "each_turn" or reading.feedback
        return cls(dataset.files, reading, dataset.origins, None if varies else 1 + dataset.pairs, encode)

    def records(self, entries: Iterable[int]) -> Iterator[tuple[File, Record]]:
        """The records of these entries in file order, each only once."""
        origins = self.origins[:]
        keys = origins[:, 0] << 40 | origins[:, 1]
        for number, group in groupby(sorted(set(entries)), lambda entry: int(origins[entry, 0])):
            file, waiting = self.files[number], list(group)[::-1]
            if not file.has_columns:
                raise InputError(f"{file} has no records with a prompt and an answer, which scores need")
            line = position = -1  # of the first entry that the next record on this line has become
            with closing(read_records(Request(file, self.reading, lambda note: None))) as records:
                for record in (record for record in records if record.line == origins[waiting[-1], 1]):
                    if record.line != line:
                        line, position = record.line, int(np.searchsorted(keys, keys[waiting[-1]]))
                    position += self.per_record or len(self.encode([(number, record)]).lengths)
                    if waiting[-1] < position:
                        yield file, record
                    while waiting and waiting[-1] < position:
                        waiting.pop()
                    if not waiting:
                        break
            if waiting:
                raise InputError(f"{file} has changed since the data was prepared; run the command again")
