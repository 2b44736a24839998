"""Models that run their own forward unchanged, under autocast: those with a processor, and a user's module."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.models.activations import ActivationPolicy
from samestep.models.heads import FullHead
from samestep.models.structure import blocks
from samestep.types import Batch


class EagerNetwork(nn.Module):
    """Has the interface of `models.network.Network`. Its head is the model itself, which the objective runs."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.activation_policy = model, ActivationPolicy()
        is_half = dtype != torch.float32
        self._autocast = partial(torch.autocast, device.type, dtype if is_half else None, enabled=is_half)

    def forward(self, batch: Any, read: Callable[[Any], Any], expected_gradient: Tensor | None = None) -> Any:
        with self._autocast():
            return read(self._head(batch))

    def _head(self, batch: Any) -> Any:
        return self.model


class ProcessorNetwork(EagerNetwork):
    """A transformers model that is called with `Batch.model_inputs`."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype)
        for index, block in enumerate(blocks(model).values()):
            block.forward = partial(self._run_block, index, block)

    def _head(self, batch: Batch) -> FullHead:
        """Most positions hold an image or a prompt, so the output layer gets only those that predict a target."""
        narrowed = False

        def narrow(layer: Any, arguments: tuple[Tensor, ...]) -> Any:
            nonlocal narrowed
            if arguments and arguments[0].shape[:-1] == batch.input_ids.shape:
                narrowed = True
                return (arguments[0].flatten(0, 1)[batch.target_positions][None], *arguments[1:])

        with self.model.get_output_embeddings().register_forward_pre_hook(narrow):
            logits = self.model(**batch.model_inputs, use_cache=False).logits
        positions = torch.arange(len(batch.target_ids), device=logits.device) if narrowed else batch.target_positions
        return FullHead(replace(batch, target_positions=positions), logits)

    def _run_block(self, index: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(type(block).forward, block, **kwargs)
        return (
            self.activation_policy.run(index, index, block, run, args, False) if torch.is_grad_enabled() else run(*args)
        )
