"""JSON Lines, a JSON array, or concatenated JSON records. The content decides which, not the file's suffix."""

import json
import re
from itertools import islice
from typing import Any, TextIO

from samestep.data.examples import BadRecord
from samestep.data.locations import File, begins_with
from samestep.data.readers.base import MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE, Record, Records, Request
from samestep.data.readers.lines import Lines, check, find_encoding, open_lines

_SPACE = re.compile(r"[ \t\r\n]*")
_READ_CHARACTERS = 1 << 20
_TOO_DEEP = f"the record is nested more than {MAX_NESTING} deep"
_decode = json.JSONDecoder().raw_decode


def read_json(request: Request) -> Records:
    encoding = find_encoding(request)
    with open_lines(request, encoding) as lines:
        head = lines.as_text().read(1 << 16).lstrip()
    with open_lines(request, encoding) as lines:
        # A multi-line record has its opening brace alone on the first line, or its keys on the following lines.
        first, second, *_ = [*islice(filter(str.strip, head.split("\n")), 2), "", ""]
        is_multiline = first.strip() == "{" or (second[:1] in (" ", "\t", '"') and first.rstrip()[-1:] in ",[{")
        beginning = begins_with(head.encode(errors="replace"))
        if head.startswith("[") or is_multiline:
            yield from _StreamingParser(lines.as_text(), request.file, beginning).records()
        else:
            lines.jump(request.start)
            yield from _read_lines(lines, "" if request.start else beginning)


def _read_lines(lines: Lines, beginning: str) -> Records:
    """Read JSON Lines. If the first record is not JSON, its error shows the file's `beginning`."""
    for line in lines:
        if text := line.strip():
            try:
                value, end = _decode(text)
                more = f"not valid JSON: more follows the record at column {end + 1}{beginning}"
                value = BadRecord(more) if end < len(text) else _validated(value, text)
            except (ValueError, RecursionError) as error:
                value = check(text) or BadRecord(_cause(error) + beginning)
            beginning = ""
            yield Record(lines.number, value, lines.mark)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number is too long"


def _validated(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            children = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for items in children for child in items if isinstance(child, dict | list)]
        if level:
            return BadRecord(_TOO_DEEP)
    return check(text) or value


class _StreamingParser:
    """Parses one record at a time from a sliding window, so that memory does not depend on the file's size."""

    def __init__(self, stream: TextIO, file: File, beginning: str) -> None:
        self._stream, self._file, self._beginning = stream, file, beginning
        self._text, self._position, self._line = "", 0, 1

    def records(self) -> Records:
        in_array = self._consume("[")
        while self._peek() and not (in_array and self._peek() == "]"):
            yield Record(self._line, self._value())
            self._beginning = ""
            if in_array and not self._consume(","):
                break
        if in_array and (not self._consume("]") or self._peek()):
            raise self._file.bad(self._line, "not valid JSON: expected a comma, or one closing ] at the file's end")

    def _read_more(self) -> bool:
        more = self._stream.read(max(_READ_CHARACTERS, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line, self._position = self._line + self._text.count("\n", self._position, to), to

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _consume(self, character: str) -> bool:
        matches = self._peek() == character
        self._position += matches
        return matches

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._position > MAX_RECORD_BYTES:
                    raise self._file.bad(self._line, TOO_LARGE) from None
                if not (cut_off and self._read_more()):
                    self._advance(error.pos)
                    raise self._file.bad(self._line, _cause(error) + self._beginning) from None
            except (ValueError, RecursionError) as error:
                raise self._file.bad(self._line, _cause(error)) from None
            else:
                text = self._text[self._position : end]  # the window doubles, so it may have overshot the limit
                value = BadRecord(TOO_LARGE) if len(text) > MAX_RECORD_BYTES else _validated(value, text)
                self._advance(end)
                return value
