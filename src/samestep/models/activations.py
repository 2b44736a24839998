"""Activation checkpointing and activation offloading for a model's blocks."""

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

from samestep.devices import is_gpu

# Selective checkpointing saves the outputs of matrix products and attention, which are the most expensive to recompute.
_SAVED_OPERATIONS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", "aten::_grouped_mm", "aten::_scaled_dot_product")
_MIN_OFFLOAD_BYTES = 4096
#: True in a block whose matrix products are saved for its recomputation, and so must not be overwritten.
products_are_saved: ContextVar[bool] = ContextVar("products_are_saved", default=False)


@dataclass(frozen=True)
class ActivationPolicy:
    recompute: str = "none"
    every: int = 2  # `selective` checkpoints every n-th block
    swap: bool = False  # whether saved activations are offloaded to the host
    #: If given, `selective` checkpoints the first this many blocks of a forward pass instead. They are recomputed
    #: after the backward pass has freed the later blocks' activations, so recomputing adds nothing to the peak.
    first: int | None = None

    def run(
        self, index: int, position: int, block: nn.Module, forward: Callable[..., Any], args: Any, compiled: bool
    ) -> Any:
        """Runs a block. `index` is its number in the model, and `position` its number in this forward pass."""
        selected = index % self.every == 0 if self.first is None else position < self.first
        with _offloading(block) if self.swap else nullcontext():
            if self.recompute == "full" or (self.recompute == "selective" and selected):
                return checkpoint(forward, *args, use_reentrant=False)
            # Under torch.compile, an activation memory budget does this.
            if self.recompute == "operations" and not compiled:
                contexts = partial(create_selective_checkpoint_contexts, _save_matmuls)
                return checkpoint(
                    partial(_with_saved_products, forward), *args, use_reentrant=False, context_fn=contexts
                )
            return forward(*args)


def _with_saved_products(forward: Callable[..., Any], *args: Any) -> Any:
    token = products_are_saved.set(True)
    try:
        return forward(*args)
    finally:
        products_are_saved.reset(token)


def _save_matmuls(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = operation.name()
    keep = name.startswith(_SAVED_OPERATIONS) or any(
        part in name for part in ("varlen_attn", "efficient_attention", "grouped_linear")
    )
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _offloading(block: nn.Module) -> AbstractContextManager[Any]:
    """Offloads saved tensors, except weights. Whole storages are copied, so that views of one are copied once."""
    weights = {weight.untyped_storage() for weight in block.parameters() if type(weight) is nn.Parameter}
    offloaded: WeakKeyDictionary[Any, _OffloadedStorage] = WeakKeyDictionary()

    def pack(tensor: Tensor) -> Any:
        if type(tensor) is not Tensor or isinstance(tensor._base, nn.Parameter):
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage in weights or storage.nbytes() < _MIN_OFFLOAD_BYTES:
            return tensor.detach()
        if storage not in offloaded:
            offloaded[storage] = _OffloadedStorage(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
        return partial(offloaded[storage].view, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved if isinstance(saved, Tensor) else saved())


class _OffloadedStorage:
    def __init__(self, content: Tensor) -> None:
        self._device, self._copied = content.device, None
        self._content = torch.empty_like(content, device="cpu", pin_memory=is_gpu(content.device))
        if not is_gpu(content.device):
            self._content.copy_(content)
            return
        stream = _copy_stream(self._device)  # so that the copy overlaps with the forward pass
        stream.wait_stream(torch.accelerator.current_stream())
        with stream:
            self._content.copy_(content, non_blocking=True)
        content.record_stream(stream)
        self._copied = stream.record_event()

    def view(self, dtype: torch.dtype, *geometry: Any) -> Tensor:
        if self._copied is not None:
            torch.accelerator.current_stream().wait_event(self._copied)
        self._content = self._content.to(self._device, non_blocking=is_gpu(self._device))
        return self._content.new_empty(0, dtype=dtype).set_(self._content.untyped_storage(), *geometry)


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.Stream(device)
