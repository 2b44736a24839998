"""What `train.bitwise` costs on the `sft-cpu` workload, with the machine's cores in one process and in two.

Each run is `samestep train`. Its first step is not timed, and it is ended before it saves anything.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import workloads

TARGET = 0.10


class Speed(NamedTuple):
    tokens_per_s: float
    cpu_s_per_step: float  # of all ranks and threads. It tells little if threads wait for each other by spinning


def config_for(name: str, chats: Path | None, folder: Path) -> dict[str, Any]:
    workload = workloads.WORKLOADS[name]
    workloads.write_data(workload, chats, folder / "data.jsonl")
    return {
        "model": {"name": workloads.write_model(workload, folder)},
        "data": {"train": "data.jsonl", "seq_len": workload.seq_len, "packing": "none", "shuffle": False},
        "train": {"batch_size": workload.batch_size, "precision": workload.precision, "length": 100_000},
        "layout": {"device": "cpu"},
        "log": {"every": 1},
    }


def measure(config: Path, processes: int, bitwise: bool, steps: int) -> Speed:
    output = config.with_name(f"run-{processes}-{bitwise}")
    words = ["train", config, f"output={output}", f"train.bitwise={str(bitwise).lower()}", "--nproc", processes]
    with config.with_name("log.txt").open("w+") as log:
        job = psutil.Popen([sys.executable, "-m", "samestep", *map(str, words)], stdout=log, stderr=subprocess.STDOUT)
        cpu_seconds = []
        try:
            for step in (1, 1 + steps):
                while len(records := _records(output)) < step:
                    if job.poll() is not None:
                        sys.exit(f"The run has failed:\n{Path(log.name).read_text()}")
                    time.sleep(0.05)
                cpu_seconds.append(sum(sum(each.cpu_times()[:2]) for each in (job, *job.children())))
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in (*job.children(), job):
                    process.kill()
            job.wait()
    tokens, seconds = (sum(record[name] for record in records[1 : 1 + steps]) for name in ("tokens", "step_s"))
    return Speed(tokens / seconds, (cpu_seconds[1] - cpu_seconds[0]) / steps)


def _records(output: Path) -> list[dict[str, Any]]:
    file = output / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == "train"]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=Path, help="A file of chats. Without it, they are generated.")
    parser.add_argument("--workload", choices=["sft-cpu", "sft-tiny"], default="sft-cpu")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, default=2, help="The steps to time.")
    arguments = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(config_for(arguments.workload, arguments.chats, Path(folder))))
        print("| Processes | tokens/s | Bitwise | Cost | CPU seconds per step | Bitwise |\n" + "| ---: " * 6 + "|")
        costs = []
        for processes in arguments.processes:
            plain, bitwise = (measure(config, processes, option, arguments.steps) for option in (False, True))
            costs.append(1 - bitwise.tokens_per_s / plain.tokens_per_s)
            speeds = f"{plain.tokens_per_s:,.0f} | {bitwise.tokens_per_s:,.0f} | {costs[-1]:.1%}"
            print(f"| {processes} | {speeds} | {plain.cpu_s_per_step:.1f} | {bitwise.cpu_s_per_step:.1f} |", flush=True)
    print(f"\nThe target, a cost of at most {TARGET:.0%}, is {'met' if max(costs) <= TARGET else 'missed'}.")


if __name__ == "__main__":
    main()
