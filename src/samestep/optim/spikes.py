"""Detects spikes of the gradient norm on the device, by comparing it with the median of a short window."""

import torch
from torch import Tensor

_WINDOW = 32
_MIN_HISTORY = 8


class SpikeDetector:
    """A spike is a norm of more than `factor` times the median of the recent norms.

    Spikes enter the window too. A few do not move the median, while a lasting rise, as at a new stage of the data,
    becomes the median within half a window instead of being skipped forever.
    """

    def __init__(self, factor: float, device: torch.device) -> None:
        self._factor = factor
        self._norms = torch.zeros(_WINDOW, device=device)  # the oldest first; 0 where there is none yet

    def is_spike(self, norm: Tensor) -> Tensor:
        history = (self._norms > 0).sum()
        median = self._norms.sort(descending=True).values.gather(0, history[None] // 2)[0]
        is_valid = norm.isfinite() & (norm > 0)
        self._norms.copy_(torch.where(is_valid, torch.cat([self._norms[1:], norm[None]]), self._norms))
        return is_valid & (history >= _MIN_HISTORY) & (norm > self._factor * median)

    def tensors(self) -> dict[str, Tensor]:
        return {"spikes/norms": self._norms}
