"""The arguments and results that all readers share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from samestep.data.locations import File

MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 100
TOO_LARGE = f"a record is larger than {MAX_RECORD_BYTES >> 20} MiB, the most that one may be"

#: Where a reader can resume: (byte offset, line) in a text file, or (row, row) in a table.
Mark = tuple[int, int]


@dataclass(frozen=True)
class Reading:
    """The options for turning a source's files into tokens. They are part of the cache key."""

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
    scored: bool = False  # whether a document is scored as a whole, so that no token is a target
    prompts: bool = False  # whether each record is a prompt, less its last answer
    feedback: bool = False  # whether each record is an answer with a label, or a pair that gives two of those
    tools: Sequence[Mapping[str, Any]] = ()  # the schemas that every prompt shows to the model

    @property
    def cache_key(self) -> dict[str, Any]:
        """The fields after `pairs` count only where they are set, so that older cache entries stay valid."""
        fields = list(asdict(self).items())
        newer = [name for name, _ in fields].index("pairs") + 1
        return dict(fields[:newer]) | {name: value for name, value in fields[newer:] if value}


class Record(NamedTuple):
    line: int
    value: Any  # or a BadRecord, if the reader can go on after it
    mark: Mark | None = None  # None if reading cannot resume after this record


@dataclass(frozen=True)
class Request:
    file: File
    reading: Reading
    note: Callable[[str], None]  # receives warnings about what was guessed or skipped
    start: Mark | None = None


Records = Iterator[Record]
