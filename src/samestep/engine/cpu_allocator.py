"""Keeps freed memory in the process while a model trains on a CPU.

glibc returns every large block to the system, so each micro-batch would page-fault on all its activations again.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# mallopt's parameters, from malloc.h
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# glibc's settings cannot be read. These are the values that it reaches by itself after large allocations.
_DEFAULTS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_RETAINING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}


@contextmanager
def retain_freed_memory(expected_bytes: int) -> Iterator[None]:
    """Does nothing with another C library, or if the user has tuned glibc's allocator."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX")
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _RETAINING.items():
        libc.mallopt(parameter, value)
    _ask_for_huge_pages(libc, expected_bytes)
    try:
        yield
    finally:
        for parameter, value in _DEFAULTS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Grow the heap's address space and mark it for huge pages. It takes memory only once it is used."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        skipped = -start % mmap.PAGESIZE
        length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(length), getattr(mmap, "MADV_HUGEPAGE", 0))
        libc.free(ctypes.c_void_p(start))
