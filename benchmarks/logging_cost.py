"""What default logging costs, as a share of a step's time.

Two runs, with and without it, would differ by more than 1% on any busy machine. So one run is timed
by its threads' CPU clocks, which stand still while other programs have the core. All that is not the
data, the model or the optimizer counts as logging, the loop itself included.
"""

import argparse
import json
import tempfile
import threading
import time
import timeit
from collections import Counter
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import samestep
from samestep import storage, timers
from samestep.objectives.lm import LanguageModeling

from workloads import LLAMA_135M

DEMO = json.loads((Path(__file__).parents[1] / "examples/demo/model/config.json").read_text())
#: A config.json, the rows of a step, and the steps to time. The batches are small, which makes the share large.
MODELS = {
    "135m": ({"model_type": "llama", "tie_word_embeddings": True, **LLAMA_135M}, 1, 20),
    "demo": (DEMO, 16, 100),
}
SEQ_LEN, WARM_UP = 128, 2
WORK = ("data", *timers.IN_THE_MODEL)


class Meter(samestep.Callback):
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.disk_waits: list[float] = []
        self.readings: list[Counter[str]] = []

    def on_step_start(self, state: Any) -> None:
        if state.step in (WARM_UP, state.total_steps - 1):
            writers = [thread for thread in threading.enumerate() if type(thread).__module__.startswith("tensorboard")]
            writing = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in writers)
            self.readings.append(Counter({**timers._CURRENT.get().seconds, **self.seconds, "writer": writing}))

    def objective(self) -> Any:
        """Times the objective's metrics: its time outside the loss kernel, which belongs to the forward pass."""
        whole = LanguageModeling.__call__

        def timed(objective: Any, batch: Any, head: Any) -> Any:
            def loss(weights: Any) -> Any:
                self.seconds["sums"] += time.thread_time()
                result = head.cross_entropy(weights)
                self.seconds["sums"] -= time.thread_time()
                return result

            self.seconds.update(sums=-time.thread_time(), passes=1)
            result = whole(objective, batch, SimpleNamespace(cross_entropy=loss))
            self.seconds["sums"] += time.thread_time()
            return result

        return patch.object(LanguageModeling, "__call__", timed)

    def disk(self) -> Any:
        """A CPU clock does not see the wait for timers.json to reach the disk."""
        write = storage.write_text

        def timed(path: Any, text: str) -> None:
            began = time.perf_counter()
            write(path, text)
            if path.name == "timers.json":
                self.disk_waits.append(time.perf_counter() - began)

        return patch.object(storage, "write_text", timed)


def seconds_per_phase() -> float:
    clocks = timers.Timers(torch.device("cpu"))

    def once() -> None:
        with timers.phase("forward"):
            pass

    with clocks.running():
        return timeit.timeit(once, timer=time.thread_time, number=10_000) / 10_000


def measure(model: dict[str, Any], rows: int, steps: int) -> tuple[float, dict[str, float]]:
    """Returns the seconds per step: in total, and for each part of logging."""
    meter, ids = Meter(), np.random.default_rng(0).integers(3, 250, (64, SEQ_LEN)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.jsonl").write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in ids))
        Path(folder, "config.json").write_text(json.dumps(model))
        config = {
            "output": f"{folder}/run",
            "model": {"name": folder, "init": "random"},
            "data": {"train": f"{folder}/data.jsonl", "seq_len": SEQ_LEN},
            "train": {"length": WARM_UP + steps + 1, "batch_size": rows},
            "layout": {"device": "cpu"},
            "checkpoint": {"every": None},
        }
        cpu_clock = patch.object(timers, "time", SimpleNamespace(perf_counter=time.thread_time))
        with cpu_clock, meter.objective(), meter.disk():
            samestep.Trainer(config, callbacks=[meter]).fit()
    first, last = meter.readings
    spent = {name: (last[name] - first[name]) / steps for name in last}
    parts = {
        "Sums in the objective": spent["sums"],
        "Timers within the model": (2 * spent["passes"] + 4) * seconds_per_phase(),
        "Records, and the loop": sum(spent[name] for name in timers.PHASES if name not in (*WORK, "callbacks")),
        "metrics.jsonl, console, TensorBoard, other callbacks": spent["callbacks"],
        "TensorBoard's thread": spent["writer"],
        "Waiting for timers.json": median(meter.disk_waits) / 100,
    }
    return sum(spent[name] for name in timers.PHASES), parts


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135m")
    arguments = parser.parse_args(words)
    torch.set_num_threads(1)  # so that one thread's clock has all of the model's work
    step, parts = measure(*MODELS[arguments.model])
    cost = sum(parts.values())
    print("\n| Part | ms per step |\n| --- | ---: |")
    for part, seconds in (*parts.items(), ("All logging", cost), ("The step", step)):
        print(f"| {part} | {seconds * 1000:,.2f} |")
    print(f"\nLogging takes {cost / step:.2%} of this step, and less than 1% of any above {cost * 1e5:,.0f} ms.")


if __name__ == "__main__":
    main()
