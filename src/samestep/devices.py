"""What holds for any of PyTorch's accelerators. Code that is particular to CUDA checks for "cuda" itself."""

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist


def is_gpu(device: torch.device) -> bool:
    """Whether it has memory and streams of its own, as CUDA, XPU and Ascend devices do. MPS shares the host's."""
    return device.type not in ("cpu", "mps", "meta")


def planned_as(device_type: str) -> str:
    """The type of device whose sizes and estimates apply. Every GPU takes those of CUDA."""
    return device_type if device_type in ("cpu", "mps", "meta") else "cuda"


def accelerator_type() -> str:
    """Such as "cuda", "xpu", "npu" or "mps", and "cpu" if the machine has no accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def backend_for(device: torch.device) -> str:
    """Host values go over Gloo, so that exchanging them never waits for a GPU."""
    return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}" if is_gpu(device) else "gloo"


def forked_rng(device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
    """Restores torch's generators of the CPU and of this device."""
    if is_gpu(device):
        return torch.random.fork_rng([device], enabled, device_type=device.type)
    return torch.random.fork_rng([], enabled)
