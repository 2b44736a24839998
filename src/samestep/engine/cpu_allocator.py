"""Keeping freed memory in the process while a model trains on a CPU.

glibc hands every large block back to the system, so each pass would fault all its activations in again.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# mallopt's parameters, from malloc.h
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# It cannot be asked for its settings. These are where it ends up by itself once it has seen large blocks.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}


@contextmanager
def keeping_memory(expected_bytes: int) -> Iterator[None]:
    """Does nothing with another C library, or if the user has tuned this one."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX")
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _KEEPING.items():
        libc.mallopt(parameter, value)
    _ask_for_huge_pages(libc, expected_bytes)
    try:
        yield
    finally:
        for parameter, value in _USUAL.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Grows the heap by addresses only. They keep the advice, and take memory once they are used."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        skipped = -start % mmap.PAGESIZE
        length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(length), getattr(mmap, "MADV_HUGEPAGE", 0))
        libc.free(ctypes.c_void_p(start))
