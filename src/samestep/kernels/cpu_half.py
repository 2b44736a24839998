"""Half-precision matrix products on a CPU that has no instructions for them.

There torch multiplies bf16 and fp16 in plain loops, many times slower than its BLAS multiplies fp32.
So the operands are converted to fp32, and the result is rounded once. The instructions compute the
same thing, since they too accumulate in fp32.

The replacements are registered with torch's dispatcher, which is the one place that the backward
pass, autocast and the compiler's generated code all go through.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# One of a dtype's instruction sets is enough. "bf16" is ARM's name.
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16", "avx512_fp16")}
# Attention's forward kernel converts its blocks to fp32 by itself.
_OPERATORS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_dot_product_flash_attention_for_cpu_backward)


def has_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for `dtype`, and torch has oneDNN to use them."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in _INSTRUCTIONS[dtype])


@contextmanager
def multiplying_in_fp32(dtype: torch.dtype) -> Iterator[None]:
    """Within the block, the whole process computes products of `dtype` on the CPU in fp32."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in _OPERATORS:
                for overload in (getattr(operator, name) for name in ("default", "out") if hasattr(operator, name)):
                    kernel = partial(_in_fp32, dtype, operator, torch.library.get_kernel(overload, "CPU"))
                    library.impl(overload, kernel, "CPU", with_keyset=True, allow_override=True)
        yield


@torch.compiler.disable  # after a graph break, the compiler would trace this as if it were the model's code
def _in_fp32(dtype: torch.dtype, operator: Any, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != dtype or args[1].dtype != dtype:
        return original.call_boxed(keys, *args, **kwargs)

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

    out = kwargs.pop("out", None)
    result = operator(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    if out is not None:
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return result.to(dtype) if isinstance(result, Tensor) else tuple(part.to(dtype) for part in result)
