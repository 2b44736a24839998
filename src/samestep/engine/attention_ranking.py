"""Which attention kernels this machine has, and in which order to try them."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from samestep import storage
from samestep.data.cache import cache_root
from samestep.distributed import World
from samestep.engine.hardware import device_name
from samestep.errors import first_line
from samestep.kernels import attention, timing
from samestep.kernels.timing import AttentionWork
from samestep.models.packed import KERNELS
from samestep.null_gpu import read_or_assume

log = logging.getLogger(__name__)

_FORMAT = 1  # of the stored timings
_MOST_TOKENS = 16384
_CLEARLY_FASTER = 0.95  # closer than this, noise would decide, and the order of the list does
_FAILED = 1 << 60


def candidates(asked: Sequence[str], world: World, dtype: torch.dtype) -> list[str]:
    """`auto` leaves out cuDNN: torch does not use it for packed documents, and a fault in it would end the process."""
    usual = ["flash4", "flash3", "flash", "flex", "efficient"]
    missing = world.all_reduce_max([not attention.is_available(name, world.device, dtype) for name in usual])
    automatic = [name for name, lacking in zip(usual, missing, strict=True) if not lacking]
    return list(dict.fromkeys(name for each in asked for name in (automatic if each == "auto" else [each])))


def work_of(model: Any, world: World, tokens: int, longest: int) -> AttentionWork | None:
    """The attention of the model's most demanding layer, if its config tells."""
    config = model.config.get_text_config()
    written = config.to_dict()  # since an attribute that varies by layer raises

    def setting(name: str) -> Any:
        value = written.get(config.attribute_map.get(name, name))
        return value if isinstance(value, int | float) and value > 0 else None

    heads, hidden = setting("num_attention_heads"), setting("hidden_size")
    if not heads or not hidden:
        return None
    (sinks,) = world.all_reduce_max([any(name.endswith(".sinks") for name, _ in model.named_parameters())])
    reaches = setting("sliding_window"), setting("attention_chunk_size")
    window, chunk = (size if size and size < longest else None for size in reaches)
    return AttentionWork(
        tokens=max(longest, min(tokens, _MOST_TOKENS)),
        longest=longest,
        heads=heads,
        key_heads=setting("num_key_value_heads") or heads,
        width=setting("head_dim") or hidden // heads,
        window=None if "full_attention" in (written.get("layer_types") or ()) else window,
        chunk=chunk,
        softcap=setting("attn_logit_softcapping"),
        sinks=bool(sinks),
    )


def able(names: Sequence[str], work: AttentionWork | None) -> list[str]:
    """Without those that are known to lack something that the model needs."""
    special = work is not None and (work.softcap or work.sinks or work.chunk)
    return [name for name in names if not special or name in ("flex", "per_document")]


def fastest_first(names: Sequence[str], work: AttentionWork, world: World, dtype: torch.dtype) -> list[str]:
    """By the slowest rank's time. Those that failed come last, where the probe will say why."""
    times = dict(
        zip(names, world.all_reduce_max([_microseconds(n, work, world.device, dtype) for n in names]), strict=True)
    )
    log.info(
        "Attention, a layer and pass: "
        + ", ".join(f"{name} {'failed' if t == _FAILED else f'{t / 1000:.2f} ms'}" for name, t in times.items())
    )
    left, order = list(names), []
    while left:
        best = min(times[name] for name in left)
        order.append(next(name for name in left if times[name] * _CLEARLY_FASTER <= best))
        left.remove(order[-1])
    return order


def _microseconds(name: str, work: AttentionWork, device: torch.device, dtype: torch.dtype) -> int:
    """Measured once for each machine and shape, so that later starts are quick and choose the same."""
    key = json.dumps([_FORMAT, name, asdict(work), device_name(device), str(dtype), torch.__version__])
    file = cache_root() / "timings" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads(file.read_text())["microseconds"])
    try:
        attention.activate(name)
        measured = read_or_assume(round(timing.seconds(KERNELS[name], work, device, dtype) * 1e6), 1000)
    except Exception as error:  # whatever a kernel raises, there are others
        log.debug("%s attention failed: %s", name, first_line(error))
        return _FAILED
    with suppress(OSError):  # it is measured again
        file.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(file, json.dumps({"of": key, "microseconds": measured}))
    return measured
