"""Memory-mapped arrays whose reads are compared with checksums, so that a damaged or replaced file is never trained on.

Each block of 4 KiB has a CRC-32. A read checks only the blocks that it touches, so opening an array costs the same at
any size, and damage that happens during a run is noticed too.
"""

import ctypes
import mmap
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

BLOCK_BYTES = 4096
_SCAN_BLOCKS = 256  # a read of this many blocks is taken for part of a scan


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def checksums_of(content: bytes) -> bytes:
    blocks = (content[start : start + BLOCK_BYTES] for start in range(0, len(content), BLOCK_BYTES))
    return np.fromiter(map(zlib.crc32, blocks), "<u4").tobytes()


def file_checksums(path: Path, offset: int, size: int) -> Iterator[bytes]:
    """Yield the checksums of `size` bytes from `offset` on, in pieces."""
    piece = _SCAN_BLOCKS * BLOCK_BYTES
    with path.open("rb") as stream:
        stream.seek(offset)
        for start in range(0, size, piece):
            yield checksums_of(stream.read(min(piece, size - start)))


class MappedFile:
    """A read-only mapping of a file that must keep its `size`. `damaged` returns the error to raise if it does not."""

    def __init__(self, path: Path, size: int, damaged: Callable[[], Exception], may_be_deleted: bool = False) -> None:
        self.damaged, self._path, self._size, self._may_be_deleted = damaged, os.fsencode(path), size, may_be_deleted
        self._mapping: tuple[int, np.ndarray] | None = None  # with the file's inode

    def __getstate__(self) -> dict[str, Any]:
        """A worker process maps the file itself."""
        return vars(self) | {"_mapping": None}

    def content(self) -> np.ndarray:
        """Call it before each read, since reading beyond the end of a truncated file kills the process with SIGBUS."""
        try:
            status = os.stat(self._path)
            if status.st_size != self._size:
                raise self.damaged()
            if self._mapping is None or self._mapping[0] != status.st_ino:
                import pyarrow

                # Python's own mmap keeps a file descriptor open, and a run with hundreds of sources would run out.
                with pyarrow.memory_map(self._path) as file:
                    self._mapping = status.st_ino, np.frombuffer(file.read_buffer(), np.uint8)
        except OSError:
            if self._mapping is None or not self._may_be_deleted:
                raise self.damaged() from None
        return self._mapping[1]


class CheckedArray:
    """`length` items of a file from the byte `offset` on. Indexing it returns a copy.

    `checksums` has those of its blocks, from the index `first_checksum` on. By default, they follow it in its file.
    """

    def __init__(
        self, file: MappedFile, dtype: Any, length: int, offset: int = 0, checksums: Any = None, first_checksum: int = 0
    ) -> None:
        self._file, self._dtype, self._length, self._offset = file, np.dtype(dtype), length, offset
        self._end = offset + length * self._dtype.itemsize
        self._checksums, self._first_checksum = checksums, first_checksum

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        """Takes a slice without a step, a position, an array of positions, or a tuple that begins with a position."""
        content = self._file.content()
        values = np.frombuffer(content, self._dtype, self._length, self._offset)[index].copy()
        if isinstance(index, slice):
            blocks = self._blocks_of(*index.indices(self._length)[:2])
        elif isinstance(index, np.ndarray):
            blocks = np.unique(index % max(1, self._length) * self._dtype.itemsize // BLOCK_BYTES).tolist()
        else:
            position = int(index[0] if isinstance(index, tuple) else index) % self._length
            blocks = self._blocks_of(position, position + 1)
        self._check(content, blocks)
        if len(blocks) >= _SCAN_BLOCKS and hasattr(mmap, "MADV_DONTNEED"):  # keeps resident memory flat during a scan
            address, size = ctypes.c_void_p(content.ctypes.data), ctypes.c_size_t(len(content))
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
        return values

    def searchsorted(self, value: Any, side: Any = "left") -> Any:
        """The result of a binary search is right if its two neighbors are, so only those are checked."""
        content = self._file.content()
        positions: Any = np.frombuffer(content, self._dtype, self._length, self._offset).searchsorted(value, side)
        for position in positions.tolist() if positions.ndim else [int(positions)]:
            self._check(content, self._blocks_of(max(0, position - 1), min(self._length, position + 1)))
        return positions

    def _blocks_of(self, start: int, stop: int) -> Sequence[int]:
        return range(start * self._dtype.itemsize // BLOCK_BYTES, block_count(stop * self._dtype.itemsize))

    def _check(self, content: np.ndarray, blocks: Sequence[int]) -> None:
        if not blocks:
            return
        data, first, end = content.data[self._offset : self._end], blocks[0], blocks[-1] + 1
        if self._checksums is None:
            expected = np.frombuffer(content, "<u4", end - first, self._end + 4 * first)
        else:
            expected = self._checksums[self._first_checksum + first : self._first_checksum + end]
        for block in blocks:
            if zlib.crc32(data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]) != expected.item(block - first):
                raise self._file.damaged()


#: An array from the cache. Index it to get a NumPy array: `array[:]` reads and checks all of it.
Array = np.ndarray | CheckedArray
