"""The copy in host memory from which a background save is written."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")

_BLOCK_BYTES = 1 << 26


class Staging:
    """Its memory is kept for the next save, since getting it costs more than the copy.

    torch rounds each pinned allocation up to a power of two, which can nearly double a tensor's size. So the tensors'
    bytes lie end to end in blocks of such a size, and the writer puts one tensor at a time together again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []
        self._starts = [0]  # of each block, and then the end of the last

    def bytes_lacking(self, tensors: Sequence[Tensor]) -> int:
        """What `copy` and the writer would have to allocate. It is 0 once `copy` has run on such tensors."""
        sizes = [tensor.nbytes for tensor in tensors]
        lacking = sum(sizes) - self._starts[-1]
        return lacking + max(sizes) if lacking > 0 else 0

    def copy(self, tensors: Mapping[Key, Tensor]) -> dict[Key, Callable[[], Tensor]]:
        """For each tensor, a function that returns its present value on the CPU, until the next `copy`."""
        on_gpu = any(tensor.is_cuda for tensor in tensors.values())
        total = sum(tensor.nbytes for tensor in tensors.values())
        while (lacking := total - self._starts[-1]) > 0:
            size = min(_BLOCK_BYTES, 1 << (lacking.bit_length() - 1))
            self._blocks.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu))
            self._starts.append(self._starts[-1] + size)
        copies: dict[Key, Callable[[], Tensor]] = {}
        start = 0
        for key, tensor in tensors.items():
            spans = self._spans(start, start := start + tensor.nbytes)
            for span, part in zip(spans, _split_bytes(tensor.contiguous(), spans), strict=True):
                span.copy_(part, non_blocking=tensor.is_cuda)
            copies[key] = partial(_assembled, spans, tensor.shape, tensor.dtype)
        if on_gpu:
            torch.cuda.synchronize(self._device)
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


def _assembled(spans: Sequence[Tensor], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    for span, part in zip(spans, _split_bytes(tensor, spans), strict=True):
        part.numpy()[:] = span.numpy()  # torch's own copy would start a pool of threads beside training's
    return tensor
