"""Benchmarks samestep against the other installed trainers, on a GPU if there is one and otherwise on the CPU.

On the tests' null GPU it times nothing, and counts each contestant's launches, waits, matrix FLOPs and memory.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from samestep import null_gpu

import charts
import machine
import report
from contestants import CONTESTANTS, OUT_OF_MEMORY
from report import NOT_RUN, Result
from workloads import DEFAULTS, WORKLOADS, tokens_per_step, write_data, write_model


@dataclass(frozen=True)
class Setup:
    """The settings and files that all contestants of one workload share."""

    workload: str
    steps: int
    model: str
    folder: Path


class ContestantProcess:
    """A contestant's process, which takes one step each time it is told to."""

    def __init__(self, name: str, setup: Setup, rows: int) -> None:
        self.name, self.setup, self.result = name, setup, Result(rows)
        self._process: subprocess.Popen[bytes] | None = None
        self._output = Path(tempfile.mkdtemp(dir=setup.folder))

    def step(self) -> bool:
        """Runs one step, and returns whether the process is still running."""
        began = time.time()
        if self._process is None:
            self._start()
        elif self._process.poll() is None:
            self._process.stdin.write(b"\n")
        for metadata in map(json.loads, self._reports):
            if "ended" in metadata:
                if not null_gpu.ACTIVE:
                    self.result.seconds.append(metadata["ended"] - began)
                self.result.peak_bytes = max(self.result.peak_bytes, metadata["peak_bytes"])
                self.result.last_step = {"peak_bytes": metadata["peak_bytes"], **metadata["counts"]}
                return True
            self.result.losses.append(metadata["loss"])
            self.result.grad_norms.append(metadata["grad_norm"])
            self.result.kernels = metadata["kernels"]
        self._reports.close()
        self._process.communicate()
        if self._process.returncode == OUT_OF_MEMORY:
            self.result.failure = "out of memory"
        elif self._process.returncode or len(self.result.losses) != self.setup.steps:
            log = (self._output / "output.log").read_text(errors="replace")
            print(f"{self.name} failed:\n{log}", file=sys.stderr, flush=True)
            errors = re.findall(r"^(?:\[rank0\]: )?([\w.]*(?:Error|Exception)\b.*|Fatal .*)", log, re.MULTILINE)
            self.result.failure = "failed"
            self.result.error = errors[-1][:300] if errors else f"exit status {self._process.returncode}"
        return False

    def _start(self) -> None:
        setup, (reading, writing) = self.setup, os.pipe()
        environment = os.environ | {
            # One GPU, since Trainer would spread a batch over all that it sees.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if not null_gpu.ACTIVE:  # each timed contestant has its own caches, empty at its first run
            caches = ("SAMESTEP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            environment |= {variable: str(setup.folder / self.name / variable.lower()) for variable in caches}
        script = Path(__file__).with_name("contestants.py")
        command = [script, self.name, setup.workload, setup.steps, setup.model, setup.folder, self._output / "run"]
        with (self._output / "output.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, [*command, self.result.rows, writing])],
                bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, pass_fds=[writing],
            )  # fmt: skip
        os.close(writing)
        self._reports = os.fdopen(reading)


def run_in_turns(processes: list[ContestantProcess]) -> list[Result]:
    """Runs one step of each in turn, so that drift in the machine's speed affects all of them equally."""
    running = processes
    while running:
        running = [process for process in running if process.step()]
    return [process.result for process in processes]


def run_alone(name: str, setup: Setup, rows: int, twice: bool) -> Result:
    (result,) = run_in_turns([ContestantProcess(name, setup, rows)])
    if result.failure == "out of memory" and rows > 1 and not name.startswith("samestep"):
        return run_alone(name, setup, rows // 2, twice)
    if twice and not result.failure:
        cold, (result,) = result, run_in_turns([ContestantProcess(name, setup, rows)])
        result.cold_start_s = cold.seconds[0]
    return result


def measure(
    workload_name: str, arguments: argparse.Namespace, warm_start: bool
) -> Iterator[tuple[dict[str, Result], list[int]]]:
    """Yields all results and each step's token count, whenever a contestant has finished."""
    workload = WORKLOADS[workload_name].shortened(arguments.layers, arguments.steps)
    others = workload.contestants if arguments.peers is None else arguments.peers
    names = dict.fromkeys(arguments.contestants or ["samestep", *others])
    rows = {name: min(CONTESTANTS[name].rows or workload.peer_rows, workload.batch_size) for name in names}
    missing = {name: ", ".join(CONTESTANTS[name].missing) for name in names}
    results = {
        name: Result(rows[name], failure=f"needs {missing[name]}" if missing[name] else NOT_RUN) for name in names
    }
    present = [name for name in names if not missing[name]]
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(workload_name, workload.steps, write_model(workload, Path(scratch)), Path(scratch))
        write_data(workload, arguments.chats if workload.shape is None else None, setup.folder / "data.jsonl")
        tokens = tokens_per_step(workload, setup.folder)
        if arguments.in_turns:
            results |= zip(
                present, run_in_turns([ContestantProcess(name, setup, rows[name]) for name in present]), strict=True
            )
        yield results, tokens
        for name in [] if arguments.in_turns else present:
            if name == "samestep-equal-pass" and "trainer-liger" in results:
                rows[name] = results["trainer-liger"].rows
            results[name] = run_alone(name, setup, rows[name], twice=warm_start and name == "samestep")
            yield results, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: those for this device")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--contestants", nargs="+", choices=CONTESTANTS, help="default: those of each workload")
    chosen.add_argument("--peers", nargs="*", choices=CONTESTANTS, help="short for --contestants samestep ...")
    parser.add_argument("--chats", type=Path, help="a file of chats for sft-cpu; default: generated tokens")
    parser.add_argument("--in-turns", action="store_true", help="a step each in turn; all must fit in memory at once")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="for the table, chart and timings")
    parser.add_argument("--steps", type=int, choices=range(2, 101), metavar="N", help="in place of each workload's")
    parser.add_argument("--layers", type=int, choices=range(1, 101), metavar="N", help="in place of each model's")
    arguments = parser.parse_args()

    host = machine.describe()
    heading = host.description + (f"; layers: {arguments.layers}, not the workloads' own" if arguments.layers else "")
    print(heading, flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    tables, timings = {}, {}
    for name in arguments.workloads or DEFAULTS["cuda" if host.gpu else "cpu"]:
        # Write after each contestant, so that an interrupted benchmark keeps its results so far.
        for results, tokens in measure(name, arguments, warm_start=host.gpu and not host.rehearsal):
            tables[name] = (report.CountTable if host.rehearsal else report.Standings)(name, results, tokens)
            timings[name] = {"tokens": tokens, "results": {key: asdict(result) for key, result in results.items()}}
            text = "\n\n".join([heading, *(table.markdown() for table in tables.values())])
            (arguments.out / "table.md").write_text(text + "\n")
            (arguments.out / "timings.json").write_text(json.dumps(timings, indent=1))
        print(f"\n{tables[name].markdown()}", flush=True)
        if not host.rehearsal:
            speeds = {workload: table.speeds for workload, table in tables.items()}
            (arguments.out / "chart.svg").write_text(charts.bars(speeds, "tokens/s"))
    if not all(table.sound for table in tables.values()):
        sys.exit("A contestant failed, or the losses disagree, so these results are not valid.")


if __name__ == "__main__":
    main()
