"""How long an attention kernel takes, forward and backward, on a made-up pass."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from samestep.kernels.attention import AttentionMask, ScoreMod

_WARM_UPS, _REPEATS = 2, 5


@dataclass(frozen=True)
class AttentionWork:
    tokens: int
    longest: int
    heads: int
    key_heads: int
    width: int
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False


def seconds(kernel: Callable[..., Tensor], work: AttentionWork, device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few calls. Raises what the kernel raises."""
    lengths = np.random.default_rng(0).lognormal(np.log(work.longest / 6), 1.1, work.tokens)
    ends = np.cumsum(lengths.clip(2, work.longest).astype(np.int64))
    on_host = torch.tensor([0, *ends[ends < work.tokens].tolist(), work.tokens], dtype=torch.int32)
    sees = AttentionMask(on_host.to(device), on_host, work.longest, work.window, work.chunk)
    draw = torch.Generator(device).manual_seed(0)
    query, key, value, gradient = (
        torch.randn(1, work.tokens, heads, work.width, generator=draw, device=device, dtype=dtype)
        for heads in (work.heads, work.key_heads, work.key_heads, work.heads)
    )
    inputs = [tensor.transpose(1, 2).requires_grad_() for tensor in (query, key, value)]
    scores = ScoreMod(softcap=work.softcap, sinks=query.new_zeros(work.heads) if work.sinks else None)
    times = []
    for _ in range(_WARM_UPS + _REPEATS):
        began = time.perf_counter()
        torch.autograd.grad(kernel(*inputs, sees, scores), inputs, gradient)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times[_WARM_UPS:])
