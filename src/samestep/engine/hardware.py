"""What the device offers, and the process-wide settings that a run needs from it."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch

from samestep.config import schema
from samestep.data.cache import cache_root
from samestep.distributed import World
from samestep.engine import cuda_memory
from samestep.engine.cpu_allocator import keeping_memory
from samestep.engine.tf32 import without_tf32
from samestep.errors import InputError
from samestep.kernels import cpu_half
from samestep.kernels.attention import set_flash_version

#: What activations and working weights are kept in. fp8 exists only inside matrix products.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

# The makers' dense TFLOP/s in (half precision, fp32 without TF32). The first name that matches counts.
_PEAK_TFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "GH200": (989, 67),
    "GB200": (2500, 80),
    "B200": (2250, 75),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "A40": (149.7, 37.4),
    "A10": (125, 31.2),
    "V100S": (130, 16.4),
    "V100-PCIE": (112, 14),
    "V100": (125, 15.7),
    "Tesla T4": (65, 8.1),
}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def precision_for(asked: str, device: torch.device) -> str:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if asked == "bf16" and device.type == "cuda" and not has_bf16:
        raise InputError(f"train.precision is bf16, which the {device_name(device)} lacks; use fp16")
    if asked == "fp8" and device.type != "cpu" and not _has_fp8(device):
        raise InputError(f"train.precision is fp8, which the {device_name(device)} lacks; use auto")
    if asked != "auto":
        return asked
    return "bf16" if has_bf16 else "fp16" if device.type == "cuda" else "fp32"


def precision_advice(asked: str, device: torch.device) -> str | None:
    """What to tell a user whose CPU would be faster in another precision."""
    if asked == "auto" and device.type == "cpu" and cpu_half.has_instructions(torch.bfloat16):
        return "This CPU has bf16 instructions: train.precision=bf16 is likely to be faster, and less exact"
    if asked != "fp8" and _is_emulated(asked, device):
        return (
            f"This CPU has no {asked} instructions, so matrix products are computed in fp32 and rounded to {asked}. "
            "train.precision=fp32 is at least as fast"
        )
    return None


def _is_emulated(precision: str, device: torch.device) -> bool:
    is_half = precision not in ("auto", "fp32")
    return device.type == "cpu" and is_half and not cpu_half.has_instructions(DTYPES[precision])


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def memory_bytes(world: World) -> float:
    """What one rank may plan with."""
    if world.device.type == "cuda":
        return cuda_memory.usable_bytes(world)
    return 0.6 * psutil.virtual_memory().total / world.local_size


def peak_tflops(device: torch.device, precision: str) -> float:
    """NaN if it is not known. For fp8 it is bf16's, as is the custom."""
    name = device_name(device)
    found = (peaks for card, peaks in _PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name))  # an A1000 is no A100
    return next(found, (math.nan, math.nan))[precision == "fp32"]


@contextmanager
def numerics(device: torch.device, layout: schema.Layout, precision: str = "auto") -> Iterator[None]:
    """The process's settings for a run, and the caller's settings and generators back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(_compile_cache())
        stack.callback(set_flash_version, torch.nn.attention.current_flash_attention_impl())
        if device.type == "cuda":
            stack.enter_context(without_tf32())
            stack.enter_context(cuda_memory.expandable_segments(device, layout))
        if device.type == "cpu":
            stack.enter_context(keeping_memory(psutil.virtual_memory().total // 4))
        if _is_emulated(precision, device):
            stack.enter_context(cpu_half.multiplying_in_fp32(DTYPES[precision]))
        if layout.kernels.deterministic:
            stack.enter_context(_repeatable("error"))  # told only to warn, flash attention stays as it is
            stack.enter_context(_untimed_kernels())
        elif device.type == "cpu" and not torch.get_deterministic_debug_mode():
            stack.enter_context(_repeatable("warn"))  # an MoE's scatter adds in the order that its threads arrive
        yield


@contextmanager
def _repeatable(otherwise: str) -> Iterator[None]:
    memory: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(otherwise)
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory = fills


@contextmanager
def _untimed_kernels() -> Iterator[None]:
    """cuDNN and the compiler otherwise pick by the clock among kernels that add in different orders."""
    from torch._inductor import config as inductor

    timed, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        with inductor.patch(deterministic=True), _variable("CUBLAS_WORKSPACE_CONFIG", workspace):
            yield
    finally:
        torch.backends.cudnn.benchmark = timed


@contextmanager
def _compile_cache() -> Iterator[None]:
    """torch's own is among the temporary files, which a restarted machine or container has lost."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if folder is None or folder == os.path.abspath(default_cache_dir()):  # importing torch's compiler sets it
        folder = str(cache_root() / "compiled")
    with _variable("TORCHINDUCTOR_CACHE_DIR", folder):
        yield


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
