"""A user's module, which runs its own forward under autocast."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from samestep.kernels.compiler import for_any_length
from samestep.models.activations import ActivationPolicy
from samestep.models.network import block_forward
from samestep.types import Batch


class EagerNetwork(nn.Module):
    """Has the interface of `models.network.Network`. Its head is the model itself, which the objective runs."""

    has_media = True
    #: See `BatchingConfig.overhead_tokens`.
    overhead_tokens: int | None = None

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, blocks: Sequence[nn.Module] = ()) -> None:
        """`blocks` are the units of activation checkpointing and compilation."""
        super().__init__()
        self.model, self.blocks, self.activation_policy = model, list(blocks), ActivationPolicy()
        is_half = dtype != torch.float32
        self._autocast = partial(torch.autocast, device.type, dtype if is_half else None, enabled=is_half)
        self._block_forward: Callable[..., Any] = block_forward

    def compile_blocks(self) -> None:
        self._block_forward = for_any_length(block_forward)  # the block is an argument, so equal blocks share a graph

    def forward(self, batch: Any, read: Callable[[Any], Any], expected_gradient: Tensor | None = None) -> Any:
        with self._autocast(), self._wrapped_blocks():
            return read(self._head(batch))

    def unpacked(self) -> AbstractContextManager[Any]:
        return self._autocast()

    def run_model(self, arguments: dict[str, Any], batch: Batch) -> Any:
        return self.model(**{**batch.model_inputs, **arguments})

    def _head(self, batch: Any) -> Any:
        return self.model

    @contextmanager
    def _wrapped_blocks(self) -> Iterator[None]:
        """Only for one forward pass with gradients, so that the user's module is left as it was."""
        blocks, positions = self.blocks if torch.is_grad_enabled() else [], count()
        replaced = [vars(block).get("forward") for block in blocks]  # as some libraries do

        def run_block(index: int, /, *args: Any, **kwargs: Any) -> Any:
            forward = partial(replaced[index] or partial(self._block_forward, blocks[index]), **kwargs)
            return self.activation_policy.run(index, next(positions), blocks[index], forward, args, compiled=False)

        for index, block in enumerate(blocks):
            block.forward = partial(run_block, index)
        try:
            yield
        finally:
            for block, forward in zip(blocks, replaced, strict=True):
                del block.forward
                if forward is not None:
                    block.forward = forward
