"""Reads a task's rank and the job's rendezvous address from the environment that `srun` sets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from samestep.errors import InputError, reraise_as

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Step ids from here on belong to the batch script and to salloc's shell.


@dataclass(frozen=True)
class Task:
    rank: int
    size: int
    local_rank: int
    local_size: int
    nodes: int
    address: str
    port: int

    def variables(self) -> dict[str, str]:
        """The environment variables that torchrun would set."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        values = (self.rank, self.size, self.local_rank, self.local_size, self.address, self.port)
        return dict(zip(names, map(str, values), strict=True))


def task(environment: Mapping[str, str]) -> Task | None:
    """Return None unless this is one of several tasks. Batch scripts and shells have Slurm's variables too."""

    def first(*names: str, default: str = "") -> str:
        return next((environment[f"SLURM_{name}"] for name in names if f"SLURM_{name}" in environment), default)

    with reraise_as(InputError, "cannot read the SLURM_ variables of this task", ValueError, IndexError):
        step, size = int(first("STEP_ID", "STEPID", default="-1")), int(first("STEP_NUM_TASKS", "NTASKS", default="1"))
        if not 0 <= step < _FIRST_SPECIAL_STEP or size == 1 or first("PTY_PORT"):
            return None
        counts = tasks_per_node(first("STEP_TASKS_PER_NODE", "TASKS_PER_NODE", default=str(size)))
        return Task(
            rank=int(first("PROCID")),
            size=size,
            local_rank=int(first("LOCALID")),
            local_size=counts[int(first("NODEID", default="0"))],
            nodes=len(counts),
            address=environment.get("MASTER_ADDR") or first_host(first("STEP_NODELIST", "JOB_NODELIST", "NODELIST")),
            # The port differs between jobs and steps, and is below the kernel's ephemeral range.
            port=int(environment.get("MASTER_PORT") or 20000 + (10 * int(first("JOB_ID", "JOBID")) + step) % 10000),
        )


def tasks_per_node(text: str) -> list[int]:
    """Expand `2(x3),1` to [2, 2, 2, 1]."""
    parts = (part.removesuffix(")").partition("(x") for part in text.split(","))
    return [int(count) for count, _, times in parts for _ in range(int(times or 1))]


def first_host(hosts: str) -> str:
    """The first host of a list such as `rack[1-2]-gpu[03,07-09],spare`."""
    if not (host := re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]):
        raise ValueError("there is no list of nodes")
    return host
