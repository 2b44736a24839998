"""Checks that each machine has enough host memory for a background save's copy of its ranks' tensors."""

import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from samestep.distributed import World

_USABLE_FRACTION = 0.8  # The rest is left for the data loader, the writer and the system.
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the mount point, the limit's file, the usage's file, and the reclaimable page cache's keys.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"),
    ),
}  # fmt: skip


def shortage(world: World, needed: int) -> str | None:
    """Describe the limit that the ranks would exceed if each allocated `needed` bytes, or return None. A collective."""
    requests = world.gather((socket.gethostname(), needed, free_bytes()))

    def find_shortage() -> str | None:
        totals = Counter[tuple[str, str]]()
        for host, size, limits in requests:
            totals.update({(host, limit): size for limit in limits})
        for host, _, limits in requests:
            for limit, free in limits.items():
                if (total := totals[host, limit]) > _USABLE_FRACTION * free:
                    needs, has = f"{total / 2**30:.1f} GiB", f"{free / 2**30:.1f} GiB"
                    return f"{needs} of host memory on {host}, where {limit} leaves {has}"
        return None

    return world.on_rank0(find_shortage)


def free_bytes() -> dict[str, int]:
    """The free memory under each limit on this process: the machine's, and that of every cgroup above the process."""
    return {"the machine": psutil.virtual_memory().available, **dict(_free_in_cgroups())}


def _free_in_cgroups() -> Iterator[tuple[str, int]]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, cgroup = line.split(":", 2)
        for name in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, usage, cache = _CGROUP_FILES[name]
            for path in (Path(cgroup), *Path(cgroup).parents):
                folder = _CGROUPS / mount / path.relative_to("/")
                with suppress(OSError, ValueError):  # A container hides parent cgroups, and a limit may be "max".
                    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield f"the cgroup {path}", max(0, free + sum(int(counts.get(key, 0)) for key in cache))
