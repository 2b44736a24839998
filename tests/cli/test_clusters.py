"""Jobs across machines: Slurm's variables, and torchrun agents that come and go."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
import yaml

from samestep import InputError
from samestep.cli import slurm
from samestep.distributed import World

import jobs
import plain

EXAMPLES = Path(__file__).parents[2] / "examples" / "cluster"
DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 30, 12, 21] * 10)


def srun(rank, size, **more):
    own = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "STEP_ID": 0, "JOB_ID": 77, "STEP_NODELIST": "localhost"}
    counts = {"NTASKS": size, "STEP_NUM_TASKS": size, "STEP_TASKS_PER_NODE": size}
    return {f"SLURM_{name}": str(value) for name, value in (own | counts | more).items()}


def test_a_tasks_rank_and_rendezvous_come_from_slurms_variables():
    variables = srun(6, 7, LOCALID=0, NODEID=3, STEP_TASKS_PER_NODE="2(x3),1", STEP_NODELIST="r[1-2]-gpu[03,07],x")
    assert slurm.task(variables) == slurm.Task(6, 7, 0, 1, 4, "r1-gpu03", 20770)
    assert slurm.first_host("login,gpu[1-4]") == "login"
    batch_script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "77"}
    for alone in ({}, batch_script, srun(0, 1), srun(0, 8, STEP_ID=4294967290), srun(0, 8, PTY_PORT=1)):
        assert slurm.task(alone) is None
    rng = random.Random(0)
    for _ in range(100):
        runs = [(rng.randint(1, 16), rng.randint(1, 12)) for _ in range(rng.randint(1, 4))]
        text = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
        assert slurm.tasks_per_node(text) == [count for count, times in runs for _ in range(times)]


def test_the_tasks_of_srun_are_one_job(setup, write):
    config, alone = (setup(DOCUMENTS[:10], output=name, train__batch_size=4) for name in ("run", "alone"))
    variables = [srun(rank, 2) | {"MASTER_PORT": str(port)} for port in [jobs.free_port()] for rank in range(2)]
    with jobs.Job(2, jobs.command_line, "train", write("config.yaml", yaml.dump(config)), variables=variables) as job:
        assert job.statuses() == [0, 0], job.said()
    jobs.fit(alone)
    assert "on 2 x cpu" in jobs.said(config)
    assert jobs.column(config, "loss") == pytest.approx(jobs.column(alone, "loss"), rel=2e-5)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("status", "requeued"), [(0, False), (2, False), (1, False), (138, True)])
def test_the_slurm_script_requeues_only_a_run_that_was_stopped(write, tmp_path, status, requeued):
    for name, line in {"srun": f"exit {status}", "scontrol": f'echo "$@" > {tmp_path}/asked'}.items():
        os.chmod(write(f"bin/{name}", f"#!/bin/sh\n{line}\n"), 0o755)
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "SLURM_JOB_ID": "77"}
    done = subprocess.run(["bash", EXAMPLES / "train.sbatch", "config.yaml"], env=environment)
    assert done.returncode == status
    assert [file.read_text() for file in tmp_path.glob("asked")] == ["requeue 77\n"] * requeued


def join_with_gpus(visible):
    """`visible` names the GPUs that Slurm shows this task. The process group is real, and runs on Gloo."""
    init = dist.init_process_group
    with (
        patch.multiple(
            torch.accelerator,
            # torch itself asks without `check_available`, and has to see that there is none.
            current_accelerator=lambda check_available=False: torch.device("cuda") if check_available else None,
            device_count=lambda: len(visible[int(os.environ["RANK"])]),
            set_device_index=lambda device: None,
        ),
        patch.object(
            torch.cuda,
            "get_device_properties",
            lambda device: SimpleNamespace(uuid=visible[int(os.environ["RANK"])][device.index]),
        ),
        patch.object(dist, "init_process_group", lambda backend, **options: init("gloo", **options)),
    ):
        try:
            print(World.join("cuda").device, file=sys.stderr)
        except InputError as error:
            print(error, file=sys.stderr)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["a", "b"], ["cuda:0"] * 2),  # --ntasks-per-gpu=1, --gpus-per-task=1, --gpu-bind=single:1
        (["ab", "ab", "cd", "cd"], ["cuda:0", "cuda:1"] * 2),  # --gpu-bind=closest
        (["a", "a"], ["ranks 0 and 1 have the same GPU"] * 2),  # --ntasks-per-gpu=2
    ],
)
def test_each_task_finds_the_gpu_that_slurm_binds_it_to(visible, expected):
    size, port = len(visible), str(jobs.free_port())
    tasks = [srun(rank, size) | {"MASTER_PORT": port} for rank in range(size)]
    variables = [task | slurm.task(task).variables() for task in tasks]
    with jobs.Job(size, join_with_gpus, visible, variables=variables) as job:
        assert job.statuses() == [0] * size, job.said()
        assert all(text in job.said(rank) for rank, text in enumerate(expected))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_kubernetes_pods_wait_for_the_first_pod_before_they_start_torchrun(write, tmp_path):
    _, manifest = yaml.safe_load_all((EXAMPLES / "kubernetes.yml").read_text())
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    os.chmod(write("bin/torchrun", '#!/bin/sh\necho "$@"\n'), 0o755)
    os.chmod(write("bin/sleep", f"#!/bin/sh\ntouch {tmp_path}/waiting\n"), 0o755)
    with socket.socket() as first_pod, ExitStack() as stack:
        first_pod.bind(("127.0.0.1", 0))
        script = container["args"][0].replace("samestep-0.samestep", "127.0.0.1")
        script = script.replace("29400", str(first_pod.getsockname()[1]))

        def start(index):
            variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "JOB_COMPLETION_INDEX": str(index)}
            pod = subprocess.Popen([*container["command"], script], env=variables, stdout=subprocess.PIPE, text=True)
            stack.callback(pod.kill)
            return pod

        assert "is_host=1," in start(0).communicate(timeout=60)[0]
        second = start(1)
        while not (tmp_path / "waiting").exists():
            assert second.poll() is None
            time.sleep(0.01)
        first_pod.listen()
        assert "is_host=0," in second.communicate(timeout=60)[0]


def sum_of_ranks():
    world = World.join("cpu", timeout_s=60)
    assert world.all_reduce_sum(torch.tensor(world.rank + 1.0)) == world.size * (world.size + 1) / 2
    group = world.mesh(a=world.size, b=1).get_group("a")
    assert group._get_backend(world.device).options._timeout.total_seconds() == 180  # and not torch's own


def test_restarted_ranks_meet_in_a_store_that_has_the_addresses_of_dead_ones(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent keeps one
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    for size in (3, 2, 3):
        variables = [{"RANK": str(rank), "WORLD_SIZE": str(size), **rendezvous} for rank in range(size)]
        with jobs.Job(size, sum_of_ranks, variables=variables) as job:
            assert job.statuses() == [0] * size, job.said()


@pytest.fixture
def machines():
    """Two network namespaces, joined by one cable and to nothing else."""
    names = [f"ss{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        lines = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for number, name in enumerate(names, start=1):
            lines += [f"-n {name} address add 10.0.0.{number}/24 dev cable"]
            lines += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_job_continues_when_a_machine_is_killed_and_when_it_returns(setup, write, tmp_path, machines):
    settings = {"train__batch_size": 5, "train__length": 10**6, "checkpoint__every": 3, "optimizer__lr": 1e-4}
    config, unbroken = (setup(DOCUMENTS, output=name, **settings) for name in ("run", "unbroken"))
    file, output = write("config.yaml", yaml.dump(config)), tmp_path / "agents.log"

    def start(number):
        words = f"""ip netns exec {machines[number]} {sys.executable} -m torch.distributed.run --nnodes 1:2
            --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 10.0.0.1:29400 --rdzv-id test
            --rdzv-conf is_host={number == 0},last_call_timeout=3,keep_alive_interval=2
            --local-addr 10.0.0.{number + 1} -m samestep train {file}"""
        variables = {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with output.open("a") as stream:
            agent = psutil.Popen(words.split(), stderr=stream, env=os.environ | variables)
        stack.callback(lambda: agent.poll() is None and (agent.kill(), agent.wait()))
        return agent

    def train_on(processes):
        """Until the newest start has that many, and has saved twice."""
        deadline = time.monotonic() + 300
        while True:
            with suppress(FileNotFoundError):
                newest = jobs.said(config).rpartition("Model: ")[2]
                if f"on {processes} x cpu" in newest and newest.count("Saved ") >= 2:
                    return
            assert first.poll() is None and time.monotonic() < deadline, output.read_text()
            time.sleep(0.05)

    with ExitStack() as stack:
        first, second = start(0), start(1)
        train_on(2)
        ranks = second.children()
        second.kill()  # the agent alone: its rank must follow
        train_on(1)
        second = start(1)
        train_on(2)
        ranks += first.children() + second.children()
        for agent in (first, second):
            agent.send_signal(signal.SIGTERM)
        for agent in (first, second):
            agent.wait(120)
    assert len(ranks) == 3 and not [r for r in ranks if r.is_running() and r.status() != psutil.STATUS_ZOMBIE]
    assert re.findall(r"on (\d) x cpu", jobs.said(config))[-3:] == ["2", "1", "2"]

    steps = jobs.last_step(config)
    assert jobs.saved_steps(config)[-1] == steps
    jobs.fit(unbroken, stop_at=steps)
    assert jobs.column(config, "step") == list(range(1, steps + 1))
    assert jobs.column(config, "tokens") == jobs.column(unbroken, "tokens")
    assert jobs.column(config, "loss") == pytest.approx(jobs.column(unbroken, "loss"), abs=1e-4)
