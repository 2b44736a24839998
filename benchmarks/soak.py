"""Interrupt tiny runs and damage their files at random, resume them, and compare each with an unbroken run.

    python benchmarks/soak.py --faults 1000

A run is started with the same command until it finishes. Each start is killed or signalled, and between two starts a
checkpoint, the data cache or a log may be damaged. A run that keeps its layout trains with dropout, and must match the
unbroken run bit for bit. A run that changes its layout at every start must match its losses to 1e-4.

The seed decides each run's faults. Where exactly a signal lands also depends on the timing of threads.
"""

import argparse
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils import logging

from samestep import Trainer
from samestep.cli.launch import as_rank
from samestep.config import load_config
from samestep.errors import SamestepError
from samestep.metrics import MEASURED

from soak_faults import AFTER_JOINING, DAMAGE, NOT_SENT, Interruption
from soak_workloads import LAYOUTS, WORKLOADS, Config

TOLERANCE = 1e-4
_DROPOUT = 0.1
_HANG_SECONDS = 300
_MAX_STARTS = 200
_COUNTS = ("rows", "tokens", "target_tokens", "epoch", "lr")
# This process is the fork server. It only imports, so that every rank starts with no state from an earlier one.
_FORK = multiprocessing.get_context("fork")

Key = tuple[str, int, str]  # A record's kind, step and evaluation set.


class Failure(Exception):
    pass


