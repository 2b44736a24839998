"""samestep beside the trainers that are installed: on a GPU if there is one, and on the CPU otherwise."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import charts
import report
from contestants import CONTESTANTS, OUT_OF_MEMORY
from report import Result
from workloads import DEFAULTS, WORKLOADS, tokens_per_step, write_data, write_model


@dataclass(frozen=True)
class Course:
    """What the contestants of one workload share."""

    workload: str
    model: str
    folder: Path


class Racer:
    """A contestant's process, which takes one step each time it is told to."""

    def __init__(self, name: str, course: Course, rows: int) -> None:
        self.name, self.course, self.result = name, course, Result(rows)
        self._process: subprocess.Popen[bytes] | None = None
        self._output = Path(tempfile.mkdtemp(dir=course.folder))

    def step(self) -> bool:
        """Whether it has more to do."""
        began = time.time()
        if self._process is None:
            self._start()
        elif self._process.poll() is None:
            self._process.stdin.write(b"\n")
        for facts in map(json.loads, self._reports):
            if "ended" in facts:
                self.result.seconds.append(facts["ended"] - began)
                self.result.peak_bytes = facts["peak_bytes"]
                return True
            self.result.losses.append(facts["loss"])
            self.result.grad_norms.append(facts["grad_norm"])
            self.result.kernels = facts["kernels"]
        self._reports.close()
        self._process.communicate()
        if self._process.returncode == OUT_OF_MEMORY:
            self.result.failure = "out of memory"
        elif self._process.returncode or len(self.result.losses) != WORKLOADS[self.course.workload].steps:
            self.result.failure = "failed"
            print(f"{self.name} failed:\n{(self._output / 'said').read_text()[-2000:]}", file=sys.stderr)
        return False

    def _start(self) -> None:
        course, (reading, writing) = self.course, os.pipe()
        environment = os.environ | {
            # One GPU, since Trainer would spread a batch over all that it sees.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            # Each has caches of its own, which are empty at its first run.
            "SAMESTEP_CACHE": str(course.folder / self.name / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(course.folder / self.name / "compiled"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        script = Path(__file__).with_name("contestants.py")
        words = [script, self.name, course.workload, course.model, course.folder, self._output / "run"]
        with (self._output / "said").open("w") as said:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, [*words, self.result.rows, writing])],
                bufsize=0, stdin=subprocess.PIPE, stdout=said, stderr=said, env=environment, pass_fds=[writing],
            )  # fmt: skip
        os.close(writing)
        self._reports = os.fdopen(reading)


def race(racers: list[Racer]) -> list[Result]:
    """They take turns, so that a machine whose speed drifts treats all alike."""
    running = racers
    while running:
        running = [racer for racer in running if racer.step()]
    return [racer.result for racer in racers]


def alone(name: str, course: Course, rows: int, twice: bool) -> Result:
    (result,) = race([Racer(name, course, rows)])
    if result.failure == "out of memory" and rows > 1 and not name.startswith("samestep"):
        return alone(name, course, rows // 2, twice)
    if twice and not result.failure:
        cold, (result,) = result, race([Racer(name, course, rows)])
        result.cold_start_s = cold.seconds[0]
    return result


def measure(workload_name: str, arguments: argparse.Namespace, gpu: bool) -> tuple[dict[str, Result], list[int]]:
    """Each contestant's result, and each step's tokens."""
    workload = WORKLOADS[workload_name]
    others = workload.contestants if arguments.peers is None else arguments.peers
    names = dict.fromkeys(arguments.contestants or ["samestep", *others])
    rows = {name: min(CONTESTANTS[name].rows or workload.peer_rows, workload.batch_size) for name in names}
    results = {
        name: Result(rows[name], failure=f"needs {', '.join(missing)}")
        for name in names
        if (missing := CONTESTANTS[name].missing)
    }
    present = [name for name in names if name not in results]
    with tempfile.TemporaryDirectory() as place:
        course = Course(workload_name, write_model(workload, Path(place)), Path(place))
        write_data(workload, arguments.chats if workload.shape is None else None, course.folder / "data.jsonl")
        if arguments.in_turns:
            results |= zip(present, race([Racer(name, course, rows[name]) for name in present]), strict=True)
        for name in [] if arguments.in_turns else present:
            if name == "samestep-equal-pass" and "trainer-liger" in results:
                rows[name] = results["trainer-liger"].rows
            results[name] = alone(name, course, rows[name], twice=gpu)
        return {name: results[name] for name in names}, tokens_per_step(workload, course.folder)


def describe_machine() -> tuple[str, bool]:
    """In words, and whether it has a GPU."""
    import torch

    gpu, versions = torch.cuda.is_available(), []
    for package in ("torch", "transformers", "trl", "liger-kernel", "torchtitan", "torchao"):
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    hardware = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{hardware}; {', '.join(versions)}", gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: those for this device")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--contestants", nargs="+", choices=CONTESTANTS, help="default: those of each workload")
    chosen.add_argument("--peers", nargs="*", choices=CONTESTANTS, help="short for --contestants samestep ...")
    parser.add_argument("--chats", type=Path, help="a file of chats for sft-cpu; default: generated tokens")
    parser.add_argument("--in-turns", action="store_true", help="a step each in turn; all must fit in memory at once")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="for the table, chart and timings")
    arguments = parser.parse_args()

    machine, gpu = describe_machine()
    print(machine, flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    text, speeds, timings, sound = [machine], {}, {}, True
    for name in arguments.workloads or DEFAULTS["cuda" if gpu else "cpu"]:
        results, tokens = measure(name, arguments, gpu)
        standings = report.Standings(name, results, tokens)
        text.append(standings.markdown())
        print(f"\n{text[-1]}", flush=True)
        sound &= standings.sound
        speeds[name] = standings.speeds
        timings[name] = {"tokens": tokens, "results": {who: asdict(result) for who, result in results.items()}}
        (arguments.out / "table.md").write_text("\n\n".join(text) + "\n")
        (arguments.out / "chart.svg").write_text(charts.bars(speeds, "tokens/s"))
        (arguments.out / "timings.json").write_text(json.dumps(timings, indent=1))
    if not sound:
        sys.exit("A contestant failed, or the losses disagree: these ratios do not count.")


if __name__ == "__main__":
    main()
