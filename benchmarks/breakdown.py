"""Profiles one of samestep's steps, and compares its time with the device's measured matrix-product throughput."""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

import samestep
from samestep import null_gpu

from contestants import Entry, samestep_config
from workloads import DEFAULTS, WORKLOADS, write_data, write_model

PARTS = ("matrix products", "attention", "loss", "optimizer", "other kernels", "idle")
_PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "addmm_", "bmm", "_scaled_mm", "_grouped_mm")}
# An operator belongs to a part if its name, or that of an enclosing operator, has one of these words.
_MARKS = {
    "attention": ("attention", "varlen_attn", "triton_tem_"),  # FlexAttention is the compiler's only template here
    "loss": ("_CrossEntropy", "_Logprobs"),
    "optimizer": ("Optimizer.step", "aten::_foreach_"),
}


class Done(BaseException):
    """Ends the run without a save."""


def part_of(event: Any) -> str:
    """The output layer's products count as matrix products, and the rest of its work as the loss."""
    names = []
    while event is not None:
        names.append(event.name)
        event = event.cpu_parent
    marked = [part for part, words in _MARKS.items() if any(word in name for word in words for name in names)]
    if "attention" not in marked and _PRODUCTS.intersection(names):
        return "matrix products"
    return marked[0] if marked else "other kernels"


def split(events: Iterable[Any], seconds: float, gpu: bool) -> dict[str, float]:
    """Returns the seconds spent in each part. On a CPU, idle is the time outside torch's operators."""
    spent: Counter[str] = Counter()
    for event in events:
        if event.device_type == DeviceType.CPU and (gpu or event.name.startswith("aten::")):
            spent[part_of(event)] += (event.self_device_time_total if gpu else event.self_cpu_time_total) / 1e6
    spent["idle"] = max(0.0, seconds - spent.total())
    return {part: spent[part] for part in PARTS}


def longest_kernels(events: Iterable[Any], count: int = 15) -> list[tuple[str, int, float]]:
    """The name, calls and seconds of the GPU kernels that took the most time."""
    calls: Counter[str] = Counter()
    spent: Counter[str] = Counter()
    for event in events:
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            calls[event.name] += 1
            spent[event.name] += event.device_time_total / 1e6
    return [(name, calls[name], seconds) for name, seconds in spent.most_common(count)]


def product_tflops(device: str, dtype: torch.dtype, seconds: float) -> float:
    """Measures sustained throughput, since a GPU slows down under its power limit."""
    side = 8192 if device == "cuda" else 2048
    left, right, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    torch.mm(left, right.T, out=out)
    count, began = 0, _now()
    while (passed := _now() - began) < seconds:
        for _ in range(10 if device == "cuda" else 1):
            torch.mm(left, right.T, out=out)
            count += 1
    return count * 2 * side**3 / passed / 1e12


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Profile(samestep.Callback):
    """Profiles one step."""

    def __init__(self, step: int) -> None:
        self._step, self.profiler = step, torch.profiler.profile()

    def on_step_end(self, state: Any, requests: Any) -> None:
        if state.step == self._step - 1:
            self.profiler.start()
            self._began = _now()
        elif state.step == self._step:
            self.seconds = _now() - self._began
            self.profiler.stop()

    def on_metrics(self, state: Any, record: dict[str, Any]) -> None:
        if record["kind"] == "train" and record["step"] == self._step:
            self.record = record
            raise Done


def markdown(title: str, profile: Profile, limit: float, gpu: bool) -> str:
    events = profile.profiler.events()
    parts, kernels = split(events, profile.seconds, gpu), longest_kernels(events)
    if null_gpu.ACTIVE:
        return f"{title}: the profiler recorded {len(events):,} events. The null GPU has no times to show."
    lines = [f"{title}: {profile.seconds:.3f} s", "", "| Part | ms | Share |", "| --- | ---: | ---: |"]
    lines += [
        f"| {part} | {seconds * 1000:,.1f} | {seconds / profile.seconds:.0%} |" for part, seconds in parts.items()
    ]
    if kernels:
        lines += ["", "| Kernel | Calls | ms |", "| --- | ---: | ---: |"]
        lines += [f"| `{name[:100]}` | {calls:,} | {seconds * 1000:,.1f} |" for name, calls, seconds in kernels]
    rate = f"The device sustains {limit:.3g} TFLOP/s on a large product. The step reaches {profile.record['mfu']:.0%}."
    return "\n".join([*lines, "", rate])


def main(words: list[str] | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default=DEFAULTS[device][0])
    parser.add_argument("--chats", type=Path, help="a file of chats for sft-cpu; default: generated tokens")
    parser.add_argument("--fp8", action="store_true", help="the limit is still that of bf16")
    parser.add_argument("--step", type=int, choices=range(2, 13), default=3, metavar="N", help="the one to profile")
    parser.add_argument("--limit-seconds", type=float, default=3, help="how long to measure the limit for")
    parser.add_argument("--layers", type=int, choices=range(1, 101), metavar="N", help="in place of the model's")
    parser.add_argument("--table", type=Path, help="a file for what is printed")
    parser.add_argument("--trace", type=Path, help="a .json or .json.gz file for the step's trace, for Perfetto")
    arguments = parser.parse_args(words)

    workload, profile = WORKLOADS[arguments.workload].shortened(arguments.layers), Profile(arguments.step)
    dtype = torch.float32 if workload.precision == "fp32" else torch.bfloat16
    limit = product_tflops(device, dtype, arguments.limit_seconds)
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        entry = Entry(workload, write_model(workload, folder), folder, folder / "run", rows=0)
        write_data(workload, arguments.chats if workload.shape is None else None, folder / "data.jsonl")
        config = samestep_config(entry, "fp8" if arguments.fp8 else None)
        config["log"]["peak_tflops"] = limit  # so that MFU is the share of the measured limit
        with suppress(Done):
            samestep.Trainer(config, callbacks=[profile]).fit()

    text = markdown(f"{arguments.workload}, step {arguments.step}", profile, limit, device == "cuda")
    print(f"\n{text}")
    if arguments.table:
        arguments.table.write_text(text + "\n")
    if arguments.trace:
        profile.profiler.export_chrome_trace(str(arguments.trace))


if __name__ == "__main__":
    main()
