"""Training on one device, with no process group.

In half precision the model holds working copies of the fp32 master weights. They take 2 more bytes per parameter, and
are cast once per step instead of once per micro-batch. Their gradients are added to the masters' in fp32.
"""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from samestep.parallel.sharding import set_tensor
from samestep.types import Placement


class SingleDevice(Placement):
    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype, fp32_masters: bool = True) -> None:
        """Without `fp32_masters`, the optimizer gets the model's own memory. Gradients are still added in fp32."""
        self._fp32_masters = fp32_masters
        self.weights: dict[str, nn.Parameter] = {}
        self.copies: dict[str, Tensor] = {}
        self._written: Collection[str] = ()
        working: dict[int, nn.Parameter] = {}  # by the meta parameter, so that tied weights stay tied
        for name, on_meta in list(model.named_parameters(remove_duplicate=False)):
            if id(on_meta) not in working:
                working[id(on_meta)] = self._allocate(name, on_meta, device, dtype)
            set_tensor(model, name, working[id(on_meta)])
        for name, buffer in model.named_buffers(remove_duplicate=False):  # `model.to` fails on fake parameters
            set_tensor(model, name, buffer.to(device))

    def skip_once(self, names: Collection[str]) -> None:
        """The optimizer has just written these working copies, so the next refresh skips them."""
        self._written = names

    @torch.no_grad()
    def refresh(self) -> None:
        stale, self._written = [name for name in self.copies if name not in self._written], ()
        if stale:
            torch._foreach_copy_([self.copies[name] for name in stale], [self.weights[name] for name in stale])

    def _allocate(self, name: str, on_meta: nn.Parameter, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
        copy_dtype = dtype if on_meta.is_floating_point() else on_meta.dtype
        storage = torch.empty_like(on_meta, device=device, dtype=copy_dtype)
        copy = self.weights[name] = nn.Parameter(storage, on_meta.requires_grad)
        if on_meta.requires_grad and dtype != torch.float32:
            if self._fp32_masters:
                storage, self.copies[name] = torch.empty_like(copy, dtype=torch.float32), copy
            master = self.weights[name] = nn.Parameter(storage)
            master.grad_dtype = torch.float32
            copy.register_post_accumulate_grad_hook(partial(_accumulate_into, master))
        return copy


def _accumulate_into(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    if gradient is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
