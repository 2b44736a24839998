"""The copy in host memory from which a background save is written."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from samestep.devices import is_gpu

Key = TypeVar("Key")

_BLOCK_BYTES = 1 << 26


class Staging:
    """The buffer is reused for the next save, because allocating it takes longer than the copy.

    torch rounds each pinned allocation up to a power of two, which can nearly double a tensor's size. So the tensors
    are packed into blocks whose sizes are powers of two, and the writer reassembles one tensor at a time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []
        self._starts = [0]  # The offset of each block, followed by the total size.

    def bytes_to_allocate(self, tensors: Sequence[Tensor]) -> int:
        """The memory that `copy` and the writer still need. It is 0 once `copy` has run on tensors of these sizes."""
        sizes = [tensor.nbytes for tensor in tensors]
        missing = sum(sizes) - self._starts[-1]
        return missing + max(sizes) if missing > 0 else 0

    def copy(self, tensors: Mapping[Key, Tensor]) -> dict[Key, Callable[[], Tensor]]:
        """Copy the tensors, and return a function for each that reads its copy. They are valid until the next call."""
        on_gpu = any(is_gpu(tensor.device) for tensor in tensors.values())
        total = sum(tensor.nbytes for tensor in tensors.values())
        while (missing := total - self._starts[-1]) > 0:
            size = min(_BLOCK_BYTES, 1 << (missing.bit_length() - 1))
            self._blocks.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu))
            self._starts.append(self._starts[-1] + size)
        copies: dict[Key, Callable[[], Tensor]] = {}
        start = 0
        for key, tensor in tensors.items():
            spans = self._spans(start, start := start + tensor.nbytes)
            for span, part in zip(spans, _split_bytes(tensor.contiguous(), spans), strict=True):
                span.copy_(part, non_blocking=is_gpu(tensor.device))
            copies[key] = partial(_reassemble, spans, tensor.shape, tensor.dtype)
        if on_gpu:
            torch.accelerator.synchronize(self._device)
        return copies

    def _spans(self, start: int, end: int) -> list[Tensor]:
        spans = []
        while start < end:
            block = bisect_right(self._starts, start) - 1
            offset = start - self._starts[block]
            spans.append(self._blocks[block][offset : offset + end - start])
            start += len(spans[-1])
        return spans


def _split_bytes(tensor: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if not like:
        return []
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split([len(span) for span in like])


def _reassemble(spans: Sequence[Tensor], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    for span, part in zip(spans, _split_bytes(tensor, spans), strict=True):
        part.numpy()[:] = span.numpy()  # Tensor.copy_ would start a thread pool that competes with training.
    return tensor
