"""Whether the machines have room in host memory for a copy of what their ranks save."""

import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from samestep.distributed import World

_USABLE = 0.8  # of what is free. The rest is for the loader, the writer and the system
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name in /proc: its folder, and the names of the limit, the usage and the reclaimable page cache.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"),
    ),
}  # fmt: skip


def shortage(world: World, needed: int) -> str | None:
    """Why the ranks cannot each allocate their `needed` bytes, if they cannot. All get the same answer."""
    everyones = world.gather((socket.gethostname(), needed, free_bytes()))

    def judge() -> str | None:
        wanted = Counter[tuple[str, str]]()
        for host, size, limits in everyones:
            wanted.update({(host, limit): size for limit in limits})
        for host, _, limits in everyones:
            for limit, free in limits.items():
                if (total := wanted[host, limit]) > _USABLE * free:
                    return (
                        f"{total / 2**30:.1f} GiB of host memory on {host}, where {limit} leaves {free / 2**30:.1f} GiB"
                    )
        return None

    return world.on_rank0(judge)


def free_bytes() -> dict[str, int]:
    """What each limit on this process leaves: the machine's memory, and each cgroup from its own up to the root."""
    return {"the machine": psutil.virtual_memory().available, **dict(_free_in_cgroups())}


def _free_in_cgroups() -> Iterator[tuple[str, int]]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, own = line.split(":", 2)
        for name in _VERSIONS.keys() & controllers.split(","):
            mount, limit, usage, cache = _VERSIONS[name]
            for path in (Path(own), *Path(own).parents):
                folder = _CGROUPS / mount / path.relative_to("/")
                with suppress(OSError, ValueError):  # a container sees only its own folder, and "max" is no limit
                    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield f"the cgroup {path}", max(0, free + sum(int(counts.get(key, 0)) for key in cache))
