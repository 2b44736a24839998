"""The processes of a job: their devices, their named axes, and how they agree."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from samestep.errors import InputError, RunError, SamestepError, some
from samestep.timers import phase

T = TypeVar("T")

# Ranks wait for one another while one of them prepares data, downloads a model or exports.
START_SECONDS = 7200
_MARGIN_SECONDS = 120  # so that the watchdog, which can name the rank at fault, speaks before torch does

#: The types that MPS lacks, and the nearest that it has.
NARROWED_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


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
    group: Any = None  # torch's default one
    backend: str | None = None  # for new groups, where they cannot inherit the default group's

    @classmethod
    def join(cls, asked_device: str, timeout_s: float = START_SECONDS) -> "World":
        """Join the launcher's job, if there is one. One process needs no process group."""
        rank, size = launched_as()
        device = torch.device(device_kind(asked_device, size))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if device.type == "cuda":
            gpus, index = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
            if gpus == 1 and "SLURM_GPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
                index = 0  # each task is shown its own GPU only
            elif max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus:
                raise InputError(
                    f"{local_size} processes need as many GPUs, and this machine has {gpus}; "
                    "start fewer, or set layout.device=cpu"
                )
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        # Gloo carries what the hosts say to each other, so that agreeing never waits for a GPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=timeout_s + _MARGIN_SECONDS)
        if size > 1 and not dist.is_initialized():
            store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
            store = dist.PrefixStore(_name_of_attempt(store, rank, size, timeout_s), store)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
            # The groups of a mesh do not inherit it, and torch's own 10 or 30 minutes would end a long compile.
            vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
        if dist.is_initialized() and "cpu:" not in dist.get_backend_config():  # the caller's own, such as "nccl"
            return cls(device, rank, size, local_size, _group_beside(dist.group.WORLD, backend, timeout), backend)
        return cls(device, rank, size, local_size)

    def new_group(self, timeout_s: float) -> "World":
        """The same ranks on a line of their own, for another thread. Called by every rank, as is `leave`."""
        if self.size == 1:
            return self
        timeout = timedelta(seconds=timeout_s + _MARGIN_SECONDS)
        return replace(self, group=dist.new_group(backend="gloo", timeout=timeout))

    def leave(self) -> None:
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
        """Each value's maximum over all ranks. A flag is set if any rank sets it."""
        return self._maxima(values, torch.int64)

    def all_reduce_max_float(self, values: Sequence[float]) -> list[float]:
        """The same for figures, none of which may be NaN."""
        return self._maxima(values, torch.float64)

    def _maxima(self, values: Sequence[T], dtype: torch.dtype) -> list[T]:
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
        """Each rank gets its own result. If any fails, all get the error of the first that did."""
        result: Any = None
        failure = None
        try:
            result = work()
        except (InputError, RunError) as error:
            failure = error
        if self.all_reduce_max([failure is not None])[0]:
            failures = self.gather(failure)
            self.on_rank0(lambda: _raise_first(failures))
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


@lru_cache(maxsize=1)  # each call of a Trainer joins the job again
def _group_beside(default: Any, backend: str, timeout: timedelta) -> Any:
    return dist.new_group(backend=backend, timeout=timeout)


def _raise_first(failures: Sequence[Exception | None]) -> None:
    raise next(failure for failure in failures if failure is not None)


def _name_of_attempt(store: dist.Store, rank: int, size: int, timeout_s: float) -> str:
    """A new name that the living ranks agree on.

    torchrun keeps its store when it restarts the ranks, with the addresses of the dead ones in it, and
    its count of restarts differs between machines. So each rank asks rank 0 under a key that is new.
    """
    mine = uuid.uuid4().hex
    if rank > 0:
        store.set(f"samestep/asks/{rank}", mine)
        name = store.get(f"samestep/answer/{mine}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    absent, deadline = list(range(1, size)), time.monotonic() + timeout_s
    while absent := [other for other in absent if not store.check([f"{mine}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"rank {some(map(str, absent))} did not join in {timeout_s:g} s (timeout.start_s)")
        for other in absent:
            if store.check([f"samestep/asks/{other}"]):
                store.set(f"samestep/answer/{store.get(f'samestep/asks/{other}').decode()}", mine)
        time.sleep(0.02)
    return mine


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's part of `whole`, which every rank has, into `target`. Nothing is sent."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    local_part(target).copy_(local_part(whole))
