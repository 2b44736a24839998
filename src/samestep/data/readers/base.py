"""What every reader takes and gives."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samestep.data.locations import File

MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 100
TOO_LARGE = f"a record is larger than {MAX_RECORD_BYTES >> 20} MiB, the most that one may be"

#: Where the next record begins, in the reader's own terms: (byte, line) or (row, row).
Mark = tuple[int, int]


@dataclass(frozen=True)
class Reading:
    """How a source's files become tokens. With the files and the tokenizer, this is the cache's key."""

    columns: Mapping[str, str] = field(default_factory=dict)
    text_unit: str = "file"
    encoding: str | None = None
    train_on: str = "answers"
    bad_records: str = "error"
    token_dtype: str | None = None
    end_token: int | None = None
    begin_token: int | None = None  # begins a document, in a token file that holds no end token
    stream: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    pairs: bool = False  # whether each record is a preference pair


class Record(NamedTuple):
    line: int
    value: Any  # or a BadRecord, if the reader can go on after it
    mark: Mark | None = None  # None if the file cannot be entered here


@dataclass(frozen=True)
class Request:
    file: File
    reading: Reading
    note: Callable[[str], None]  # hears what was guessed or passed over
    start: Mark | None = None


Records = Iterator[Record]
