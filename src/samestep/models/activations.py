"""What a block keeps for its backward pass, and where."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

# Dear to make again, and small beside all that is made between them.
_KEPT_OPERATIONS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "aten::_grouped_mm", "aten::_scaled_dot_product")
_SMALLEST_SWAP_BYTES = 4096
#: True in a block whose matrix products are saved for its recomputation, and so must not be overwritten.
products_are_saved: ContextVar[bool] = ContextVar("products_are_saved", default=False)


@dataclass(frozen=True)
class ActivationPolicy:
    recompute: str = "none"
    every: int = 2  # of selective
    swap: bool = False
    #: If given, selective checkpoints this many blocks, the first that a forward pass runs. They are recomputed
    #: after the backward pass has freed the later blocks' activations, so recomputing adds nothing to the peak.
    first: int | None = None

    def run(
        self, index: int, position: int, block: nn.Module, forward: Callable[..., Any], args: Any, compiled: bool
    ) -> Any:
        """`index` counts the model's blocks, and `position` those that this forward pass has run.

        The compiler does its own recomputation by operation: see `samestep.engine.parallelize`.
        """
        selected = index % self.every == 0 if self.first is None else position < self.first
        with _swapping(block) if self.swap else nullcontext():
            if self.recompute == "full" or (self.recompute == "selective" and selected):
                return checkpoint(forward, *args, use_reentrant=False)
            if self.recompute == "operations" and not compiled:
                contexts = partial(create_selective_checkpoint_contexts, _keep_products)
                return checkpoint(partial(_saving_products, forward), *args, use_reentrant=False, context_fn=contexts)
            return forward(*args)


def _saving_products(forward: Callable[..., Any], *args: Any) -> Any:
    token = products_are_saved.set(True)
    try:
        return forward(*args)
    finally:
        products_are_saved.reset(token)


def _keep_products(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = operation.name()
    keep = name.startswith(_KEPT_OPERATIONS) or any(
        part in name for part in ("varlen_attn", "efficient_attention", "grouped_linear")
    )
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _swapping(block: nn.Module) -> AbstractContextManager[Any]:
    """Saved tensors go to the host by storage, so that views of one travel once. Weights stay."""
    weights = {weight.untyped_storage() for weight in block.parameters() if type(weight) is nn.Parameter}
    swapped: WeakKeyDictionary[Any, _OnHost] = WeakKeyDictionary()

    def pack(tensor: Tensor) -> Any:
        if type(tensor) is not Tensor or isinstance(tensor._base, nn.Parameter):
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage in weights or storage.nbytes() < _SMALLEST_SWAP_BYTES:
            return tensor.detach()
        if storage not in swapped:
            swapped[storage] = _OnHost(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
        return partial(swapped[storage].view, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept if isinstance(kept, Tensor) else kept())


class _OnHost:
    def __init__(self, content: Tensor) -> None:
        self._device, self._arrived = content.device, None
        self._content = torch.empty_like(content, device="cpu", pin_memory=content.is_cuda)
        if not content.is_cuda:
            self._content.copy_(content)
            return
        stream = _copy_stream(self._device)  # so that the forward pass goes on meanwhile
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._content.copy_(content, non_blocking=True)
        content.record_stream(stream)
        self._arrived = stream.record_event()

    def view(self, dtype: torch.dtype, *geometry: Any) -> Tensor:
        if self._arrived is not None:
            torch.cuda.current_stream().wait_event(self._arrived)
        self._content = self._content.to(self._device, non_blocking=self._device.type == "cuda")
        return self._content.new_empty(0, dtype=dtype).set_(self._content.untyped_storage(), *geometry)


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
