"""Running samestep on real processes, and reading what a run left."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from samestep import Trainer

# Forked from a server that has the imports, a rank starts in a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["samestep.api", "samestep.parallel.sharded", "transformers.models.llama.modeling_llama"]
)

#: With these, the momentum after one step is exactly that step's gradient.
KEEP_GRADIENTS = {
    "optimizer__kind": "sgd",
    "optimizer__momentum": 0.5,
    "optimizer__weight_decay": 0,
    "optimizer__clip": None,
    "train__length": 1,
}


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
                ended = wait(list(running), timeout=300)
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


def _fit(config, options, callbacks):
    return Trainer(config, callbacks=callbacks).fit(**options)


def fit(config, ranks=1, callbacks=(), **options):
    backend = "cpu:gloo,cuda:nccl" if config["layout"]["device"] == "cuda" else "gloo"
    return on_ranks(ranks, _fit, config, options, callbacks, backend=backend)[0]


def _evaluate(config):
    return Trainer(config).evaluate()


def evaluate(config, ranks=1):
    return on_ranks(ranks, _evaluate, config)[0]


def command(*words, status=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", "samestep", *map(str, words)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    return done


def records(config, kind="train"):
    lines = Path(config["output"], "metrics.jsonl").read_text().splitlines()
    parsed = [json.loads(line, parse_constant=lambda word: 1 / 0) for line in lines]
    return [record for record in parsed if record["kind"] == kind]


def column(config, name, kind="train"):
    return [record[name] for record in records(config, kind)]


def said(config):
    return Path(config["output"], "train.log").read_text()


def stored(config, prefix="", suffix=""):
    """The newest checkpoint's tensors, read with torch's own reader."""
    folder = max(Path(config["output"], "checkpoints").glob("step-*")) / "tensors"
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    chosen = {name: t for name, t in tensors.items() if name.startswith(prefix) and name.endswith(suffix)}
    return {name.removeprefix(prefix).removesuffix(suffix): tensor for name, tensor in chosen.items()}


def gradients(config):
    """Of a run with KEEP_GRADIENTS."""
    return stored(config, "optimizer/", "/momentum_buffer")


def assert_identical(found, reference):
    assert found.keys() == reference.keys()
    assert [name for name in reference if not torch.equal(found[name], reference[name])] == []
