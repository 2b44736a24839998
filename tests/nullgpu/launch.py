"""Runs a function on the null GPU in fresh processes, one for each rank.

torch reads a card's properties once in a process, so each case needs processes of its own.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import jobs
from nullgpu import nccl_order

_TIMEOUT_S = 600


def preload():
    """Has the fork server import everything once, so that each later process starts at once."""
    multiprocessing.set_forkserver_preload(["nullgpu.preloaded"])


def run(function, *arguments, card="H100", ranks=1, sizes_match=True, one_machine=True):
    """Returns each rank's result, or raises the first error. With several ranks it checks their NCCL calls.

    Set `sizes_match` to false where the size of a send follows values, which the null GPU does not compute.
    Without `one_machine`, each rank has its own and uses `cuda:0`, so that all of them can use the same cached kernels.
    """
    with tempfile.TemporaryDirectory() as folder:
        common = {"NULLGPU": card, "NULLGPU_NCCL": f"{folder}/nccl"}
        if ranks > 1:
            common |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
        variables = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank * one_machine)} for rank in range(ranks)]
        with jobs.Job(ranks, _rank, folder, function, arguments, variables=variables) as job:
            results = _results(job, folder)
        if ranks > 1:
            files = [Path(folder, f"nccl.{rank}") for rank in range(ranks)]
            nccl_order.replay([nccl_order.read_calls(file, sizes_match) for file in files if file.exists()])
        return results


def finish(result):
    """Ends this rank at once with `result`, from anywhere in `function`. A large model is then never saved."""
    _exit_with(result, None)


def _results(job, folder):
    results = {}
    while running := {process.sentinel: rank for rank, process in enumerate(job.ranks) if rank not in results}:
        ended = wait(list(running), _TIMEOUT_S)
        assert ended, f"the job hangs\n{job.said()}"
        for rank in map(running.get, ended):
            outcome = Path(folder, f"outcome.{rank}")
            assert outcome.exists(), f"rank {rank} died with status {job.ranks[rank].exitcode}\n{job.said(rank)}"
            results[rank], error = pickle.loads(outcome.read_bytes())
            if error:
                error.add_note(job.said(rank)[-4000:])
                raise error
    return [results[rank] for rank in sorted(results)]


def _rank(folder, function, arguments):
    os.environ["NULLGPU_OUTCOME"] = f"{folder}/outcome.{os.environ['RANK']}"
    try:
        result = function(*arguments)
    except BaseException:
        _exit_with(None, AssertionError(traceback.format_exc()))
    _exit_with(result, None)


def _exit_with(result, error):
    outcome = Path(os.environ["NULLGPU_OUTCOME"])
    outcome.write_bytes(pickle.dumps((result, error)))
    # NCCL's calls do not block here, so rank 0 could end, and take the job's store with it, while others still need it.
    while not error and 0 < len([*outcome.parent.glob("outcome.*")]) < int(os.environ.get("WORLD_SIZE", 1)):
        time.sleep(0.01)
    os._exit(0)
