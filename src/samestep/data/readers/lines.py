"""A text file's lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.data.readers.base import MAX_RECORD_BYTES, TOO_LARGE, Mark, Request

_BLOCK_BYTES = 1 << 20
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gbk", "cp949", "cp950"]
_MOST_CHAOS = 0.3  # charset_normalizer's measure of text that looks wrongly decoded
_UNDECODED = re.compile("[\udc80-\udcff]")  # what the surrogateescape handler makes of a stray byte


class Lines:
    """Lines end in \\n. A stray byte is kept as a surrogate, for `check` to find in the record that has it."""

    def __init__(self, request: Request, stream: Any, seekable: bool) -> None:
        self._file, self._stream, self._seekable = request.file, stream, seekable
        self.number = self._offset = 0  # of the last line read, and of the byte after it

    def __iter__(self) -> Iterator[str]:
        while content := self._stream.readline(MAX_RECORD_BYTES + 1):
            self.number, self._offset = self.number + 1, self._offset + len(content)
            if len(content) > MAX_RECORD_BYTES:
                raise self._file.bad(self.number, TOO_LARGE)
            line = content.decode("utf-8", "surrogateescape").removeprefix("\ufeff")  # joined files have several
            yield line.rstrip("\r\n") + "\n" if line.endswith("\r\n") else line

    @property
    def mark(self) -> Mark | None:
        return (self._offset, self.number) if self._seekable else None

    def jump(self, mark: Mark | None) -> None:
        if mark is not None:
            self._offset, self.number = mark
            self._stream.seek(self._offset)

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
        if encoding != "utf-8" or (b"\r" in head and b"\n" not in head):
            stream, seekable = io.BufferedReader(_AsUtf8(io.TextIOWrapper(stream, encoding), request.file)), False
        yield Lines(request, stream, seekable)


def find_encoding(request: Request) -> str:
    if request.reading.encoding:
        return codecs.lookup(request.reading.encoding).name
    with _unpacked(request.file) as (stream, _):
        block = stream.read(_BLOCK_BYTES)
        for bom, encoding in _BOMS.items():
            if block.startswith(bom):
                return encoding
        even, odd = block[:200:2].count(0), block[1:200:2].count(0)
        if max(even, odd) > len(block[:200]) / 4:
            return "utf-16-le" if odd > even else "utf-16-be"
        # The first bytes beyond ASCII tell. A stream is too large to search for them.
        while block and block.isascii() and not request.reading.stream:
            block = stream.read(_BLOCK_BYTES)
        sample = b"".join(
            line for line in (block + stream.readline(_BLOCK_BYTES)).splitlines(True) if not line.isascii()
        )
    text = sample.decode("utf-8", "surrogateescape")
    if 2 * len(_UNDECODED.findall(text)) <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"  # perhaps damaged, and then the line is named

    from charset_normalizer import from_bytes

    guesses = list(from_bytes(sample, cp_isolation=_CODE_PAGES, threshold=1.0))
    if not guesses or guesses[0].chaos > _MOST_CHAOS:
        return "utf-8"
    # Code pages that read equally well are told apart by luck, so take the commonest.
    western = [guess for guess in guesses if "cp1252" in guess.could_be_from_charset]
    encoding = "cp1252" if western and western[0].chaos <= guesses[0].chaos + 0.02 else guesses[0].encoding
    if encoding == "cp1252" and b"\xff" in sample:  # far more often damage than a y with a diaeresis
        return "utf-8"
    request.note(f"not UTF-8, and read as {encoding}; if that is wrong, set data.encoding")
    return encoding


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
