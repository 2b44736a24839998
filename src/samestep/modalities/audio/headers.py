"""Repairs the headers of WAV and MP3 files that were written to a pipe, and so do not state their length."""

import io
import struct
from typing import Any

#: The length given to an MP3 that states none. libsndfile would guess one from the bit rate, and stop there.
_ENDLESS_MP3_FRAMES = 1 << 27
#: A header that states this many samples or more does not know the length.
ENDLESS = 1 << 36
_HEADER_BYTES = 1 << 14


def repaired(stream: Any) -> Any:
    """Return `stream` rewound, or a view of it with a header that libsndfile can use."""
    repair = _wav(stream) or _mp3(stream)
    stream.seek(0)
    return _Spliced(stream, *repair) if repair else stream


def wav_of(samples: Any, rate: int) -> bytes:
    """A mono float WAV file. libsndfile's own writer adds a timestamp, which would change the file's hash."""
    data = samples.astype("<f4").tobytes()
    format_chunk = struct.pack("<4sI2H2I2H", b"fmt ", 16, 3, 1, rate, min(4 * rate, 2**32 - 1), 4, 32)
    return b"RIFF\xff\xff\xff\xffWAVE" + format_chunk + b"data\xff\xff\xff\xff" + data


def _wav(stream: Any) -> tuple[bytes, int] | None:
    """For a WAV whose header states no samples although it has some: a new header, and where its samples begin."""
    size, head = stream.seek(0, io.SEEK_END), _read_at(stream, 0, _HEADER_BYTES)
    if head[:4] != b"RIFF" or head[8:12] != b"WAVE" or int.from_bytes(head[4:8], "little") + 8 == size:
        return None
    offset = 12
    while offset + 8 <= len(head):
        name, length = struct.unpack_from("<4sI", head, offset)
        if name == b"data":
            return None if length else (b"RIFF" + b"\xff" * 4 + head[8 : offset + 4] + b"\xff" * 4, offset + 8)
        offset += 8 + length + length % 2
    return None


def _mp3(stream: Any) -> tuple[bytes, int] | None:
    """For an MP3: a Xing frame with a frame count if it lacks one, and where its first frame begins."""
    offset = 0
    while len(tag := _read_at(stream, offset, 10)) == 10 and tag[:3] == b"ID3":
        offset += 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(tag[6:])) + 10 * bool(tag[5] & 0x10)
    padded = _read_at(stream, offset, _HEADER_BYTES)
    frame = padded.lstrip(b"\0")
    offset += len(padded) - len(frame)
    if len(frame) < 4 or frame[0] != 0xFF or frame[1] & 0xE6 != 0xE2:
        return None
    version, rate_index, mono = frame[1] >> 3 & 3, frame[2] >> 2 & 3, frame[3] >> 6 == 3
    if version == 1 or rate_index == 3:
        return None
    side = (17 if mono else 32) if version == 3 else (9 if mono else 17)
    name, flags, count = struct.unpack_from(">4sII", frame.ljust(48, b"\0"), 4 + side)
    if name in (b"Xing", b"Info") and flags & 1 and count:
        return b"", offset
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    size = (144 * 128_000 if version == 3 else 72 * 80_000) // rate  # at the ninth bit rate
    header = bytes([0xFF, frame[1] | 1, 0x90 | rate_index << 2, frame[3]])
    return (header + bytes(side) + struct.pack(">4sII", b"Xing", 1, _ENDLESS_MP3_FRAMES)).ljust(size, b"\0"), offset


def _read_at(stream: Any, offset: int, count: int) -> bytes:
    stream.seek(offset)
    return stream.read(count)


class _Spliced(io.RawIOBase):
    """A read-only file that consists of `head`, followed by `stream` from offset `start` on."""

    def __init__(self, stream: Any, head: bytes, start: int) -> None:
        self._stream, self._head, self._shift, self._position = stream, head, start - len(head), 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._stream.seek(0, io.SEEK_END) - self._shift
        self._position = max(0, offset + self._position * (whence == io.SEEK_CUR))
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._head[self._position : self._position + len(buffer)]
        if missing := len(buffer) - len(content):
            content += _read_at(self._stream, self._position + len(content) + self._shift, missing)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
