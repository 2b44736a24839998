"""A linear layer's forward and backward matmuls in fp8, through torchao, with one scale for each tensor."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

#: Every dimension of an fp8 matmul must be a multiple of this.
MULTIPLE = 16


def product(emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """`(hidden, weight) -> hidden @ weight.T`. Emulated, it rounds the same way and multiplies in fp32."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    # torchao's module is not used, because replacing the layer would lose its hooks and adapters.
    config = Float8LinearConfig(emulate=emulate)
    products = Float8Linear(MULTIPLE, MULTIPLE, config=config, device=torch.device("meta")).linear_mm_config

    def multiply(hidden: Tensor, weight: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        count = rows.shape[0]
        if count % MULTIPLE:  # packed micro-batches are padded already
            rows = F.pad(rows, (0, 0, 0, -count % MULTIPLE))
        result = matmul_with_hp_or_float8_args.apply(rows, weight.t(), products, config)
        return result[:count].view(*hidden.shape[:-1], weight.shape[0])

    return multiply
