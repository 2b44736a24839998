"""How much of a GPU's memory a run may use, and how CUDA's caching allocator manages it."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from samestep.config import schema
from samestep.distributed import World
from samestep.errors import first_line

log = logging.getLogger(__name__)

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_AVAILABLE_SHARE = 0.96  # of the memory that other processes leave. The rest is for fragmentation


def usable_share(device_type: str, processes: int) -> float:
    """The share of a device's memory that tensors may fill. The rest is for CUDA, NCCL and fragmentation.

    A single GPU needs no NCCL, and can retry a step if it runs out of memory.
    """
    return 0.92 if device_type == "cuda" and processes == 1 else 0.85


def usable_bytes(world: World) -> float:
    """A fixed share of the GPU, so that every start chooses the same layout. It is less if other processes use it."""
    total = torch.get_device_module(world.device).get_device_properties(world.device).total_memory
    return min(usable_share("cuda", world.size) * total, _AVAILABLE_SHARE * available_bytes(world.device))


def available_bytes(device: torch.device) -> int:
    """The memory that the allocator holds or could still get: all that CUDA, NCCL and other processes leave."""
    return torch.accelerator.get_memory_info(device)[0] + torch.accelerator.memory_reserved(device)


@contextmanager
def expandable_segments(device: torch.device, layout: schema.Layout) -> Iterator[None]:
    """Let the allocator grow one segment page by page, where it would otherwise cache a segment for each size.

    Every micro-batch has a different number of tokens, so cached segments seldom fit the next one's tensors.
    The setting applies to what is allocated from now on, so CUDA may be initialized already.
    """
    if not _can_expand(layout) or _configured_by_user():
        yield
        return
    _set_expandable(True)
    try:
        try:
            torch.empty(1 << 24, dtype=torch.uint8, device=device)
        except RuntimeError as error:  # some virtual GPUs cannot map memory
            log.warning(f"Not using the CUDA allocator's expandable segments: {first_line(error)}")
            _set_expandable(False)
        yield
    finally:
        _set_expandable(False)


def _can_expand(layout: schema.Layout) -> bool:
    # CUDA graphs and symmetric memory allocate from pools of their own, which not every torch can expand.
    has_pools = layout.kernels.cuda_graphs or layout.tensor_overlap
    registers_segments = os.environ.get("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "0") != "0"
    return sys.platform == "linux" and not (torch.version.hip or has_pools or registers_segments)


def _configured_by_user() -> bool:
    """torch resets the options that a new setting does not name, so any setting of the user's is left alone."""
    if any(map(os.environ.get, _VARIABLES)) or torch.cuda.get_allocator_backend() != "native":
        return True
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def _set_expandable(on: bool) -> None:
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{on}")
    if not on:  # an empty setting keeps this option, and shows the next run that the user has set none
        torch._C._accelerator_setAllocatorSettings("")
