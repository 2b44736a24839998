"""Parquet, Arrow and PyTorch files. Their records are numbered by row."""

import json
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.readers.base import MAX_RECORD_BYTES, TOO_LARGE, Record, Records, Request
from samestep.errors import InputError

_BATCH_ROWS, _BATCH_BYTES = 1024, 16 << 20
_LONGEST_LIST = 1 << 20  # longer tensors of ids stay arrays, because a Python list takes 40 bytes per id
_TEXT_KEYS = ("content", "value", "text", "prompt", "completion", "output", "response")
_PART_KEYS = {"type", "text", "role", "from"}  # of a content's part, or of a message
_MAX_MEDIA_BYTES = 512 << 20  # of the images and audio in one row. That is over 4 hours of 16 kHz WAV
_TOO_MUCH_MEDIA = f"a row holds more than {_MAX_MEDIA_BYTES >> 20} MiB of media, the most that one may"
_NESTED = r"struct<|arrow\.json"


def read_parquet(request: Request) -> Records:
    import pyarrow.parquet

    with request.file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        row, start = 0, request.start[0] if request.start else 0
        has_media = any(map(_is_media, table.schema_arrow))
        most_bytes, too_large = (_MAX_MEDIA_BYTES, _TOO_MUCH_MEDIA) if has_media else (4 * MAX_RECORD_BYTES, TOO_LARGE)
        for group in range(table.num_row_groups):
            metadata = table.metadata.row_group(group)
            end, row_bytes = row + metadata.num_rows, metadata.total_byte_size // max(1, metadata.num_rows)
            if end > start and row_bytes > most_bytes:  # refuse it before it is decompressed
                raise request.file.bad(row + 1, f"in this row group, {too_large}")
            if end > start:
                batch_rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))
                yield from _records(request, table.iter_batches(batch_rows, [group], use_threads=False), row, start)
            row = end


def read_arrow(request: Request) -> Records:
    import pyarrow

    with request.file.open() as stream:
        indexed = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if indexed:
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        yield from (record._replace(mark=None) for record in _records(request, batches, 0, 0))


def _to_json_value(value: Any, kind: Any, name: str) -> Any:
    """Convert a cell of the Arrow type `kind` to the value that a JSON Lines file would give."""
    import pyarrow

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":  # what `datasets` picks for values of mixed types
        decoded = json.loads(value)
        # `datasets` stores a string that is valid JSON, such as the answer 42, without quotes.
        return value if name in _TEXT_KEYS and not _is_message_content(decoded) else decoded
    if pyarrow.types.is_struct(kind):  # a struct has null for every key that only other rows have
        return {key: _to_json_value(item, kind.field(key).type, key) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_to_json_value(item, kind.value_type, "") for item in value]
    return value


def _is_message_content(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(part, dict) and part.keys() & _PART_KEYS for part in value)
    return value is None or isinstance(value, str)


def _records(request: Request, batches: Iterable[Any], row: int, start: int) -> Records:
    for batch in batches:
        nested = {column.name: column.type for column in batch.schema if re.search(_NESTED, str(column.type))}
        if any("arguments: struct<" in str(column.type) for column in batch.schema):
            request.note("a table gives a tool argument one type in all rows, so 1 may have become 1.0")
        skipped = max(0, start - row)
        for number, value in enumerate(_python_rows(batch.slice(skipped)), start=row + skipped + 1):
            try:
                if not isinstance(value, BadRecord):
                    value |= {name: _to_json_value(value[name], kind, name) for name, kind in nested.items()}
            except (ValueError, RecursionError):
                value = BadRecord("a cell of the type Json does not hold valid JSON")
            yield Record(number, value, (number, number))
        row += len(batch)


def _python_rows(batch: Any) -> Iterator[Any]:
    """Convert a batch to dicts a bounded slice at a time, because Python objects are several times larger."""
    if len(batch) > 1 and (len(batch) > _BATCH_ROWS or batch.nbytes > _BATCH_BYTES):
        yield from _python_rows(batch.slice(0, len(batch) // 2))
        yield from _python_rows(batch.slice(len(batch) // 2))
    elif len(batch) == 1 and sum(_cell_bytes(cell) for cell in batch.columns if not _is_media(cell)) > MAX_RECORD_BYTES:
        yield BadRecord(TOO_LARGE)
    elif len(batch) == 1 and sum(map(_cell_bytes, batch.columns)) > _MAX_MEDIA_BYTES:
        yield BadRecord(_TOO_MUCH_MEDIA)
    else:
        yield from batch.to_pylist()


def _is_media(column: Any) -> bool:
    return "binary" in str(column.type)


def _cell_bytes(cell: Any) -> int:
    # The size of a dictionary-encoded slice would include the whole dictionary.
    return (cell.dictionary_decode() if hasattr(cell, "dictionary") else cell).nbytes


def read_tensors(request: Request) -> Records:
    """Read a 1-D tensor of ids, a 2-D tensor with a document per row, a list of either or of dicts, or columns."""
    import torch

    try:
        with request.file.open() as stream:
            content = torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, KeyError, IndexError):
        problem = "is damaged, or holds more than tensors, lists and dicts"
        raise InputError(f"{request.file} {problem}{request.file.beginning()}") from None

    def to_python(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        is_long_ids = value.ndim == 1 and len(value) > _LONGEST_LIST and not value.is_floating_point()
        return value.numpy() if is_long_ids else value.tolist()

    def rows(value: Any) -> Any:
        if not isinstance(value, list | tuple) and not (isinstance(value, torch.Tensor) and value.ndim):
            raise InputError(f"{request.file} should hold token ids, and holds a {type(value).__name__}")
        return [value] if len(value) and isinstance(to_python(value[0]), int) else value

    if isinstance(content, dict):
        columns = [rows(column) for column in content.values()]
        items = (dict(zip(content, values, strict=True)) for values in zip(*columns, strict=True))
    else:
        items = (item if isinstance(item, dict) else {"input_ids": item} for item in rows(content))
    for number, item in enumerate(items, start=1):
        yield Record(number, {name: to_python(value) for name, value in item.items()})
