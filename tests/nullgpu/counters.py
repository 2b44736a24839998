"""What the null GPU has been asked to do, in total and in each training step."""

import ctypes
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import torch
from torch._dynamo.utils import counters as compiler_counters

from samestep import Callback

_LIBRARY = ctypes.CDLL("libcuda.so.1")


def _read(name):
    return ctypes.c_long.in_dll(_LIBRARY, f"nullgpu_{name}").value


def pinned_bytes():
    return _read("pinned_bytes")


@dataclass(frozen=True)
class Counts:
    launches: int  # kernels, cuBLAS calls and CUDA graph replays
    waits: int  # times that the host blocked on the device
    pageable_copies: int  # copies to or from host memory that is not pinned, which block too
    flops: int  # of cuBLAS's matrix products, so without attention and CUTLASS's grouped products
    nccl_bytes: int  # the bytes that this rank would send with ring algorithms
    compiled_graphs: int

    @classmethod
    def now(cls):
        from_library = map(_read, ("launches", "waits", "pageable_copies", "flops", "nccl_bytes"))
        return cls(*from_library, compiler_counters["stats"]["unique_graphs"])

    def __sub__(self, earlier):
        return Counts(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


@contextmanager
def traced(path):
    """Appends a line to `path` for each launch, copy, wait and NCCL call."""
    _LIBRARY.nullgpu_trace(str(path).encode())
    try:
        yield
    finally:
        _LIBRARY.nullgpu_trace(None)


@dataclass(frozen=True)
class Step:
    number: int
    micro_batches: int
    counts: Counts
    peak_allocated: int  # the most bytes in any step so far
    peak_reserved: int
    tokens: int


class StepCounter(Callback):
    """Counts from the start of each step to the start of the next, so that the loop's own work is included."""

    def __init__(self):
        self.steps, self._started = [], None

    def on_start(self, state):
        torch.cuda.reset_peak_memory_stats()

    def on_step_start(self, state):
        if self._started:
            micro_batches, tokens, counts = self._started
            allocated, reserved = self._peaks
            step = Step(
                state.step,
                state.micro_step - micro_batches,
                Counts.now() - counts,
                allocated,
                reserved,
                state.tokens - tokens,
            )
            self.steps.append(step)
        self._started = state.micro_step, state.tokens, Counts.now()

    def on_step_end(self, state, requests):
        now = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        before = (self.steps[-1].peak_allocated, self.steps[-1].peak_reserved) if self.steps else now
        self._peaks = tuple(map(max, before, now))
