"""Measures how far a model with merged adapters is from the model that was trained."""

import logging
import math
from collections import defaultdict

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class MergeReport:
    """Each distance is a ratio of two Frobenius norms, over all the weights that were adapted or quantized."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._squares = dtype, defaultdict[str, float](float)

    def add_quantized(self, original: Tensor, quantized: Tensor) -> None:
        self._add(original=original, quantization=quantized - original)

    def add_merged(self, base: Tensor, trained: Tensor) -> None:
        self._add(trained=trained, adapters=trained - base, rounding=trained.to(self._dtype).float() - trained)

    def announce(self, base_name: str) -> None:
        dtype = str(self._dtype).removeprefix("torch.")
        message = f"Merged: in {dtype}, the weights differ from the trained model's by "
        message += f"{self._ratio('rounding', 'trained'):.3%}"
        if self._squares["adapters"] and self._squares["rounding"]:
            message += f", which is {self._ratio('rounding', 'adapters'):.1%} of what the adapters changed"
        if self._squares["quantization"]:
            message += (
                ". The adapters were added to the dequantized 4-bit base that they were trained on, "
                f"which differs from {base_name} by {self._ratio('quantization', 'original'):.1%}"
            )
        log.info(message)

    def _add(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():  # by rows, because a CPU's norm of many numbers loses digits
            self._squares[name] += torch.linalg.vector_norm(tensor, dim=-1).double().square().sum().item()

    def _ratio(self, name: str, reference: str) -> float:
        return math.sqrt(self._squares[name] / (self._squares[reference] or 1))
