"""A text file: one document, or one per paragraph or line."""

from collections.abc import Iterator

from samestep.data.examples import BadRecord
from samestep.data.readers.base import Record, Records, Request
from samestep.data.readers.lines import check, find_encoding, open_lines

# One core tokenizes a document, so a very long file is split to use them all.
_LONGEST_DOCUMENT = 4_000_000


def read_text(request: Request) -> Records:
    unit = request.reading.text_unit
    with open_lines(request, find_encoding(request)) as lines:
        lines.jump(request.start)
        pending: list[str] = []
        first = size = 0
        problem: Record | None = None
        line = "\n"

        def document() -> Record:
            nonlocal pending, size, problem
            text = "".join(pending) if unit == "file" else "".join(pending).removesuffix("\n")
            record = problem or Record(first, {"text": text})
            pending, size, problem = [], 0, None
            return record._replace(mark=lines.mark if line.endswith("\n") else None)

        for line in (piece for full_line in lines for piece in _split_long_line(full_line)):
            blank = not line.strip()
            if unit == "file" or not blank:
                first, size = first if pending else lines.number, size + len(line)
                pending.append(line)
                bad = BadRecord("it holds a NUL, so it is not text") if "\0" in line else check(line)
                if bad and not problem:
                    problem = Record(lines.number, bad)
            if size > _LONGEST_DOCUMENT:
                request.note(f"split at white space into documents of about {_LONGEST_DOCUMENT:,} characters")
                yield document()
            elif pending and (unit == "line" or (unit == "paragraph" and blank)):
                yield document()
        if pending:
            yield document()


def _split_long_line(line: str) -> Iterator[str]:
    """Split a very long line at spaces. Some corpora are a single line."""
    start = 0
    while len(line) > start + _LONGEST_DOCUMENT and (end := line.find(" ", start + _LONGEST_DOCUMENT + 1)) > 0:
        yield line[start:end]
        start = end
    yield line[start:]
