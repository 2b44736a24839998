"""CSV and TSV files, with the delimiter and header row detected. Cells are never converted from text."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.formats import column_key, has_known_format
from samestep.data.readers.base import MAX_RECORD_BYTES, TOO_LARGE, Record, Records, Request
from samestep.data.readers.lines import check, find_encoding, open_lines
from samestep.errors import brief

_SAMPLE_LINES, _SAMPLE_BYTES = 200, 16 << 20
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    spaced: bool  # a space follows each delimiter
    header: list[str]
    header_end: int  # the header's last line
    titles: list[str]

    def parse(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True)


def read_table(request: Request) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    encoding = find_encoding(request)
    with open_lines(request, encoding) as lines:
        sample = []
        for text in islice(lines, _SAMPLE_LINES):
            sample.append(text)
            if lines.offset > _SAMPLE_BYTES:
                break
    delimiters = "\t,;|" if request.file.kind == ".tsv" else ",;\t|"
    dialects = [scored for delimiter in delimiters for scored in _candidate_dialects(sample, delimiter, request)]
    if not dialects:
        return
    _, dialect = max(dialects, key=lambda scored: scored[0])
    names = [column_key(name) for name in dialect.header if name.strip()]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise request.file.bad(dialect.header_end, f"two columns are called {duplicates[0]}")
    if dialect.titles:
        request.note(f"the header is on line {dialect.header_end}; skipped above it: {brief(dialect.titles[0])}")

    with open_lines(request, encoding) as lines:
        rest = iter(lines)
        for _ in islice(rest, dialect.header_end):
            pass
        lines.jump(request.start)

        def within_limit(text: str) -> str:  # a row with quoted cells may span any number of lines
            if lines.offset - row_offset > MAX_RECORD_BYTES:
                raise request.file.bad(line, f"{TOO_LARGE}; is a closing quote missing?")
            return text

        rows = dialect.parse(map(within_limit, rest))
        while True:
            line, row_offset = lines.number + 1, lines.offset
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                cause = f"its quotes do not pair up ({error}); a quote inside a quoted cell must be doubled"
                if lines.number > line:  # an open quote has consumed an unknown number of rows
                    raise request.file.bad(line, cause) from None
                yield Record(line, BadRecord(cause), lines.mark)
            else:
                if dialect.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    request.note(f"a quote on line {line} opens a cell that takes in the lines up to {lines.number}")
                if any(cell.strip() for cell in cells):
                    yield Record(line, _record(cells, dialect), lines.mark)


def _candidate_dialects(
    sample: list[str], delimiter: str, request: Request
) -> Iterator[tuple[tuple[float, ...], _Dialect]]:
    """Yield a score and a dialect for each possible header row. A row with known column names scores highest."""
    reader = csv.reader(sample, delimiter=delimiter)
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):
        rows.extend((reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells))
    for index, (end, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
        spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        header = [cell.strip().strip('"') if spaced else cell for cell in cells]
        below = [len(other) == len(cells) for _, other in rows[index + 1 :]]
        consistency = round(sum(below) / len(below), 1) if below else 1.0
        known = has_known_format(header, request.reading.columns) or _names_audio(header, request)
        named = sum(bool(cell.strip()) for cell in cells)
        above = rows[index - 1] if index else (0, [])
        if named > 1 and above[0] == end - 1 and sum(bool(cell.strip()) for cell in above[1]) >= named:
            continue  # a row right below one as wide is data, even if a cell of it reads "text"
        titles = [delimiter.join(title) for _, title in rows[:index] if not title[0].startswith("sep=")]
        score = (known, named > 1, -index, consistency) if known else (known, named * consistency, -index, 0)
        yield score, _Dialect(delimiter, spaced, header, end, titles)


def _names_audio(header: list[str], request: Request) -> bool:
    return column_key(request.reading.columns.get("audio", "audio")) in map(column_key, header)


def _record(cells: list[str], dialect: _Dialect) -> dict[str, str] | BadRecord:
    header = dialect.header
    if any(cell.strip() for cell in cells[len(header) :]) or any(name.strip() for name in header[len(cells) :]):
        advice = f"a cell that contains {dialect.delimiter!r} must be quoted"
        return BadRecord(f"it has {len(cells)} cells and the header has {len(header)}; {advice}")
    if cells == header:
        return BadRecord("it repeats the header")
    return check("".join(cells)) or {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
