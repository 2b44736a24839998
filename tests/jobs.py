"""Runs samestep on real processes, and reads what a run has written."""

import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from samestep import Callback, Trainer
from samestep.cli import main
from samestep.metrics import BY_RANK, EVAL_SECONDS, MEASURED

# Forked from a server that has the imports, a rank starts in a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")

#: With these, the momentum after one step is exactly that step's gradient.
KEEP_GRADIENTS = {
    "optimizer__kind": "sgd",
    "optimizer__momentum": 0.5,
    "optimizer__weight_decay": 0,
    "optimizer__clip": None,
    "train__length": 1,
}


class NoRecompiles(Callback):
    """The start-up probe has compiled all that a run needs."""

    def on_start(self, state):
        torch.compiler.set_stance("fail_on_recompile")

    def on_end(self, state):
        torch.compiler.set_stance("default")


def slow(*values):
    """A case of a table that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def on_ranks(ranks, function, *arguments, backend="gloo"):
    """`function(*arguments)` on each rank. Returns their results, or raises the first error."""
    if ranks == 1:
        return [function(*arguments)]
    with tempfile.TemporaryDirectory() as folder:
        common = (ranks, backend, folder, dict(os.environ), function, arguments)
        processes = [_CONTEXT.Process(target=_rank, args=(rank, *common)) for rank in range(ranks)]
        for process in processes:
            process.start()
        try:
            results = {}
            while running := {p.sentinel: rank for rank, p in enumerate(processes) if rank not in results}:
                ended = wait(list(running), timeout=600)
                assert ended, "the job hangs"
                for rank in map(running.get, ended):
                    results[rank], error = pickle.loads(Path(folder, str(rank)).read_bytes())
                    if error:
                        raise error
            return [results[rank] for rank in range(ranks)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(rank, ranks, backend, folder, environment, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        outcome = function(*arguments), None
        dist.all_reduce(torch.zeros(1))
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = None, error
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


class Job:
    """Ranks that run in the background, without a launcher, while the test watches or kills them."""

    def __init__(self, ranks, function, *arguments, variables=None):
        self._folder = tempfile.TemporaryDirectory()
        meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        variables = variables or [{"RANK": str(rank), **meeting} for rank in range(ranks)]
        self.ranks = [
            _CONTEXT.Process(target=_member, args=(dict(os.environ) | own, self._output(rank), function, arguments))
            for rank, own in enumerate(variables)
        ]
        for rank in self.ranks:
            rank.start()

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert condition() or (self.ranks[0].is_alive() and time.monotonic() < deadline), self.said()
            time.sleep(0.002)

    def statuses(self, seconds=120):
        """Wait for each rank to exit, and return the exit statuses."""
        for rank in self.ranks:
            rank.join(seconds)
            assert not rank.is_alive(), f"the job hangs\n{self.said()}"
        return [rank.exitcode for rank in self.ranks]

    def said(self, rank=0):
        return self._output(rank).read_text()

    def _output(self, rank):
        path = Path(self._folder.name, str(rank))
        path.touch()
        return path

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for rank in self.ranks:
            rank.kill()
            rank.join()
        self._folder.cleanup()


def _member(environment, output, function, arguments):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    function(*arguments)


def command_line(*words):
    """For a Job: the command, without the seconds that a new interpreter takes."""
    sys.argv = ["samestep", *map(str, words)]
    main()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _fit(config, options, callbacks):
    return Trainer(config, callbacks=callbacks).fit(**options)


def fit(config, ranks=1, callbacks=(), **options):
    backend = "cpu:gloo,cuda:nccl" if config["layout"]["device"] == "cuda" else "gloo"
    return on_ranks(ranks, _fit, config, options, callbacks, backend=backend)[0]


def _evaluate(config):
    return list(map(_without_duration, Trainer(config).evaluate()))


def evaluate(config, ranks=1):
    return on_ranks(ranks, _evaluate, config)[0]


def command(*words, status=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", "samestep", *map(str, words)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    return done


def forked_command(*words, status=0):
    """Like `command`, without the seconds that a new interpreter takes."""
    with tempfile.NamedTemporaryFile("r") as output, Job(1, _printing_to, output.name, words, variables=[{}]) as job:
        assert job.statuses() == [status], job.said()
        return subprocess.CompletedProcess(words, status, output.read(), job.said())


def _printing_to(file, words):
    os.dup2(os.open(file, os.O_WRONLY), 1)
    command_line(*words)


def _without_duration(record):
    return {name: value for name, value in record.items() if name != EVAL_SECONDS}


def records(config, kind="train", timed=False):
    """Without `timed`, evaluations lack their duration, so that they can be compared."""
    lines = Path(config["output"], "metrics.jsonl").read_text().splitlines()
    parsed = [json.loads(line, parse_constant=lambda word: 1 / 0) for line in lines]
    return [record if timed else _without_duration(record) for record in parsed if record["kind"] == kind]


def results(config, any_layout=False):
    """The train records without timings, and with `any_layout` also without the fields that depend on the layout."""
    left_out = MEASURED | BY_RANK if any_layout else MEASURED
    return [{name: value for name, value in record.items() if name not in left_out} for record in records(config)]


def column(config, name, kind="train"):
    return [record[name] for record in records(config, kind)]


def last_step(config):
    """The last step in metrics.jsonl, which a job may be writing."""
    file = Path(config["output"], "metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def saved_steps(config, folder="checkpoints"):
    return sorted(int(path.name[5:]) for path in Path(config["output"], folder).glob("step-*"))


def said(config):
    return Path(config["output"], "train.log").read_text()


def stored(config, prefix="", suffix="", step=None, kind="checkpoints"):
    """A checkpoint's tensors, by default the newest one's, read with torch's own reader."""
    step = saved_steps(config, kind)[-1] if step is None else step
    folder = Path(config["output"], kind, f"step-{step:06d}", "tensors")
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    chosen = {name: t for name, t in tensors.items() if name.startswith(prefix) and name.endswith(suffix)}
    return {name.removeprefix(prefix).removesuffix(suffix): tensor for name, tensor in chosen.items()}


def gradients(config):
    """The gradients of a run that was made with KEEP_GRADIENTS."""
    return stored(config, "optimizer/", "/momentum_buffer")


def assert_identical(found, reference):
    assert found.keys() == reference.keys()
    assert [name for name in reference if not torch.equal(found[name], reference[name])] == []
