"""The processes of a job: their devices, their named axes, and how they agree."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from samestep.errors import InputError, RunError, SamestepError

T = TypeVar("T")

# Ranks wait for one another while one of them prepares data, downloads a model or exports.
_TIMEOUT = timedelta(hours=2)


def launched_as() -> tuple[int, int]:
    """This process's rank and the job's size, which are known before the job is joined."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def device_kind(asked: str, processes: int = 1) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked == "auto":
        return next(kind for kind in present if present[kind] and (kind != "mps" or processes == 1))
    if not present[asked]:
        raise InputError(f"layout.device is {asked}, but PyTorch finds no such device")
    if asked == "mps" and processes > 1:
        raise InputError("layout.device is mps, which runs in one process only")
    return asked


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this machine

    @classmethod
    def join(cls, asked_device: str) -> "World":
        """Join the launcher's job, if there is one. One process needs no process group."""
        rank, size = launched_as()
        device = torch.device(device_kind(asked_device, size))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if device.type == "cuda":
            gpus, index = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
            if max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus:
                raise InputError(
                    f"{local_size} processes need as many GPUs, and this machine has {gpus}; "
                    "start fewer, or set layout.device=cpu"
                )
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        if size > 1 and not dist.is_initialized():
            # Gloo carries what the hosts say to each other, so that agreeing never waits for a GPU.
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
        return cls(device, rank, size, local_size)

    def mesh(self, **axes: int) -> DeviceMesh:
        return init_device_mesh(self.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over all ranks. A flag is set if any rank sets it."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait. All get its result, or its error."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=0, device=torch.device("cpu"))
        if isinstance(outcome[1], SamestepError):
            raise outcome[1]
        return outcome[0]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's part of `whole`, which every rank has, into `target`. Nothing is sent."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    local_part(target).copy_(local_part(whole))
