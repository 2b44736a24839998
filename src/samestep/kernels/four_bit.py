"""Frozen weights in 4 bits: bitsandbytes' NF4, and the MXFP4 of gpt-oss.

A weight is packed into one flat tensor of bytes, with a scale for each block and then two codes per byte. FSDP and
checkpoints can therefore treat it like any other parameter, whatever the matrix's size. Only bitsandbytes' operators
are used. Its layers keep state outside their parameters, and on some CPUs an evaluation zeroes their later gradients.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.errors import InputError, first_line

BLOCK_SIZES = {"nf4": 64, "mxfp4": 32}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of MXFP4's codes. The fourth bit is the sign
_CHUNK = 1 << 20  # elements that are quantized at once, which bounds the temporary memory


class Packing(NamedTuple):
    """How one weight is packed."""

    kind: str  # a key of BLOCK_SIZES
    scale_dtype: torch.dtype
    shape: tuple[int, ...]  # (..., outputs, inputs), so that blocks run along the inputs
    transposed: bool = False  # whether the model holds it as (..., inputs, outputs)

    @property
    def nbytes(self) -> int:
        block = BLOCK_SIZES[self.kind]
        return -(-math.prod(self.shape) // block) * (self.scale_dtype.itemsize + block // 2)


def pack(weight: Tensor, packing: Packing) -> Tensor:
    """Quantizes a full weight on the CPU, so that the result depends on neither the device nor the layout."""
    flat = (weight.mT if packing.transposed else weight).flatten()
    block, quantize = BLOCK_SIZES[packing.kind], _quantize_nf4 if packing.kind == "nf4" else _quantize_mxfp4
    parts = [quantize(F.pad(chunk.float(), (0, -len(chunk) % block)).view(-1, block)) for chunk in flat.split(_CHUNK)]
    scales = torch.cat([scales for _, scales in parts]).to(packing.scale_dtype)
    return torch.cat([scales.view(torch.uint8), *(codes.flatten() for codes, _ in parts)])


def unpack(packed: Tensor, packing: Packing, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dequantized weight, with the shape that the model gives it."""
    matrix = _dequantize(packed, packed.new_empty(0, dtype=dtype), *packing[:3])
    return matrix.mT if packing.transposed else matrix


def as_quantized(weight: Tensor, packing: Packing) -> Tensor:
    """The values that `weight` has after quantization, in fp32."""
    return unpack(pack(weight, packing), packing)


class PackedLinear(torch.autograd.Function):
    """`hidden @ weight.T`. The backward pass dequantizes the weight again, so that only its packed form is kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, packed: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        ctx.save_for_backward(packed)
        return F.linear(hidden, _dequantize(packed, hidden, *packing[:3]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (packed,) = ctx.saved_tensors
        return gradient @ _dequantize(packed, gradient, *ctx.packing[:3]), None, None


@cache
def bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError as error:
        raise InputError(
            f"4-bit weights need bitsandbytes ({first_line(error)}): pip install 'samestep[bitsandbytes]'"
        ) from None
    return bitsandbytes


@torch.library.custom_op("samestep::dequantize", mutates_args=())
def _dequantize(packed: Tensor, operand: Tensor, kind: str, scale_dtype: torch.dtype, shape: list[int]) -> Tensor:
    """The result has the dtype of `operand`, the tensor that it will be multiplied with.

    Depending on that tensor also keeps the compiler from merging the calls of the forward and the backward pass, which
    would keep every dequantized weight in memory between them.
    """
    block, numel = BLOCK_SIZES[kind], math.prod(shape)
    blocks = -(-numel // block)
    scales, codes = packed.split([blocks * scale_dtype.itemsize, blocks * block // 2])
    scales = scales.view(scale_dtype).float()
    if kind == "nf4":
        bitsandbytes()  # the import registers the operator
        values = torch.ops.bitsandbytes.dequantize_4bit(codes, scales, block, kind, (blocks, block), operand.dtype)
    else:
        values = F.embedding(codes.int(), _e2m1_pairs(packed.device, operand.dtype)).view(blocks, block)
        values.mul_(scales[:, None])
    return values.view(-1)[:numel].view(shape)


@_dequantize.register_fake
def _(packed: Tensor, operand: Tensor, kind: str, scale_dtype: torch.dtype, shape: list[int]) -> Tensor:
    return operand.new_empty(shape)


def _quantize_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    bitsandbytes()
    return torch.ops.bitsandbytes.quantize_4bit(blocks, blocks.shape[1], "nf4", torch.uint8)


def _quantize_mxfp4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """This only repacks weights that were published in MXFP4, whose values it reproduces exactly."""
    magnitudes, grid = blocks.abs(), torch.tensor(_E2M1)
    scales = torch.exp2(torch.frexp(magnitudes.amax(dim=1)).exponent - 3.0)  # puts the largest value at 4 or 6
    codes = torch.bucketize(magnitudes / scales[:, None], (grid[:-1] + grid[1:]) / 2, out_int32=True) + 8 * (blocks < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales


@cache
def _e2m1_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The two values that each byte stands for, with the low four bits first."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    return torch.cartesian_prod(values, values).flip(1).to(device, dtype)
