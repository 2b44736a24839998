"""samestep beside transformers' Trainer: on a GPU if there is one, and on the CPU otherwise."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from contestants import CONTESTANTS, read_rows
from workloads import WORKLOADS, write_data, write_model

DEFAULTS = {"cuda": ["pretrain-1b", "pretrain-135m", "sft-1b"], "cpu": ["sft-cpu"]}
# How far the contestants' losses may differ, relatively. Speed must not come from another computation.
AGREEMENT = {"fp32": 1e-3, "bf16": 1e-2}


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    first_step_s: float
    peak_gib: float
    losses: list[float]


def race(contestant: str, workload_name: str, model: str, folder: Path) -> Result | None:
    script = Path(__file__).with_name("contestants.py")
    # One GPU, since Trainer would spread a batch over all that it sees.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible, "SAMESTEP_CACHE": str(folder / "cache")}
    began = time.time()
    words = [sys.executable, str(script), contestant, workload_name, model, str(folder)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{contestant} failed on {workload_name}:\n{done.stderr[-2000:]}", file=sys.stderr)
        return None
    facts, workload = json.loads((folder / f"{contestant}.json").read_text()), WORKLOADS[workload_name]
    sizes = [sum(len(document["input_ids"]) for document in row) for row in read_rows(workload, folder)]
    tokens = [sum(sizes[at : at + workload.batch_size]) for at in range(0, len(sizes), workload.batch_size)]
    ends = facts["step_ends"]
    rates = [tokens[step] / (ends[step] - ends[step - 1]) for step in range(1, len(ends))]  # step 0 warms up
    return Result(statistics.median(rates), ends[0] - began, facts["peak_bytes"] / 2**30, facts["losses"])


def compare(workload_name: str, contestants: list[str], chats: Path | None) -> bool:
    workload = WORKLOADS[workload_name]
    chats = chats if workload.shape is None else None
    with tempfile.TemporaryDirectory() as place:
        model = write_model(workload, Path(place))
        write_data(workload, chats, Path(place, "data.jsonl"))
        results = {name: race(name, workload_name, model, Path(place)) for name in contestants}

    print(f"\n{workload_name}: {workload.precision}, {chats.name if chats else 'generated tokens'}\n")
    print("| contestant | tokens/s | samestep's ratio | first step, s | peak GiB | loss differs by |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    ours, sound = results["samestep"], True
    for name, result in results.items():
        if result is None or ours is None:
            print(f"| {name} | {'failed' if result is None else f'{result.tokens_per_s:,.0f}'} | | | | |")
            sound = False
            continue
        gap = max(abs(a - b) / b for a, b in zip(result.losses, ours.losses, strict=True))
        sound &= gap <= AGREEMENT[workload.precision]
        print(
            f"| {name} | {result.tokens_per_s:,.0f} | {ours.tokens_per_s / result.tokens_per_s:.2f}x "
            f"| {result.first_step_s:.1f} | {result.peak_gib:.1f} | {gap:.0e} |",
            flush=True,
        )
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: those for this device")
    peers = [name for name in CONTESTANTS if name != "samestep"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--chats", type=Path, help="a file of chats for sft-cpu; default: generated tokens")
    arguments = parser.parse_args()

    gpu = torch.cuda.is_available()
    transformers.utils.logging.disable_progress_bar()
    hardware = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}")
    workloads = arguments.workloads or DEFAULTS["cuda" if gpu else "cpu"]
    sound = [compare(name, ["samestep", *arguments.peers], arguments.chats) for name in workloads]
    if not all(sound):
        sys.exit("A contestant failed, or the losses disagree: these ratios do not count.")


if __name__ == "__main__":
    main()
