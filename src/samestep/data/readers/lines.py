"""A text file's lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import chardet

from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.data.readers.base import MAX_RECORD_BYTES, TOO_LARGE, Mark, Request

_BLOCK_BYTES = 1 << 20
_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5hkscs"),
]
_UNDECODED = re.compile("[\udc80-\udcff]")  # what the surrogateescape handler makes of a stray byte


class Lines:
    """Lines end in \\n. A stray byte is kept as a surrogate, for `check` to find in the record that has it."""

    def __init__(self, request: Request, stream: Any, seekable: bool) -> None:
        self._file, self._stream, self._seekable = request.file, stream, seekable
        self.number = self.offset = 0  # of the last line read, and of the byte after it

    def __iter__(self) -> Iterator[str]:
        while content := self._stream.readline(MAX_RECORD_BYTES + 1):
            self.number, self.offset = self.number + 1, self.offset + len(content)
            if len(content) > MAX_RECORD_BYTES:
                raise self._file.bad(self.number, TOO_LARGE)
            line = content.decode("utf-8", "surrogateescape").removeprefix("\ufeff")  # joined files have several
            yield line.rstrip("\r\n") + "\n" if line.endswith("\r\n") else line

    @property
    def mark(self) -> Mark | None:
        return (self.offset, self.number) if self._seekable else None

    def jump(self, mark: Mark | None) -> None:
        if mark is not None:
            self.offset, self.number = mark
            self._stream.seek(self.offset)

    def as_text(self) -> io.TextIOWrapper:
        """For a reader that does not go by lines."""
        return io.TextIOWrapper(self._stream, "utf-8-sig", "surrogateescape")


def check(text: str) -> BadRecord | None:
    if not text.isascii() and (stray := _UNDECODED.search(text)):
        byte = ord(stray[0]) - 0xDC00
        return BadRecord(f"the byte 0x{byte:02X} is not UTF-8; mend it, or name the file's encoding in data.encoding")
    return None


@contextmanager
def open_lines(request: Request, encoding: str) -> Iterator[Lines]:
    with _unpacked(request.file) as (stream, seekable):
        head = stream.peek(_BLOCK_BYTES)
        request.file.refuse_stand_in(head)
        if encoding != "utf-8" or (b"\r" in head and b"\n" not in head):
            stream, seekable = io.BufferedReader(_AsUtf8(io.TextIOWrapper(stream, encoding), request.file)), False
        yield Lines(request, stream, seekable)


def find_encoding(request: Request) -> str:
    if request.reading.encoding:
        return codecs.lookup(request.reading.encoding).name
    sample = _sample(request)
    found = chardet.detect(sample, max_bytes=2 * _BLOCK_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    if encoding.startswith(("utf-16", "utf-32")):
        return encoding
    if encoding.startswith("utf-8") or _is_damaged_utf8(sample):
        return "utf-8"
    request.note(f"not UTF-8, and read as {encoding}; if that is wrong, set data.encoding")
    return encoding


def _sample(request: Request) -> bytes:
    """The first block, and the first that has more than ASCII. A stream is too large to search for one."""
    with _unpacked(request.file) as (stream, _):
        first = stream.read(_BLOCK_BYTES)
        if not first.isascii() or request.reading.stream:
            return first
        return first + next(
            (block for block in iter(lambda: stream.read(_BLOCK_BYTES), b"") if not block.isascii()), b""
        )


def _is_damaged_utf8(sample: bytes) -> bool:
    """A code page would garble all its other characters, where `check` names the line. 0xFF is seldom a letter."""
    text = sample.replace(b"\xff\xfe", b"").replace(b"\xff", b"").decode("utf-8", "surrogateescape")
    return 2 * len(_UNDECODED.findall(text)) <= len(text) - len(text.encode("ascii", "ignore"))


@contextmanager
def _unpacked(file: File) -> Iterator[tuple[Any, bool]]:
    """The content, and whether it can be entered anywhere."""
    with ExitStack() as stack:
        raw: Any = stack.enter_context(file.open())
        stream = io.BufferedReader(_Raw(raw), _BLOCK_BYTES)
        magic = stream.peek(4)[:4]
        if magic[:2] == b"\x1f\x8b":
            yield io.BufferedReader(_Raw(gzip.GzipFile(fileobj=stream)), _BLOCK_BYTES), False
        elif magic == b"\x28\xb5\x2f\xfd":
            import pyarrow

            yield io.BufferedReader(_Raw(pyarrow.CompressedInputStream(stream, "zstd")), _BLOCK_BYTES), False
        else:
            yield stream, raw.seekable()


class _Raw(io.RawIOBase):
    """Anything with `read`, in the form that io.BufferedReader wants. fsspec's own readline is slow."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._source.seekable()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()

    def readinto(self, buffer: Any) -> int:
        content = self._read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _read(self, size: int) -> bytes:
        return self._source.read(size)


class _AsUtf8(_Raw):
    def __init__(self, source: io.TextIOWrapper, file: File) -> None:
        super().__init__(source)
        self._file, self._lines = file, 1

    def _read(self, size: int) -> bytes:
        try:
            text = self._source.read(size // 4)
        except UnicodeError:
            cause = f"from here on the file is not {self._source.encoding} text; set data.encoding"
            raise self._file.bad(self._lines, cause) from None
        self._lines += text.count("\n")
        return text.encode()
