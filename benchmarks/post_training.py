"""Times a step of the objectives that follow supervised tuning, in samestep and in TRL, each in its own process.

All get the same weights, records, order, optimizer and precision. A step's time is the median after the first step,
plus its share of the work that was done ahead for all steps. On a CPU the memory is the peak of the entire process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import machine
import workloads
from contestants import Entry, fit_samestep, peak_bytes, samestep_config, trainer_arguments, trainer_callback
from post_training_workloads import WORKLOADS, Workload

_CLOCKS = {"seconds": time.perf_counter, "cpu_seconds": time.process_time}


class Stopwatch:
    """Prints the result as a line of JSON after the last step, and ends the process, because saving is not timed."""

    def __init__(self, steps: int) -> None:
        self._steps, self._peak, self._losses = steps, 0, []
        self._ends: dict[str, list[float]] = {name: [] for name in _CLOCKS}
        self._ahead = dict.fromkeys(_CLOCKS, 0.0)

    def count_ahead(self, owner: type, method: str) -> None:
        """Counts the time in this method as work that is done ahead for all steps."""
        original = getattr(owner, method)

        def timed(*arguments: Any, **options: Any) -> Any:
            began, result = self._now(), original(*arguments, **options)
            for name, now in self._now().items():
                self._ahead[name] += now - began[name]
            return result

        setattr(owner, method, timed)

    def step_ended(self) -> None:
        for name, now in self._now().items():
            self._ends[name].append(now)

    def logged(self, loss: float, *_: Any) -> None:
        self._losses.append(loss)
        if len(self._losses) < self._steps:
            return
        result: dict[str, Any] = {"losses": self._losses, "peak_bytes": self._peak}
        for name, ends in self._ends.items():
            ahead = result[f"{name}_ahead"] = self._ahead[name] / self._steps
            result[name] = ahead + statistics.median(ends[step] - ends[step - 1] for step in range(1, self._steps))
        print(f"\n{json.dumps(result)}", flush=True)
        os._exit(0)

    def _now(self) -> dict[str, float]:
        self._peak = max(self._peak, peak_bytes())
        return {name: clock() for name, clock in _CLOCKS.items()}


def run_contestant(workload: Workload, name: str, arguments: argparse.Namespace) -> None:
    import torch

    steps, size, folder = arguments.steps, workload.batch_size, arguments.scratch
    records, watch = workload.records(arguments.data)[: steps * size], Stopwatch(steps)
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    shared = workloads.Workload(None, True, workload.seq_len, 0, size, steps, precision, size, ())
    entry = Entry(shared, arguments.model, folder, folder / "run", size)
    if name == "samestep":
        from samestep.trainer.reference_logprobs import ReferenceLogprobs

        os.environ["SAMESTEP_CACHE"] = str(folder / "cache")
        (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        config = samestep_config(entry)
        config["train"]["length"] = steps
        watch.count_ahead(ReferenceLogprobs, "_compute")
        fit_samestep(config | {key: config.get(key, {}) | keys for key, keys in workload.config.items()}, watch)
    else:
        import datasets

        options = trainer_arguments(entry) | workload.trl_settings[name]
        trainer = workload.trl(arguments.model, options, datasets.Dataset.from_list(records), watch)
        trainer.add_callback(trainer_callback(watch))
        trainer.train()


def measure(workload: str, contestant: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *sys.argv, "--workloads", workload, "--contestants", contestant]
        ran = subprocess.run([*command, "--scratch", scratch], capture_output=True, text=True, check=False)
    if ran.returncode:
        sys.exit(f"{contestant} failed:\n{ran.stderr}")
    return json.loads(ran.stdout.splitlines()[-1])


def table(name: str, contestants: list[str] | None) -> Iterator[str]:
    workload, results = WORKLOADS[name], {}
    yield f"\n## {name}\n"
    yield "| Contestant | Step, s | Of that, ahead | CPU seconds | Peak GiB | First loss | Last loss |"
    yield "| --- |" + " ---: |" * 6
    for contestant in ("samestep", *workload.trl_settings):
        if contestants is None or contestant in contestants:
            results[contestant] = result = measure(name, contestant)
            yield (
                f"| {contestant} | {result['seconds']:.2f} | {result['seconds_ahead']:.2f} "
                f"| {result['cpu_seconds']:.2f} | {result['peak_bytes'] / 2**30:.2f} "
                f"| {result['losses'][0]:.4f} | {result['losses'][-1]:.4f} |"
            )
    if (ours := results.pop("samestep", None)) and results:
        best = min(results, key=lambda contestant: results[contestant]["seconds"])
        speed, memory = results[best]["seconds"] / ours["seconds"], ours["peak_bytes"] / results[best]["peak_bytes"]
        verdict = "met" if speed >= workload.target and memory <= 1 else "missed"
        yield (
            f"\n{speed:.2f}x the speed of {best}, in {memory:.2f}x its memory. "
            f"The target of {workload.target}x and 1x is {verdict}."
        )


def main() -> None:
    contestants = dict.fromkeys(["samestep", *(name for each in WORKLOADS.values() for name in each.trl_settings)])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the files that the workloads name")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contestants", nargs="+", choices=contestants, help="default: all of each workload's")
    parser.add_argument("--steps", type=int, choices=range(2, 101), metavar="N", default=6)
    parser.add_argument("--model", default=workloads.SMOLLM)
    parser.add_argument("--scratch", type=Path, help="an empty folder, in which this process runs the first contestant")
    arguments = parser.parse_args()
    if arguments.scratch:
        run_contestant(WORKLOADS[arguments.workloads[0]], arguments.contestants[0], arguments)
        sys.exit("The run ended before its last step.")
    print(machine.describe().description)
    for name in arguments.workloads:
        for line in table(name, arguments.contestants):
            print(line, flush=True)


if __name__ == "__main__":
    main()
