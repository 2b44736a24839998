"""For the zero-bubble schedule: linear layers whose backward pass puts off their weight's gradient."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Debt = tuple[Any, Tensor, Tensor]  # the weight's address, the layer's input, and its output's gradient

_debts: list[list[Debt]] = []  # global, since a compiled graph can reach nothing else


def _address(weight: Tensor) -> tuple[Any, Any]:
    """Identifies a weight by its memory. Unlike `data_ptr`, this also works on the planner's fake tensors."""
    return weight.untyped_storage(), weight.storage_offset()


class DeferredWeightGradients:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        layers = (module for block in blocks for module in block.modules() if type(module) is nn.Linear)
        self._layers = [layer for layer in layers if layer.weight.requires_grad]
        for layer in self._layers:
            layer.__class__ = _DeferringLinear  # a `forward` in each layer would make each block a graph of its own

    @contextmanager
    def noting(self) -> Iterator[list[Debt]]:
        """Around a backward pass."""
        _debts.append([])
        try:
            yield _debts[-1]
        finally:
            _debts.pop()

    def pay(self, debts: list[Debt]) -> None:
        """The weights are still gathered, where the backward pass met them."""
        weights = {_address(layer.weight): layer.weight for layer in self._layers}
        while debts:
            address, inputs, gradient = debts.pop()
            torch.autograd.backward(weights[address], gradient.flatten(0, -2).T @ inputs.flatten(0, -2))


class _DeferringLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = _Product.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


def note_debt(gradient: Tensor, inputs: Tensor, weight: Tensor, compiled: bool) -> Tensor:
    """The input's gradient. Compiled code reuses its buffers, so there the debt takes copies."""
    kept = (inputs.clone(), gradient.clone()) if compiled else (inputs.detach(), gradient.detach())
    _debts[-1].append((_address(weight), *kept))
    return gradient @ weight


_put_off = torch.library.custom_op("samestep::put_off", note_debt, mutates_args=())


@_put_off.register_fake
def _(gradient: Tensor, inputs: Tensor, weight: Tensor, compiled: bool) -> Tensor:
    return inputs.new_empty(inputs.shape)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return F.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        compiled = torch.compiler.is_compiling()
        if not ctx.needs_input_grad[0]:  # nobody waits for this layer, and the compiler would drop the note
            return None, gradient.flatten(0, -2).T @ inputs.flatten(0, -2)  # type: ignore[return-value]
        return (_put_off if compiled else note_debt)(gradient, inputs, weight, compiled), None
