"""peft's LoRA layer with a forward method that moves less memory. It is a separate module as peft imports slowly."""

from typing import Any

import torch
import torch.nn.functional as F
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
        dropped = self.lora_dropout["default"](cast)
        low_rank = a(dropped) * self.scaling["default"]
        if self.lora_magnitude_vector:
            return self._dora(x, dropped, b(low_rank))
        # The in-place addition is useless under the compiler, and wrong for a saved product or another layer class.
        is_plain = (type(base) is nn.Linear or hasattr(base, "weight_packed")) and type(b) is nn.Linear
        if torch.compiler.is_compiling() or products_are_saved.get() or not is_plain:
            output = base(x)
            return (output + b(low_rank)).to(output.dtype)
        # A 2-D output is not a view. Writing into a view would make the backward pass copy the gradient.
        output = base(x.reshape(-1, x.shape[-1]))
        output.addmm_(low_rank.reshape(-1, low_rank.shape[-1]).to(output.dtype), b.weight.T.to(output.dtype))
        return output.view(*x.shape[:-1], output.shape[-1])

    def _dora(self, x: Tensor, dropped: Tensor, update: Tensor) -> Tensor:
        """Rescales each row of the adapted weight to its trained magnitude. As in peft, the norm has no gradient.

        peft gets B @ A by running an identity matrix through both, which takes the square of the input's width.
        """
        base: Any = self.base_layer
        parts: tuple[Any, ...] = self.lora_A, self.lora_B, self.lora_magnitude_vector
        a, b, magnitude = (part["default"].weight for part in parts)
        weight = base.weight.T if self.fan_in_fan_out else base.weight
        with torch.no_grad():
            adapted = torch.addmm(weight, b.to(weight.dtype), a.to(weight.dtype), alpha=self.scaling["default"])
            norm = torch.linalg.vector_norm(adapted, dim=1, dtype=torch.float32)
        output, change = base(x), magnitude / norm - 1
        if self.training and not isinstance(self.lora_dropout["default"], nn.Identity):
            product = F.linear(dropped, weight.to(dropped.dtype))
        else:
            product = output if base.bias is None else output - base.bias.to(output.dtype)
        # The factor is near 1, where half precision would round its change away.
        return (output + update + change.to(output.dtype) * (product + update)).to(output.dtype)
