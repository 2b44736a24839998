"""A user's module, which runs its own forward unchanged, under autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.models.activations import ActivationPolicy
from samestep.types import Batch


class EagerNetwork(nn.Module):
    """Has the interface of `models.network.Network`. Its head is the model itself, which the objective runs."""

    has_media = True

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.activation_policy = model, ActivationPolicy()
        is_half = dtype != torch.float32
        self._autocast = partial(torch.autocast, device.type, dtype if is_half else None, enabled=is_half)

    def forward(self, batch: Any, read: Callable[[Any], Any], expected_gradient: Tensor | None = None) -> Any:
        with self._autocast():
            return read(self._head(batch))

    def unpacked(self) -> AbstractContextManager[Any]:
        return self._autocast()

    def run_model(self, arguments: dict[str, Any], batch: Batch) -> Any:
        return self.model(**{**batch.model_inputs, **arguments})

    def _head(self, batch: Any) -> Any:
        return self.model
