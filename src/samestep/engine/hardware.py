"""What the device supports, and the process-wide settings that a run needs from it."""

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
from samestep.devices import forked_rng, is_gpu
from samestep.distributed import World
from samestep.engine import cuda_memory
from samestep.engine.cpu_allocator import retain_freed_memory
from samestep.errors import InputError
from samestep.kernels import cpu_half, cpu_threads
from samestep.kernels.attention import set_flash_version

#: The dtype of activations and of the weights' compute copies. fp8 is used only inside matrix multiplications.
DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
}

# The vendors' dense TFLOP/s: (half precision, fp32 without TF32). The first matching name is used.
PEAK_TFLOPS = {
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
    return torch.get_device_module(device).get_device_name(device) if is_gpu(device) else device.type


def precision_for(requested: str, device: torch.device) -> str:
    options = {"including_emulation": False} if device.type == "cuda" else {}
    has_bf16 = is_gpu(device) and torch.get_device_module(device).is_bf16_supported(**options)
    if requested == "bf16" and is_gpu(device) and not has_bf16:
        raise InputError(f"train.precision is bf16, which the {device_name(device)} lacks; use fp16")
    if requested == "fp8" and device.type != "cpu" and not _has_fp8(device):
        raise InputError(f"train.precision is fp8, which the {device_name(device)} lacks; use auto")
    if requested == "tf32" and not (device.type == "cuda" and has_bf16):  # both came with Ampere
        raise InputError(f"train.precision is tf32, which the {device_name(device)} lacks; use fp32")
    if requested != "auto":
        return requested
    return "bf16" if has_bf16 else "fp16" if is_gpu(device) else "fp32"


def check_weight_dtype(weight_dtype: str, precision: str) -> None:
    if weight_dtype == "bf16" and DTYPES[precision] != torch.bfloat16:
        raise InputError(f"train.weight_dtype = bf16 needs train.precision=bf16 or fp8, and this run is in {precision}")


def precision_advice(requested: str, device: torch.device) -> str | None:
    """A hint for the log, if this CPU would be faster in another precision."""
    if requested == "auto" and device.type == "cpu" and cpu_half.has_instructions(torch.bfloat16):
        return "This CPU has bf16 instructions: train.precision=bf16 is likely to be faster, and less exact"
    if requested != "fp8" and _is_emulated(requested, device):
        return (
            f"This CPU has no {requested} instructions, so matrix multiplications are computed in fp32 and rounded. "
            "train.precision=fp32 is at least as fast"
        )
    return None


def _is_emulated(precision: str, device: torch.device) -> bool:
    is_half = precision not in ("auto", "fp32", "tf32")
    return device.type == "cpu" and is_half and not cpu_half.has_instructions(DTYPES[precision])


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def memory_bytes(world: World) -> float:
    """The memory that one rank's tensors may use."""
    if is_gpu(world.device):
        return cuda_memory.usable_bytes(world)
    return 0.6 * psutil.virtual_memory().total / world.local_size


def free_bytes(world: World) -> float:
    """The memory that one rank's further tensors may use."""
    if is_gpu(world.device):
        return memory_bytes(world) - torch.accelerator.memory_allocated(world.device)
    return 0.6 * psutil.virtual_memory().available / world.local_size


def peak_tflops(device: torch.device, precision: str) -> float:
    """NaN for an unknown device. By convention, MFU in fp8 is measured against the peak in bf16."""
    name = device_name(device)
    matches = (peaks for card, peaks in PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name))  # A100, not A1000
    return peak_in(precision, *next(matches, (math.nan, math.nan)))


def peak_in(precision: str, half: float, fp32: float) -> float:
    """Tensor cores run TF32 at half the rate of bf16."""
    return {"fp32": fp32, "tf32": half / 2}.get(precision, half)


@contextmanager
def process_settings(device: torch.device, layout: schema.Layout, train: schema.Train | None = None) -> Iterator[None]:
    """Apply a run's process-wide settings, then restore the caller's settings and random generators."""
    train = train or schema.Train()
    precision, bitwise = train.precision, train.bitwise
    with ExitStack() as stack:
        stack.enter_context(forked_rng(device))
        _set_variable(stack, "TORCHINDUCTOR_CACHE_DIR", _compile_cache())
        stack.callback(set_flash_version, torch.nn.attention.current_flash_attention_impl())
        if device.type == "cuda":
            stack.enter_context(tf32(precision == "tf32"))
            stack.enter_context(cuda_memory.expandable_segments(device, layout))
        if train.full_precision_reductions:
            _reduce_in_fp32(stack)
        if device.type == "cpu":
            stack.enter_context(retain_freed_memory(psutil.virtual_memory().total // 4))
        if bitwise:  # beside a GPU, the CPU still computes initial weights, images and audio features
            stack.enter_context(cpu_threads.same_on_any_number(cut_products=device.type == "cpu"))
        if _is_emulated(precision, device):
            stack.enter_context(cpu_half.multiplying_in_fp32(DTYPES[precision]))
        if layout.kernels.deterministic or bitwise:
            from torch._inductor import config as inductor

            _use_deterministic_algorithms(stack, "error")  # under "warn", flash attention stays nondeterministic
            _set_variable(stack, "CUBLAS_WORKSPACE_CONFIG", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
            # By default, cuDNN and the compiler choose by timing among kernels that sum in different orders.
            _set_flag(stack, torch.backends.cudnn, "benchmark", False)
            stack.enter_context(inductor.patch(deterministic=True))
        elif device.type == "cpu" and not torch.get_deterministic_debug_mode():
            _use_deterministic_algorithms(stack, "warn")  # or an MoE's scatter adds in the order of its threads
        yield


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """torch has two APIs for TF32, and the older one raises if they disagree. So both are set, and both restored."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    # Parents come first. A setting of "none" follows its parent.
    settings = backends, cudnn, backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    matmul = torch.get_float32_matmul_precision()
    try:
        convolution = cudnn.allow_tf32
    except RuntimeError:  # it contradicts "ieee"
        convolution = True
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    cudnn.allow_tf32 = enabled
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = convolution
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = "none"
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision


def _reduce_in_fp32(stack: ExitStack) -> None:
    """Where cuBLAS splits a product's inner dimension, it may otherwise add the parts in half precision."""
    matmul = torch.backends.cuda.matmul
    for name in ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"):
        may_split = getattr(matmul, f"{name}_split_k")
        stack.callback(setattr, matmul, name, (getattr(matmul, name), may_split))
        setattr(matmul, name, (False, may_split))


def _use_deterministic_algorithms(stack: ExitStack, debug_mode: str) -> None:
    stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    torch.set_deterministic_debug_mode(debug_mode)
    _set_flag(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)


def _compile_cache() -> str:
    """torch's default compile cache is in the temporary folder, which a restarted machine or container loses."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = os.path.abspath(default_cache_dir())  # importing torch's compiler puts this in the environment
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR", default)
    return str(cache_root() / "compiled") if folder == default else folder


def _set_flag(stack: ExitStack, settings: Any, name: str, value: bool) -> None:
    """Set one of torch's flags until `stack` closes."""
    stack.callback(setattr, settings, name, getattr(settings, name))
    setattr(settings, name, value)


def _set_variable(stack: ExitStack, name: str, value: str) -> None:
    """Set an environment variable until `stack` closes."""
    if name in os.environ:
        stack.callback(os.environ.update, {name: os.environ[name]})
    else:
        stack.callback(os.environ.pop, name, None)
    os.environ[name] = value
