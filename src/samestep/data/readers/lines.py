"""Reading a text file's lines, in any supported compression, encoding and line ending."""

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
    """Iterates over lines, with LF endings. An invalid byte becomes a surrogate, which `check` reports."""

    def __init__(self, request: Request, stream: Any, seekable: bool) -> None:
        self._file, self._stream, self._seekable = request.file, stream, seekable
        self.number = self.offset = 0  # the last line read, and the byte offset after it

    def __iter__(self) -> Iterator[str]:
        while content := self._stream.readline(MAX_RECORD_BYTES + 1):
            self.number, self.offset = self.number + 1, self.offset + len(content)
            if len(content) > MAX_RECORD_BYTES:
                raise self._file.bad(self.number, TOO_LARGE)
            # concatenated files have several BOMs
            line = content.decode("utf-8", "surrogateescape").removeprefix("\ufeff")
            yield line.rstrip("\r\n") + "\n" if line.endswith("\r\n") else line

    @property
    def mark(self) -> Mark | None:
        return (self.offset, self.number) if self._seekable else None

    def jump(self, mark: Mark | None) -> None:
        if mark is not None:
            self.offset, self.number = mark
            self._stream.seek(self.offset)

    def as_text(self) -> io.TextIOWrapper:
        """The content as a text stream, for readers that do not work line by line."""
        return io.TextIOWrapper(self._stream, "utf-8-sig", "surrogateescape")


def check(text: str) -> BadRecord | None:
    if not text.isascii() and (stray := _UNDECODED.search(text)):
        byte = ord(stray[0]) - 0xDC00
        return BadRecord(f"the byte 0x{byte:02X} is not UTF-8; fix it, or name the file's encoding in data.encoding")
    return None


@contextmanager
def open_lines(request: Request, encoding: str) -> Iterator[Lines]:
    with _decompressed(request.file) as (stream, seekable):
        head = stream.peek(_BLOCK_BYTES)
        request.file.refuse_placeholder(head)
        if encoding != "utf-8" or (b"\r" in head and b"\n" not in head):
            transcoder = _Utf8Transcoder(io.TextIOWrapper(stream, encoding), request.file)
            stream, seekable = io.BufferedReader(transcoder), False
        yield Lines(request, stream, seekable)


def find_encoding(request: Request) -> str:
    if request.reading.encoding:
        return codecs.lookup(request.reading.encoding).name
    sample = _sample(request)
    detected = chardet.detect(sample, max_bytes=2 * _BLOCK_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    encoding = detected["encoding"] or "utf-8"
    if encoding.startswith(("utf-16", "utf-32")):
        return encoding
    if encoding.startswith("utf-8") or _is_damaged_utf8(sample):
        return "utf-8"
    request.note(f"not UTF-8, and read as {encoding}; if that is wrong, set data.encoding")
    return encoding


def _sample(request: Request) -> bytes:
    """The file's first block, plus the first block that is not ASCII. A streamed file is too large to search."""
    with _decompressed(request.file) as (stream, _):
        first = stream.read(_BLOCK_BYTES)
        if not first.isascii() or request.reading.stream:
            return first
        blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
        return first + next((block for block in blocks if not block.isascii()), b"")


def _is_damaged_utf8(sample: bytes) -> bool:
    """Whether the sample has at least as many valid multi-byte characters as invalid bytes.

    chardet takes UTF-8 with a single invalid byte for a code page, which would garble every other non-ASCII character.
    Read as UTF-8, the file gets an error that names the line. 0xFF is not counted, because it is rarely a letter in any
    code page.
    """
    text = sample.replace(b"\xff\xfe", b"").replace(b"\xff", b"").decode("utf-8", "surrogateescape")
    return 2 * len(_UNDECODED.findall(text)) <= len(text) - len(text.encode("ascii", "ignore"))


@contextmanager
def _decompressed(file: File) -> Iterator[tuple[Any, bool]]:
    """Yield the decompressed stream, and whether it is seekable."""
    with ExitStack() as stack:
        raw: Any = stack.enter_context(file.open())
        stream = io.BufferedReader(_RawAdapter(raw), _BLOCK_BYTES)
        magic = stream.peek(4)[:4]
        if magic[:2] == b"\x1f\x8b":
            yield io.BufferedReader(_RawAdapter(gzip.GzipFile(fileobj=stream)), _BLOCK_BYTES), False
        elif magic == b"\x28\xb5\x2f\xfd":
            import pyarrow

            yield io.BufferedReader(_RawAdapter(pyarrow.CompressedInputStream(stream, "zstd")), _BLOCK_BYTES), False
        else:
            yield stream, raw.seekable()


class _RawAdapter(io.RawIOBase):
    """Adapts any object with `read` for io.BufferedReader. fsspec's own readline is slow."""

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


class _Utf8Transcoder(_RawAdapter):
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
