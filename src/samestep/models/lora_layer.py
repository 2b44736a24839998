"""peft's LoRA layer with a forward method that moves less memory. It is a separate module as peft imports slowly."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

from samestep.models.activations import products_are_saved


class LoraLinear(Linear):
    """Supports only the single plain adapter that `samestep.models.lora.inject` adds.

    peft scales B's output and then adds it to the base layer's, and both are as wide as the layer.
    Here the scale goes on A's narrow output, and B's product accumulates into the base layer's output.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return super().forward(x, *args, **kwargs)
        base, a, b = self.base_layer, self.lora_A["default"], self.lora_B["default"]
        assert isinstance(a, nn.Linear) and isinstance(b, nn.Linear)
        cast = x if x.dtype == a.weight.dtype else x.to(a.weight.dtype)
        low_rank = a(self.lora_dropout["default"](cast)) * self.scaling["default"]
        # The in-place addition is useless under the compiler, and wrong for a saved product or another layer class.
        is_plain = (type(base) is nn.Linear or hasattr(base, "weight_packed")) and type(b) is nn.Linear
        if torch.compiler.is_compiling() or products_are_saved.get() or not is_plain:
            output = base(x)
            return (output + b(low_rank)).to(output.dtype)
        # A 2-D output is not a view. Writing into a view would make the backward pass copy the gradient.
        output = base(x.reshape(-1, x.shape[-1]))
        output.addmm_(low_rank.reshape(-1, low_rank.shape[-1]).to(output.dtype), b.weight.T.to(output.dtype))
        return output.view(*x.shape[:-1], output.shape[-1])
