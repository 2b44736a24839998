"""Reading files as records with line numbers. A new file type is one reader and one entry in _READERS."""

import zlib
from collections.abc import Callable, Generator
from itertools import islice

from samestep.data.locations import ITERABLE_KIND
from samestep.data.readers.base import Record, Records, Request
from samestep.data.readers.binary import read_arrow, read_parquet, read_tensors
from samestep.data.readers.iterable import read_iterable
from samestep.data.readers.json_text import read_json
from samestep.data.readers.plain_text import read_text
from samestep.data.readers.tables import read_table
from samestep.errors import InputError, first_line

_READERS: dict[str, Callable[[Request], Records]] = {
    ".txt": read_text,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    ".pt": read_tensors,
    ITERABLE_KIND: read_iterable,
}


def read_records(request: Request) -> Generator[Record]:
    file = request.file
    try:
        records = _READERS[file.kind](request)
        if file.max_records is not None:  # the count begins at the file's start, so reading cannot resume midway
            records = (record._replace(mark=None) for record in islice(records, file.max_records))
        yield from records
    except (OSError, EOFError, ValueError, zlib.error) as error:  # pyarrow's errors are among these
        advice = "" if isinstance(error, OSError) else file.beginning()
        raise InputError(f"cannot read {file}: {first_line(error)}{advice}") from None
