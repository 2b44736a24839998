"""Times starting on a cached source of 1 TB, and what checking the cache's blocks costs the loader.

The source and its tokens are sparse files of zeros, with real checksums and a real index of documents, so this needs
about 2 GB of disk. Clocks start after the imports. Reading is timed in CPU seconds, on rows that are in the page cache.
"""

import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from samestep.config import load_config
from samestep.data import cache, checked_array, snapshot
from samestep.data.cache_writer import CacheWriter
from samestep.data.sampler import Sampler
from samestep.data.token_dataset import DatasetStats, TokenDataset
from samestep.modalities.datasets import Datasets
from samestep.types import Progress

BYTES, DOCUMENT_TOKENS, SEQ_LEN, BATCH_SIZE = 1 << 40, 1 << 15, 4096, 256


def open_source(file: Path) -> Sampler:
    config = {"data": {"train": str(file), "seq_len": SEQ_LEN}, "train": {"batch_size": BATCH_SIZE}}
    return Datasets(load_config(config)).train


def prepare_zeros(file: Path) -> None:
    """Write the entry that preparing the source would, without reading or writing its terabyte."""

    def add_files(writer: CacheWriter, *_: Any) -> None:
        count = BYTES // 4 // DOCUMENT_TOKENS
        lengths, origins = np.full(count, DOCUMENT_TOKENS), np.zeros((count, 2), np.int64)
        writer.add(TokenDataset(np.zeros(0, np.int32), None, lengths, origins, DatasetStats()))
        os.truncate(writer._folder / "tokens", BYTES)

    def checksums(path: Path, offset: int, size: int) -> Iterator[bytes]:
        if size < BYTES:
            return checked_array.file_checksums(path, offset, size)
        piece = np.full(1 << 20, zlib.crc32(bytes(checked_array.BLOCK_BYTES)), "<u4").tobytes()
        return iter([piece] * (checked_array.block_count(size) >> 20))

    file.write_text('{"input_ids": [0, 0]}\n' * 1000)
    os.truncate(file, BYTES)
    with (
        mock.patch.object(CacheWriter, "add_files", add_files),
        mock.patch.object(cache, "file_checksums", checksums),
        mock.patch.object(snapshot, "sha256_of", lambda file: "zeros"),
    ):
        open_source(file)


def read_step(sampler: Sampler) -> int:
    rows, _ = sampler.step(Progress(), BATCH_SIZE)
    return sum(len(document.read()[0]) for row in rows for document in row)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMESTEP_CACHE"] = folder
        prepare_zeros(file := Path(folder, "corpus.jsonl"))
        began = time.perf_counter()
        sampler = open_source(file)
        opened = time.perf_counter()
        tokens = read_step(sampler)
        print(f"Opening {sampler.sources[0].rows.counts.tokens:,} tokens: {opened - began:.3f} s")
        print(f"Reading the first step's {tokens:,} tokens: {time.perf_counter() - opened:.3f} s")
        began = time.process_time()
        tokens = sum(read_step(sampler) for _ in range(20))
        print(f"Reading with checks: {tokens / (time.process_time() - began):,.0f} tokens per CPU second")


if __name__ == "__main__":
    main()
