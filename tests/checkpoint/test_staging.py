"""The copy in host memory from which a background save is written."""

import random
import threading

import pytest
import torch

from samestep.checkpoint import host_memory, staging
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.saver import Saver, Target
from samestep.distributed import World

import jobs

CPU, GIB = torch.device("cpu"), 2**30


@pytest.mark.parametrize("seed", range(5))
def test_random_tensors_survive_the_copy_through_power_of_two_blocks(monkeypatch, seed):
    monkeypatch.setattr(staging, "_BLOCK_BYTES", 64)
    rng, buffer, largest = random.Random(seed), staging.Staging(CPU), 0
    for _ in range(6):
        tensors = {}
        for name in range(rng.randrange(8)):
            shape = [rng.randrange(7) for _ in range(rng.randrange(3))]
            tensor = torch.randn(shape).mul(9).to(rng.choice([torch.bool, torch.int8, torch.bfloat16, torch.float64]))
            tensors[name] = tensor.mT if tensor.ndim == 2 and rng.random() < 0.5 else tensor
        expected, copies = {name: tensor.clone() for name, tensor in tensors.items()}, buffer.copy(tensors)
        for tensor in tensors.values():
            tensor.zero_()
        jobs.assert_identical({name: fetch() for name, fetch in copies.items()}, expected)
        largest, sizes = max(largest, sum(t.nbytes for t in tensors.values())), list(map(len, buffer._blocks))
        assert sum(sizes) == largest and all(size.bit_count() == 1 for size in sizes)
        assert buffer.bytes_to_allocate(list(tensors.values())) == 0


def save_with_little_memory(folder):
    """Either rank's copy would fit alone, but they are on one machine."""
    world, threads, warnings = World.join("cpu"), [], []
    tensors = {f"{world.rank}/{at}": torch.full((250,), float(at)) for at in range(9)}
    saver = Saver(world, 60, lambda: threads.append(threading.current_thread().name))
    host_memory.psutil.virtual_memory = lambda: type("Memory", (), {"available": free})
    pytest.MonkeyPatch().setattr("samestep.checkpoint.saver.log.warning", warnings.append)
    for step, free in enumerate([20_000, 20_000, 30_000, 0], 1):  # noqa: B007
        saver.start(step, tensors, {}, {}, [Target(RunFolder(folder).checkpoints, tensors.keys())], background=True)
    saver.close()
    return threads, warnings


def test_a_host_that_is_short_of_memory_saves_in_the_foreground_and_says_so_once(tmp_path):
    (threads, (warnings,)), _ = jobs.on_ranks(2, save_with_little_memory, tmp_path)
    assert threads == ["MainThread"] * 2 + ["samestep-saver"] * 2  # The last save reuses the buffer.
    assert warnings.startswith("Saving in the foreground") and "the machine leaves" in warnings
    jobs.assert_identical(jobs.stored({"output": tmp_path}, step=1), jobs.stored({"output": tmp_path}, step=4))


@pytest.mark.parametrize(
    ("line", "mount", "names"),
    [
        ("0::/job/task", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/task", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_is_free(tmp_path, monkeypatch, line, mount, names):
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    for path, limit in (("job", 12 * GIB), ("job/task", "max")):
        (folder := tmp_path / mount / path).mkdir(parents=True)
        (folder / names[0]).write_text(f"{limit}\n")
        (folder / names[1]).write_text(f"{11 * GIB}\n")
        (folder / "memory.stat").write_text(f"anon 5\n{names[2]} {2 * GIB}\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 99 * GIB}))
    assert host_memory.shortage(World(CPU), 2 * GIB) is None
    assert "the cgroup /job leaves 3.0 GiB" in host_memory.shortage(World(CPU), 3 * GIB)