class Run:
    """A run folder with a data cache of its own."""

    def __init__(self, folder: Path, workload: str, config: Config, dropout: float) -> None:
        self.folder, self._workload, self._config, self._dropout = folder, workload, config, dropout
        folder.mkdir()

    def start(self, layout: str, interruption: Interruption | None = None) -> tuple[bool, bool]:
        """Run one job to its end. Returns whether the run finished, and whether the interruption was sent."""
        processes = LAYOUTS[layout][0]
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        pids, sent = _FORK.RawArray("i", processes), _FORK.RawValue("i", NOT_SENT)
        arguments = layout, port, interruption, pids, sent
        ranks = [_FORK.Process(target=self._rank, args=(rank, *arguments)) for rank in range(processes)]
        try:
            for rank, process in enumerate(ranks):
                process.start()
                pids[rank] = process.pid
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                # Ranks that have not joined the job cannot notice a death. A launcher would end them.
                if sent.value not in (NOT_SENT, AFTER_JOINING) and len(running) < processes:
                    break
                if not wait(running, _HANG_SECONDS):
                    raise Failure("the job hangs")
                pids[:] = [process.pid if process.is_alive() else 0 for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.join()
        statuses = [process.exitcode for process in ranks]
        for rank, status in enumerate(statuses):
            self._check_exit(rank, status, interruption.number if interruption and sent.value else None)
        return not any(statuses), sent.value != NOT_SENT

    def records(self) -> list[tuple[Key, dict[str, Any]]]:
        """The readable train and eval records, without their timings."""
        file, records = self.folder / "run" / "metrics.jsonl", []
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with suppress(ValueError):
                if (record := json.loads(line.decode()))["kind"] in ("train", "eval"):
                    key = record["kind"], record["step"], record.get("set", "")
                    records.append((key, {name: value for name, value in record.items() if name not in MEASURED}))
        return records

    def exported_weights(self) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in self.folder.glob("run/model/*.safetensors")}

    def snapshots(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("run/snapshots/step-*"))

    def _rank(self, rank: int, layout: str, port: int, interruption: Interruption | None, pids: Any, sent: Any) -> None:
        processes, axes = LAYOUTS[layout]
        os.dup2(os.open(self.folder / f"rank-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        os.environ["SAMESTEP_CACHE"] = str(self.folder / "cache")
        if processes > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(processes), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        config = self._config | {"output": str(self.folder / "run"), "layout": {"device": "cpu", **axes}}
        arguments = WORKLOADS[self._workload].trainer_arguments(self._dropout)
        try:
            with as_rank(load_config(config, has_eval=True), None):  # It gives the command line's exit statuses.
                if interruption and rank == interruption.trigger_rank:
                    interruption.arm(self.folder, pids, sent)
                Trainer(config, **arguments).fit()
        except SamestepError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.status)
        if interruption is None:
            (self.folder / f"modules-{rank}.txt").write_text("\n".join(sys.modules))

    def _check_exit(self, rank: int, status: int | None, number: signal.Signals | None) -> None:
        output = (self.folder / f"rank-{rank}.txt").read_text()
        allowed = {0} if number is None else {0, -signal.SIGKILL, -number, 128 + number}
        lost_a_peer = number is not None and status == 1 and "lost another rank" in output
        if "Traceback" in output or not (status in allowed or lost_a_peer):
            raise Failure(f"rank {rank} ended with status {status}:\n{output[-3000:]}")


class Soak:
    def __init__(self, folder: Path, seed: int, damage: list[str]) -> None:
        self.faults: Counter[str] = Counter()
        self.runs: Counter[str] = Counter()
        self.starts, self.failures, self.largest_difference = 0, 0, 0.0
        self._folder, self._seed, self._damage = folder, seed, damage
        self._configs: dict[tuple[str, float], Config] = {}
        self._unbroken: dict[tuple[str, float, str], Run] = {}

    def run(self, index: int) -> None:
        """The workloads take turns, and each keeps its layout in two runs of three."""
        rng, history = random.Random(f"{self._seed}/{index}"), list[str]()
        turn, position = divmod(index, len(WORKLOADS))
        workload = list(WORKLOADS)[position]
        layouts = WORKLOADS[workload].layouts
        is_fixed = (turn + position) % 3 != 2
        if is_fixed:
            layouts = (rng.choice(["single", rng.choice(layouts[1:])]),)
        title = f"{workload}, {layouts[0] if is_fixed else 'changing layouts'}"
        before = self.faults.total()
        try:
            dropout = _DROPOUT * is_fixed
            unbroken = self._unbroken_run(workload, dropout, layouts[0])
            run = Run(self._folder / f"run-{index}", workload, self._configs[workload, dropout], dropout)
            self._finish_despite_faults(run, unbroken, layouts, rng, history)
        except Failure as failure:
            self.failures += 1
            print(f"run {index} ({title}) FAILED, in {self._folder}:", *history[-8:], failure, sep="\n  ", flush=True)
        else:
            shutil.rmtree(run.folder)
            self.runs[title] += 1
            print(f"run {index} ({title}) matches after {self.faults.total() - before} faults", flush=True)

    def _finish_despite_faults(
        self, run: Run, unbroken: Run, layouts: tuple[str, ...], rng: random.Random, history: list[str]
    ) -> None:
        expected, is_exact = dict(unbroken.records()), len(layouts) == 1
        destroyed: set[Key] = set()  # The records that damage has removed from metrics.jsonl.
        for _ in range(_MAX_STARTS):
            layout = rng.choice([layouts[0], rng.choice(layouts)])
            interruption = Interruption.draw(rng, LAYOUTS[layout][0])
            history.append(f"{layout}: {interruption}")
            finished, was_sent = run.start(layout, interruption)
            self.starts += 1
            self.faults[interruption.number.name] += was_sent
            for key, record in (records := run.records()):  # Also those that the next start will discard.
                self._compare(key, record, expected.get(key), is_exact)
            if finished:
                break
            for kind in self._damage:
                if rng.random() < 0.35 and (description := DAMAGE[kind](run.folder, rng)):
                    self.faults[f"damaged {kind}"] += 1
                    history.append(description)
            destroyed |= dict(records).keys() - dict(run.records()).keys()
        else:
            raise Failure("the run makes no progress")

        keys = [key for key, _ in records]
        if keys != [key for key in expected if key in keys or key not in destroyed]:
            raise Failure(f"records are missing, repeated or out of order: {keys}")
        # A start that finds the run finished leaves the file as it is.
        has_trained = "This run is finished" not in (run.folder / "rank-0.txt").read_text()
        for line in (run.folder / "run" / "metrics.jsonl").read_bytes().splitlines() if has_trained else ():
            if not (line.startswith(b'{"kind"') and line.endswith(b"}")):
                raise Failure(f"metrics.jsonl has a damaged line: {line!r}")
        if run.snapshots() != unbroken.snapshots():
            raise Failure(f"the snapshots are {run.snapshots()}")
        weights, expected_weights = run.exported_weights(), unbroken.exported_weights()
        if weights.keys() != expected_weights.keys() or (is_exact and weights != expected_weights):
            raise Failure("the export differs")

    def _compare(self, key: Key, record: dict[str, Any], expected: dict[str, Any] | None, is_exact: bool) -> None:
        if expected is None or is_exact:
            matches = record == expected
        else:
            difference = abs(record["loss"] - expected["loss"])
            self.largest_difference = max(self.largest_difference, difference)
            matches = difference <= TOLERANCE and all(record.get(name) == expected.get(name) for name in _COUNTS)
        if not matches:
            raise Failure(f"{key} is {record}, and in the unbroken run {expected}")

    def _unbroken_run(self, workload: str, dropout: float, layout: str) -> Run:
        if (workload, dropout) not in self._configs:
            inputs = self._folder / f"inputs-{workload}-{dropout}"
            self._configs[workload, dropout] = WORKLOADS[workload].config(inputs, dropout)
        if (key := (workload, dropout, layout)) not in self._unbroken:
            folder = Path(tempfile.mkdtemp(prefix=f"unbroken-{workload}-{layout}-", dir=self._folder), "job")
            run = Run(folder, workload, self._configs[workload, dropout], dropout)
            run.start(layout)
            if not run.exported_weights():
                raise Failure("the unbroken run has exported no weights")
            _preload((folder / "modules-0.txt").read_text().split())
            self._unbroken[key] = run
        return self._unbroken[key]


def _preload(modules: list[str]) -> None:
    """Import what a job has imported, and fill the libraries' tables, so that later jobs need not."""
    with warnings.catch_warnings(action="ignore"):
        for name in (name for name in modules if name not in sys.modules):
            with suppress(ImportError):  # Some modules exist only at run time.
                importlib.import_module(name)
    get_checkpoint_conversion_mapping("llama")
    with torch._subclasses.FakeTensorMode():
        torch.zeros(2).add(1)
    gc.freeze()  # Otherwise each rank's first collection copies all of this process's pages.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000, help="start no further run after this many faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, nargs="+", metavar="INDEX", help="do only these runs")
    parser.add_argument("--damage", nargs="*", choices=DAMAGE, default=list(DAMAGE), help="what may be damaged")
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    folder, began = Path(tempfile.mkdtemp(prefix="samestep-soak-")), time.monotonic()
    soak = Soak(folder, options.seed, options.damage)
    for index in options.runs or itertools.takewhile(lambda _: soak.faults.total() < options.faults, itertools.count()):
        soak.run(index)

    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    print(f"\n{soak.faults.total()} faults in {soak.starts} starts: {dict(soak.faults.most_common())}")
    print(f"{soak.runs.total()} runs match their unbroken runs: {dict(sorted(soak.runs.items()))}")
    print(f"With changing layouts, the losses differ by at most {soak.largest_difference:.1e}.")
    print(f"It took {time.monotonic() - began:.0f} s, and {cpu_seconds:.0f} CPU-seconds.")
    if soak.failures:
        sys.exit(f"{soak.failures} runs failed. Their files are in {folder}; repeat one with --runs INDEX.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
