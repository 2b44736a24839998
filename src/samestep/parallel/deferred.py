"""Linear layers that defer their weight gradients, for the zero-bubble pipeline schedule.

The backward pass computes only the input's gradient, which the previous stage is waiting for. The weight's gradient
is computed later, in a pipeline bubble. Until then, each layer's input and output gradient stay in memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DeferredGradient = tuple[Any, Tensor, Tensor]  # the weight's address, the layer's input, and its output's gradient

_deferred: list[list[DeferredGradient]] = []  # global, since a compiled graph cannot reach any other state


def _address(weight: Tensor) -> tuple[Any, Any]:
    """Identifies a weight by its memory. Unlike `data_ptr`, this also works on the planner's fake tensors."""
    return weight.untyped_storage(), weight.storage_offset()


class DeferredWeightGradients:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        layers = (module for block in blocks for module in block.modules() if type(module) is nn.Linear)
        self._layers = [layer for layer in layers if layer.weight.requires_grad]
        for layer in self._layers:
            layer.__class__ = _DeferringLinear  # a `forward` per layer would compile each block separately

    @contextmanager
    def recording(self) -> Iterator[list[DeferredGradient]]:
        """Collects the gradients that a backward pass defers."""
        _deferred.append([])
        try:
            yield _deferred[-1]
        finally:
            _deferred.pop()

    def backward_weight(self, deferred: list[DeferredGradient]) -> None:
        """Computes the deferred gradients. FSDP must not have resharded the weights since the backward pass."""
        weights = {_address(layer.weight): layer.weight for layer in self._layers}
        while deferred:
            address, inputs, gradient = deferred.pop()
            torch.autograd.backward(weights[address], gradient.flatten(0, -2).T @ inputs.flatten(0, -2))


class _DeferringLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = _DeferringMatmul.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


def defer_weight_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor, compiled: bool) -> Tensor:
    """Records the operands, as copies if compiled code would reuse their buffers. Returns the input's gradient."""
    operands = (inputs.clone(), gradient.clone()) if compiled else (inputs.detach(), gradient.detach())
    _deferred[-1].append((_address(weight), *operands))
    return gradient @ weight


_defer = torch.library.custom_op("samestep::defer_weight_gradient", defer_weight_gradient, mutates_args=())


@_defer.register_fake
def _(gradient: Tensor, inputs: Tensor, weight: Tensor, compiled: bool) -> Tensor:
    return inputs.new_empty(inputs.shape)


class _DeferringMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return F.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        compiled = torch.compiler.is_compiling()
        if not ctx.needs_input_grad[0]:  # no stage waits for this layer, and the compiler would drop the call
            return None, gradient.flatten(0, -2).T @ inputs.flatten(0, -2)  # type: ignore[return-value]
        return (_defer if compiled else defer_weight_gradient)(gradient, inputs, weight, compiled), None
