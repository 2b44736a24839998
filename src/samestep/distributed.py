"""The processes of a job: joining the process group, choosing each rank's device, and collectives on host values."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from samestep.config.schema.run import START_SECONDS
from samestep.devices import accelerator_type, backend_for, is_gpu
from samestep.errors import InputError, RunError, SamestepError, some
from samestep.timers import phase

T = TypeVar("T")

_MARGIN_SECONDS = 120  # Added to torch's timeouts, so that the watchdog fires first and names the rank at fault.

#: The dtypes that MPS lacks, and their replacements.
NARROWED_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the world size. It works before the process group exists."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def device_kind(requested: str, processes: int = 1) -> str:
    if requested == "cpu":
        return requested
    available = accelerator_type()
    if requested == "auto":
        return "cpu" if available == "mps" and processes > 1 else available
    if requested != available:
        raise InputError(f"layout.device is {requested}, but PyTorch finds no such device")
    if requested == "mps" and processes > 1:
        raise InputError("layout.device is mps, which runs in one process only")
    return requested


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # The number of ranks on this machine.
    group: Any = None  # None stands for torch's default process group.
    backend: str | None = None  # The backend of new groups, if the default group's cannot be used.

    @classmethod
    def join(cls, requested_device: str, timeout_s: float = START_SECONDS) -> "World":
        """Choose this rank's device and, unless this is the only process, initialize the process group."""
        rank, size = rank_and_world_size()
        device = torch.device(device_kind(requested_device, size))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        lacks_gpus = False
        if is_gpu(device):
            gpus, index = torch.accelerator.device_count(), int(os.environ.get("LOCAL_RANK", 0))
            lacks_gpus = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus
            # With --gpus-per-task, --ntasks-per-gpu or --gpu-bind, srun shows a task only the GPUs that it is bound to.
            if lacks_gpus and not _is_slurm_task():
                raise InputError(
                    f"{local_size} processes need as many GPUs, and this machine has {gpus}; "
                    "start fewer, or set layout.device=cpu"
                )
            device = torch.device(device.type, index % gpus)
            torch.accelerator.set_device_index(device)
        backend = backend_for(device)
        timeout = timedelta(seconds=timeout_s + _MARGIN_SECONDS)
        if size > 1 and not dist.is_initialized():
            store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
            store = dist.PrefixStore(_agree_on_prefix(store, rank, size, timeout_s), store)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
            # A mesh's groups do not inherit the timeout, and torch's default would expire during a long compilation.
            vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
        world = cls(device, rank, size, local_size)
        if (
            dist.is_initialized() and "cpu:" not in dist.get_backend_config()
        ):  # The caller's group has only the GPUs' backend.
            world = replace(world, group=_cached_group(dist.group.WORLD, backend, timeout), backend=backend)
        if is_gpu(device) and _is_slurm_task() and world.all_reduce_max([lacks_gpus])[0]:
            world.on_rank0(partial(_refuse_shared_gpus, world.gather(_identity_of(device))))
        return world

    def new_group(self, timeout_s: float) -> "World":
        """Create a separate Gloo group, so that a background thread's collectives cannot interleave with training's."""
        if self.size == 1:
            return self
        timeout = timedelta(seconds=timeout_s + _MARGIN_SECONDS)
        return replace(self, group=dist.new_group(backend="gloo", timeout=timeout))

    def destroy_group(self) -> None:
        if self.size > 1:
            dist.destroy_process_group(self.group)

    def mesh(self, **axes: int) -> DeviceMesh:
        return self.mesh_of(torch.arange(self.size, device="cpu").view(*axes.values()), tuple(axes), self.device.type)

    def mesh_of(self, ranks: torch.Tensor, names: tuple[str, ...], device_type: str) -> DeviceMesh:
        backends = ((self.backend, None),) * ranks.ndim
        return DeviceMesh(device_type, ranks, mesh_dim_names=names, backend_override=backends)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum over all ranks, in place."""
        if self.size > 1:
            with phase("waiting"):
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over all ranks. For a flag, that is whether any rank has set it."""
        return self._all_reduce_max(values, torch.int64)

    def all_reduce_max_float(self, values: Sequence[float]) -> list[float]:
        """The same for floats, none of which may be NaN."""
        return self._all_reduce_max(values, torch.float64)

    def _all_reduce_max(self, values: Sequence[T], dtype: torch.dtype) -> list[T]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        with phase("waiting"):
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait. All get its result, or its error."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        if self.size > 1:
            with phase("waiting"):
                dist.broadcast_object_list(outcome, src=0, group=self.group, device=torch.device("cpu"))
        if isinstance(outcome[1], SamestepError):
            raise outcome[1]
        return outcome[0]

    def on_all_ranks(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it fails on any, all ranks raise the error of the lowest such rank."""
        result: Any = None
        failure = None
        try:
            result = work()
        except (InputError, RunError) as error:
            failure = error
        if self.all_reduce_max([failure is not None])[0]:
            raise next(error for error in self.all_gather(failure) if error is not None)
        return result

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with phase("waiting"):
            dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with phase("waiting"):
            dist.all_gather_object(values, value, group=self.group)
        return values

    def scatter(self, values: Sequence[T]) -> T:
        """This rank's entry of rank 0's `values`."""
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        with phase("waiting"):
            dist.scatter_object_list(received, list(values) if self.rank == 0 else None, src=0, group=self.group)
        return received[0]


def _is_slurm_task() -> bool:
    return "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


def _identity_of(device: torch.device) -> tuple[str, str]:
    return socket.gethostname(), str(torch.get_device_module(device).get_device_properties(device).uuid)


def _refuse_shared_gpus(gpus: Sequence[tuple[str, str]]) -> None:
    first_rank: dict[tuple[str, str], int] = {}
    for rank, gpu in enumerate(gpus):
        if (other := first_rank.setdefault(gpu, rank)) != rank:
            raise InputError(f"ranks {other} and {rank} have the same GPU on {gpu[0]}; start one task per GPU")


@lru_cache(maxsize=1)  # Every method of a Trainer joins again, and should reuse the group.
def _cached_group(default: Any, backend: str, timeout: timedelta) -> Any:
    return dist.new_group(backend=backend, timeout=timeout)


def _agree_on_prefix(store: dist.Store, rank: int, size: int, timeout_s: float) -> str:
    """Agree on a new key prefix for this start of the job.

    When torchrun restarts the ranks it keeps its store, which still holds the addresses of the dead ones, and its
    restart count differs between machines. So each rank asks rank 0 for the prefix under a random key.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"samestep/asks/{rank}", token)
        name = store.get(f"samestep/answer/{token}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    absent, deadline = list(range(1, size)), time.monotonic() + timeout_s
    while absent := [other for other in absent if not store.check([f"{token}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"rank {some(map(str, absent))} did not join in {timeout_s:g} s (timeout.start_s)")
        for other in absent:
            if store.check([f"samestep/asks/{other}"]):
                store.set(f"samestep/answer/{store.get(f'samestep/asks/{other}').decode()}", token)
        time.sleep(0.02)
    return token


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def slices_of(target: torch.Tensor) -> tuple[slice, ...]:
    """Returns the position of this rank's shard in the full tensor."""
    if not isinstance(target, DTensor):
        return tuple(slice(0, size) for size in target.shape)
    (chunk,) = target.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


@torch.no_grad()
def fill(target: torch.Tensor, full: torch.Tensor) -> None:
    """Copy this rank's shard of `full`, which every rank has, into `target`. It needs no communication."""
    if isinstance(target, DTensor):
        full = distribute_tensor(full, target.device_mesh, target.placements, src_data_rank=None)
    local_part(target).copy_(local_part(full))
