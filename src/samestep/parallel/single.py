"""One device, with no process group."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn


class SingleDevice:
    """In half precision the model holds working copies, cast once a step and not once a pass."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.weights: dict[str, nn.Parameter] = {}
        self.copies: dict[str, Tensor] = {}
        self._written: Collection[str] = ()
        working: dict[int, nn.Parameter] = {}  # by the meta parameter, so that tied weights stay tied
        for name, empty in list(model.named_parameters(remove_duplicate=False)):
            if id(empty) not in working:
                working[id(empty)] = self._allocate(name, empty, device, dtype)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, working[id(empty)])
        for name, buffer in model.named_buffers(remove_duplicate=False):  # `model.to` fails on fake parameters
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer.to(device))

    def before_pass(self, last: bool) -> None:
        """Gradients are whole as soon as they are made."""

    def skip_once(self, names: Collection[str]) -> None:
        """An update has just written these copies, so the next refresh leaves them alone."""
        self._written = names

    @torch.no_grad()
    def refresh(self) -> None:
        stale, self._written = [name for name in self.copies if name not in self._written], ()
        if stale:
            torch._foreach_copy_([self.copies[name] for name in stale], [self.weights[name] for name in stale])

    def _allocate(self, name: str, empty: nn.Parameter, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
        kind = dtype if empty.is_floating_point() else empty.dtype
        copy = self.weights[name] = nn.Parameter(
            torch.empty_like(empty, device=device, dtype=kind), empty.requires_grad
        )
        if empty.requires_grad and dtype != torch.float32:
            master = self.weights[name] = nn.Parameter(torch.empty_like(copy, dtype=torch.float32))
            copy.register_post_accumulate_grad_hook(partial(_hand_over, master))
            self.copies[name] = copy
        return copy


def _hand_over(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    if gradient is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
