"""Pre-tokenized files, which are read in place: Megatron's, NumPy's, llm.c's and raw ones."""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from samestep.data.cache import forget, mapped
from samestep.data.locations import File, begins_with
from samestep.data.readers.base import Reading
from samestep.errors import InputError, first_line

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_GPT2, _LLMC_LLAMA3 = 20240520, 20240801  # the header begins with such a number, a version and the token count
_LLMC_TYPES = {_LLMC_GPT2: "<u2", _LLMC_LLAMA3: "<u4"}
_LLMC_HEADER_BYTES = 1024
_LLAMA3_BOS = 128000
_SCAN = 1 << 22
_OPEN_FILES = 128


def index_of(file: File) -> File | None:
    index = Path(file.path).with_suffix(".idx")
    return File(str(index)) if file.kind == ".bin" and index.is_file() else None


class TokenFiles:
    """Several files as one array, which can be sliced within a file."""

    def __init__(self, files: Sequence[File], reading: Reading) -> None:
        self._files, self._reading = files, reading
        self._open = lru_cache(_OPEN_FILES)(self._read)
        self._starts = [0, *accumulate(self._open(number).size for number in range(len(files)))]

    def __getitem__(self, part: slice) -> np.ndarray:
        number = min(bisect_right(self._starts, part.start), len(self._files)) - 1
        return self._open(number).reshape(-1)[part.start - self._starts[number] : part.stop - self._starts[number]]

    def documents(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield a file's tokens in runs, each with the file offsets of the document ends that fall within it."""
        array, file = self._open(number), self._files[number]
        tokens, index, remaining = array.reshape(-1), index_of(file), file.max_records
        known_ends = _megatron_ends(index, tokens) if index else None
        if array.ndim == 2:
            known_ends = np.arange(1, len(array) + 1) * array.shape[1]
        separator, begins = self._separator(file, tokens) if known_ends is None else (-1, False)
        for offset in range(0, len(tokens), _SCAN):
            part = tokens[offset : offset + _SCAN]
            if known_ends is not None:
                ends = known_ends[
                    known_ends.searchsorted(offset, side="right") : known_ends.searchsorted(
                        offset + len(part), side="right"
                    )
                ]
            else:
                ends = offset + 1 + np.flatnonzero(tokens[offset + begins : offset + begins + _SCAN] == separator)
            if offset + len(part) == len(tokens):
                ends = np.union1d(ends, [len(tokens)])
            if remaining is not None and (remaining := remaining - len(ends)) <= 0:
                yield tokens[offset : ends[remaining - 1]], ends[: len(ends) + remaining]
                return
            yield part, ends
            forget(tokens)

    def _separator(self, file: File, tokens: np.ndarray) -> tuple[int, bool]:
        """Return the id that separates documents, and whether it is their first token. BOS is used if no EOS occurs."""
        end, begin = self._reading.end_token, self._reading.begin_token
        by_format = _LLAMA3_BOS if _head(file)[:4] == struct.pack("<i", _LLMC_LLAMA3) else None
        # llm.c writes no EOS between Llama 3's documents, so an EOS in such a file is part of a text or a chat.
        order = [(by_format, True), (end, False), (begin, True)]
        for token, begins in order if begin is not None else (order[1], order[0]):  # data.end_token comes first
            for offset in range(0, len(tokens) * (token is not None), _SCAN):
                if token is not None and (tokens[offset : offset + _SCAN] == token).any():
                    return token, begins
                forget(tokens)
        return -1, False

    def _read(self, number: int) -> np.ndarray:
        file = self._files[number]
        if file.is_remote or not file.path.lower().endswith(file.kind):
            raise InputError(f"{file}: token files are read in place, so they are local and not compressed")
        try:
            tokens = self._map(file)
        except (OSError, ValueError, KeyError, struct.error) as error:
            raise InputError(f"cannot read the token file {file}: {first_line(error)}") from None
        if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.flags.c_contiguous:
            raise InputError(f"{file} should hold whole numbers, in one row or in a row per document")
        return tokens

    def _map(self, file: File) -> np.ndarray:
        path, head = Path(file.path), _head(file)
        file.refuse_placeholder(head)
        if head.startswith((b"\x93NUMPY", b"PK\x03\x04")) and file.kind == ".npy":
            if head.startswith(b"PK"):
                raise InputError(f"{file} is an archive of arrays (.npz); save the token ids alone, with numpy.save")
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        if index := index_of(file):
            return mapped(path, _MEGATRON_TYPES[_megatron_header(index)[0]])
        if (magic := int.from_bytes(head[:4], "little")) in _LLMC_TYPES:
            count, size = struct.unpack_from("<i", head, 8)[0], np.dtype(_LLMC_TYPES[magic]).itemsize
            if (stored := max(0, path.stat().st_size - _LLMC_HEADER_BYTES)) != count * size:
                problem = "it was cut short" if stored < count * size else "they do not belong together"
                raise InputError(
                    f"{file}: its header counts {count:,} tokens, and it holds {stored // size:,}; {problem}"
                )
            return mapped(path, _LLMC_TYPES[magic], offset=_LLMC_HEADER_BYTES)
        if self._reading.token_dtype is None:
            lacks = "no .idx beside it" if file.kind == ".bin" else "no header"
            raise InputError(
                f"{file} has {lacks} to say how wide its ids are; set data.token_dtype, like uint16{begins_with(head)}"
            )
        return mapped(path, self._reading.token_dtype)


def _head(file: File) -> bytes:
    with file.open() as stream:
        return stream.read(_LLMC_HEADER_BYTES)


def _megatron_header(index: File) -> tuple[int, int, int]:
    with index.open() as stream:
        magic, version, kind, sequences, documents = _MEGATRON_HEADER.unpack(stream.read(_MEGATRON_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or index.info()["size"] < 34 + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is not a complete Megatron index")
    return kind, sequences, documents


def _megatron_ends(index: File, tokens: np.ndarray) -> np.ndarray:
    """After the header come each sequence's length and byte offset, then each document's first sequence."""
    _, sequences, documents = _megatron_header(index)
    lengths = np.fromfile(index.path, "<i4", sequences, offset=_MEGATRON_HEADER.size)
    firsts = np.fromfile(index.path, "<i8", documents, offset=_MEGATRON_HEADER.size + 12 * sequences)
    bounds = np.append(0, lengths.cumsum(dtype=np.int64))
    if bounds[-1] != len(tokens) or (lengths < 0).any() or ((firsts < 0) | (firsts > sequences)).any():
        raise InputError(f"{index} describes {bounds[-1]:,} tokens, and does not fit its .bin of {len(tokens):,}")
    return np.unique(bounds[firsts])
