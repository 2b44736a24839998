"""Ranks the attention kernels that this machine has, by timing them on the model's shapes."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from samestep import storage
from samestep.config import Config
from samestep.data.cache import cache_root
from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.engine.hardware import device_name
from samestep.engine.layout import Layout
from samestep.errors import first_line
from samestep.kernels import attention
from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.models.network import Network
from samestep.models.packed import KERNELS
from samestep.null_gpu import read_or_assume

log = logging.getLogger(__name__)

# cuDNN is left out: torch does not use it for packed documents, and a fault in it would end the process.
_AUTO = ("flash4", "flash3", "flash", "flex", "efficient")
_FORMAT = 1  # of the stored timings
_MAX_TOKENS = 16384
_CLEARLY_FASTER = 0.95  # a smaller gain may be noise, so the earlier kernel in the list wins
_FAILED = 1 << 60
_WARM_UPS, _REPEATS = 2, 5


@dataclass(frozen=True)
class AttentionShape:
    tokens: int
    longest: int
    heads: int
    key_heads: int
    width: int
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False


def rank_attention(
    network: Network, world: World, config: Config, layout: Layout, dtype: torch.dtype, compile: bool
) -> list[str]:
    """The attention kernels to try, the best first."""
    requested = config.layout.kernels
    missing = world.all_reduce_max([not attention.is_available(name, world.device, dtype) for name in _AUTO])
    available = [name for name, is_missing in zip(_AUTO, missing, strict=True) if not is_missing]
    if layout.bitwise and "flex" in available:  # it is compiled
        available.remove("flex")
    expanded = (available if name == "auto" else [name] for name in requested.attention)
    names = list(dict.fromkeys(chain.from_iterable(expanded)))
    shape = _attention_shape(network.model, world, layout.micro_batch_tokens, network.longest_document)
    is_auto = requested.attention == ["auto"]
    if is_auto and (network.bidirectional_images or (shape and (shape.softcap or shape.sinks or shape.chunk))):
        names = [name for name in names if name == "flex"]  # no other fused kernel has these features
    if layout.attention != "auto":  # a resumed run keeps the kernel that it chose on this hardware
        return [layout.attention, *(name for name in names if name != layout.attention)]
    # Timing compiles FlexAttention, so a run that is too short to compile is not timed either.
    if shape is None or len(names) < 2 or requested.deterministic or layout.bitwise or (is_auto and not compile):
        return names
    return _fastest_first(names, shape, world, dtype)


def _attention_shape(model: Any, world: World, tokens: int, longest: int) -> AttentionShape | None:
    """The shape of the model's most expensive attention layer, or None if its config does not give it."""
    config = model.config.get_text_config()
    fields = config.to_dict()  # reading an attribute that varies by layer would raise

    def setting(name: str) -> Any:
        value = fields.get(config.attribute_map.get(name, name))
        return value if isinstance(value, int | float) and value > 0 else None

    heads, hidden = setting("num_attention_heads"), setting("hidden_size")
    if not heads or not hidden:
        return None
    (sinks,) = world.all_reduce_max([any(name.endswith(".sinks") for name, _ in model.named_parameters())])
    spans = setting("sliding_window"), setting("attention_chunk_size")
    window, chunk = (size if size and size < longest else None for size in spans)
    return AttentionShape(
        tokens=max(longest, min(tokens, _MAX_TOKENS)),
        longest=longest,
        heads=heads,
        key_heads=setting("num_key_value_heads") or heads,
        width=setting("head_dim") or hidden // heads,
        window=None if "full_attention" in (fields.get("layer_types") or ()) else window,
        chunk=chunk,
        softcap=setting("attn_logit_softcapping"),
        sinks=bool(sinks),
    )


def _fastest_first(names: Sequence[str], shape: AttentionShape, world: World, dtype: torch.dtype) -> list[str]:
    """Sort by the slowest rank's time. Kernels that failed come last, and the probe reports why if it reaches them."""
    slowest = world.all_reduce_max([_microseconds(name, shape, world.device, dtype) for name in names])
    times = dict(zip(names, slowest, strict=True))
    results = (f"{name} {'failed' if t == _FAILED else f'{t / 1000:.2f} ms'}" for name, t in times.items())
    log.info(f"Attention time per layer and micro-batch: {', '.join(results)}")
    remaining, order = list(names), []
    while remaining:
        best = min(times[name] for name in remaining)
        order.append(next(name for name in remaining if times[name] * _CLEARLY_FASTER <= best))
        remaining.remove(order[-1])
    return order


def _microseconds(name: str, shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> int:
    """Cached for each device and shape, so that later runs start quickly and choose the same kernel."""
    key = json.dumps([_FORMAT, name, asdict(shape), device_name(device), str(dtype), torch.__version__])
    file = cache_root() / "timings" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads(file.read_text())["microseconds"])
    try:
        attention.activate(name)
        measured = read_or_assume(round(_time_kernel(KERNELS[name], shape, device, dtype) * 1e6), 1000)
    except Exception as error:  # whatever this kernel raises, another may work
        log.debug("%s attention failed: %s", name, first_line(error))
        return _FAILED
    with suppress(OSError):  # the next run then measures it again
        file.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(file, json.dumps({"of": key, "microseconds": measured}))
    return measured


def _time_kernel(
    kernel: Callable[..., torch.Tensor], shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> float:
    """The best of a few forward and backward passes, on random documents."""
    lengths = np.random.default_rng(0).lognormal(np.log(shape.longest / 6), 1.1, shape.tokens)
    ends = np.cumsum(lengths.clip(2, shape.longest).astype(np.int64))
    boundaries = torch.tensor([0, *ends[ends < shape.tokens].tolist(), shape.tokens], dtype=torch.int32)
    mask = AttentionMask(boundaries.to(device), boundaries, shape.longest, shape.window, shape.chunk)
    generator = torch.Generator(device).manual_seed(0)
    query, key, value, gradient = (
        torch.randn(1, shape.tokens, heads, shape.width, generator=generator, device=device, dtype=dtype)
        for heads in (shape.heads, shape.key_heads, shape.key_heads, shape.heads)
    )
    inputs = [tensor.transpose(1, 2).requires_grad_() for tensor in (query, key, value)]
    scores = ScoreMod(softcap=shape.softcap, sinks=query.new_zeros(shape.heads) if shape.sinks else None)
    times = []
    for _ in range(_WARM_UPS + _REPEATS):
        start = time.perf_counter()
        torch.autograd.grad(kernel(*inputs, mask, scores), inputs, gradient)
        if is_gpu(device):
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[_WARM_UPS:])
