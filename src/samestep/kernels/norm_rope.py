"""RMSNorm and RoPE with little memory traffic, for eager blocks (`layout.kernels.layers: lean`)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    if hidden.device.type == "cpu" and hidden.dtype == torch.float32:  # where torch has no fused kernel
        return RMSNorm.apply(hidden, weight, eps)
    return F.rms_norm(hidden, weight.shape, weight, eps)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate element i of each head with element i + dim / 2. `cos` and `sin` are (rows, tokens, dim)."""
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    first, second = sin.chunk(2, dim=-1)
    return _Rotation.apply(query, cos, -first, second), _Rotation.apply(key, cos, -first, second)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = (norm.square() / len(weight) + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        gradient, output_mask = gradient.contiguous(), [True, ctx.needs_input_grad[1], False]
        # This is LayerNorm's fused kernel with a mean of 0. The term that it subtracts for the mean is added back.
        d_hidden, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, torch.zeros_like(scale), scale.contiguous(), weight, None, output_mask
        )
        return d_hidden.add_((gradient @ weight).unsqueeze(-1) * scale / len(weight)), d_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin_first: Tensor, sin_second: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin_first, sin_second)
        return _rotate(heads, cos, sin_first, sin_second)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin_first, sin_second = ctx.saved_tensors
        return _rotate(gradient, cos, sin_second, sin_first), None, None, None


def _rotate(heads: Tensor, cos: Tensor, sin_first: Tensor, sin_second: Tensor) -> Tensor:
    half, result = heads.shape[-1] // 2, heads * cos
    result[..., :half].addcmul_(heads[..., half:], sin_first)
    result[..., half:].addcmul_(heads[..., :half], sin_second)
    return result
