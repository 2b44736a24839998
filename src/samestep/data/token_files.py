"""Pre-tokenized files, which are read in place: Megatron's, NumPy's, llm.c's and raw ones."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samestep.data.checked_array import Array, CheckedArray, MappedFile, block_count, file_checksums
from samestep.data.locations import File, begins_with
from samestep.data.readers.base import Reading
from samestep.errors import InputError, reraise_as

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_GPT2, _LLMC_LLAMA3 = 20240520, 20240801  # the header begins with such a number, a version and the token count
_LLMC_TYPES = {_LLMC_GPT2: "<u2", _LLMC_LLAMA3: "<u4"}
_LLMC_HEADER_BYTES = 1024
_LLAMA3_BOS = 128000
_SCAN = 1 << 22
_MAPPED_FILES = 128


def index_of(file: File) -> File | None:
    index = Path(file.path).with_suffix(".idx")
    return File(str(index)) if file.kind == ".bin" and index.is_file() else None


class _Layout(NamedTuple):
    """Where a file's tokens are."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes, like `offset`
    file_size: int


class TokenFiles:
    """Several files as one array, which can be sliced within a file once `checksums` is set."""

    checksums: Array  # as `write_checksums` wrote them

    def __init__(self, files: Sequence[File], reading: Reading) -> None:
        self._files, self._reading = files, reading
        self._layouts = [self._layout(file) for file in files]
        self._starts = [0, *accumulate(math.prod(layout.shape) for layout in self._layouts)]
        self._first_checksums = [0, *accumulate(block_count(layout.size) for layout in self._layouts)]
        self._array = lru_cache(_MAPPED_FILES)(self._open)

    def __getitem__(self, span: slice) -> np.ndarray:
        number = min(bisect_right(self._starts, span.start), len(self._files)) - 1
        return self._array(number)[span.start - self._starts[number] : span.stop - self._starts[number]]

    def write_checksums(self, path: Path) -> None:
        with path.open("wb") as stream:
            for file, layout in zip(self._files, self._layouts, strict=True):
                stream.writelines(file_checksums(Path(file.path), layout.offset, layout.size))

    def documents(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield a file's tokens in runs, each with the file offsets of the document ends that fall within it."""
        file, shape = self._files[number], self._layouts[number].shape
        count, index, remaining = math.prod(shape), index_of(file), file.max_records
        known_ends = _megatron_ends(index, count) if index else None
        if len(shape) == 2:
            known_ends = np.arange(1, shape[0] + 1) * shape[1]
        separator, begins = self._separator(number) if known_ends is None else (-1, False)
        for offset in range(0, count, _SCAN):
            tokens, end = self._read(number, offset, _SCAN + begins), min(offset + _SCAN, count)
            if known_ends is not None:
                ends = known_ends[slice(*known_ends.searchsorted([offset, end], side="right"))]
            else:
                ends = offset + 1 + np.flatnonzero(tokens[begins:] == separator)
            if end == count:
                ends = np.union1d(ends, [count])
            if remaining is not None and (remaining := remaining - len(ends)) <= 0:
                yield tokens[: ends[remaining - 1] - offset], ends[: len(ends) + remaining]
                return
            yield tokens[:_SCAN], ends

    def _separator(self, number: int) -> tuple[int, bool]:
        """Return the id that separates documents, and whether it is their first token. BOS is used if no EOS occurs."""
        end, begin = self._reading.end_token, self._reading.begin_token
        by_format = _LLAMA3_BOS if _head(self._files[number])[:4] == struct.pack("<i", _LLMC_LLAMA3) else None
        # llm.c writes no EOS between Llama 3's documents, so an EOS in such a file is part of a text or a chat.
        order = [(by_format, True), (end, False), (begin, True)]
        offsets = range(0, math.prod(self._layouts[number].shape), _SCAN)
        for token, begins in order if begin is not None else (order[1], order[0]):  # data.end_token comes first
            if token is not None and any((self._read(number, offset, _SCAN) == token).any() for offset in offsets):
                return token, begins
        return -1, False

    def _read(self, number: int, first: int, count: int) -> np.ndarray:
        """Read up to `count` tokens without a mapping, as a scan does before there are checksums."""
        file, layout = self._files[number], self._layouts[number]
        count = min(count, math.prod(layout.shape) - first)
        tokens = np.fromfile(file.path, layout.dtype, count, offset=layout.offset + first * layout.dtype.itemsize)
        if len(tokens) < count:
            raise _changed(file)
        return tokens

    def _open(self, number: int) -> CheckedArray:
        file, layout = self._files[number], self._layouts[number]
        mapped = MappedFile(Path(file.path), layout.file_size, partial(_changed, file))
        count, first_checksum = math.prod(layout.shape), self._first_checksums[number]
        return CheckedArray(mapped, layout.dtype, count, layout.offset, self.checksums, first_checksum)

    def _layout(self, file: File) -> _Layout:
        if file.is_remote or not file.path.lower().endswith(file.kind):
            raise InputError(f"{file}: token files are read in place, so they are local and not compressed")
        with reraise_as(InputError, f"cannot read the token file {file}", OSError, ValueError, KeyError, struct.error):
            tokens, file_size = self._map(file), file.info()["size"]
        if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.flags.c_contiguous:
            raise InputError(f"{file} should hold whole numbers, in one row or in a row per document")
        return _Layout(tokens.dtype, tokens.shape, getattr(tokens, "offset", 0), tokens.nbytes, file_size)

    def _map(self, file: File) -> np.ndarray:
        path, head = Path(file.path), _head(file)
        file.refuse_placeholder(head)
        if head.startswith((b"\x93NUMPY", b"PK\x03\x04")) and file.kind == ".npy":
            if head.startswith(b"PK"):
                raise InputError(f"{file} is an archive of arrays (.npz); save the token ids alone, with numpy.save")
            return np.load(path, mmap_mode="r", allow_pickle=False)
        if index := index_of(file):
            return _memmap(path, _MEGATRON_TYPES[_megatron_header(index)[0]])
        if (magic := int.from_bytes(head[:4], "little")) in _LLMC_TYPES:
            count, size = struct.unpack_from("<i", head, 8)[0], np.dtype(_LLMC_TYPES[magic]).itemsize
            if (stored := max(0, path.stat().st_size - _LLMC_HEADER_BYTES)) != count * size:
                problem = "it was cut short" if stored < count * size else "they do not belong together"
                raise InputError(
                    f"{file}: its header counts {count:,} tokens, and it holds {stored // size:,}; {problem}"
                )
            return _memmap(path, _LLMC_TYPES[magic], offset=_LLMC_HEADER_BYTES)
        if self._reading.token_dtype is None:
            lacks = "no .idx beside it" if file.kind == ".bin" else "no header"
            raise InputError(
                f"{file} has {lacks} to say how wide its ids are; set data.token_dtype, like uint16{begins_with(head)}"
            )
        return _memmap(path, self._reading.token_dtype)


def _memmap(path: Path, dtype: Any, offset: int = 0) -> np.ndarray:
    return np.memmap(path, dtype, "r", offset) if path.stat().st_size > offset else np.zeros(0, dtype)


def _changed(file: File) -> InputError:
    return InputError(f"the token file {file} has changed since it was prepared; put it back as it was")


def _head(file: File) -> bytes:
    with file.open() as stream:
        return stream.read(_LLMC_HEADER_BYTES)


def _megatron_header(index: File) -> tuple[int, int, int]:
    with index.open() as stream:
        magic, version, kind, sequences, documents = _MEGATRON_HEADER.unpack(stream.read(_MEGATRON_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or index.info()["size"] < 34 + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is not a complete Megatron index")
    return kind, sequences, documents


def _megatron_ends(index: File, token_count: int) -> np.ndarray:
    """After the header come each sequence's length and byte offset, then each document's first sequence."""
    _, sequences, documents = _megatron_header(index)
    lengths = np.fromfile(index.path, "<i4", sequences, offset=_MEGATRON_HEADER.size)
    firsts = np.fromfile(index.path, "<i8", documents, offset=_MEGATRON_HEADER.size + 12 * sequences)
    bounds = np.append(0, lengths.cumsum(dtype=np.int64))
    if bounds[-1] != token_count or (lengths < 0).any() or ((firsts < 0) | (firsts > sequences)).any():
        raise InputError(f"{index} describes {bounds[-1]:,} tokens, and does not fit its .bin of {token_count:,}")
    return np.unique(bounds[firsts])
