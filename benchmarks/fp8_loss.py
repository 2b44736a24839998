"""A small Llama trained twice on the bytes of a text file, in bf16 and in fp8. Without a GPU, fp8 is emulated."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig

import samestep

import charts

ROW = 128


def losses(folder: Path, precision: str, steps: int, seed: int) -> list[float]:
    output = folder / f"{precision}-{seed}"
    config = {
        "output": output,
        "seed": seed,
        "model": {"name": str(folder / "model"), "init": "random"},
        "data": {"train": folder / "text.jsonl", "seq_len": ROW, "packing": "none"},
        "train": {"batch_size": 8, "length": steps, "precision": precision},
        "optimizer": {"lr": 3e-3},
        "schedule": {"warmup": "10%"},
        "log": {"every": 50, "to": []},
    }
    samestep.Trainer(config).fit()
    records = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if record["kind"] == "train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 64")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--chart", type=Path, default=Path("runs/benchmark/fp8.svg"))
    arguments = parser.parse_args()

    text, steps, width = arguments.text.read_bytes(), arguments.steps, arguments.width
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        rows = (json.dumps({"input_ids": list(text[at : at + ROW])}) for at in range(0, len(text) - ROW, ROW))
        (folder / "text.jsonl").write_text("\n".join(rows))
        LlamaConfig(
            vocab_size=256, hidden_size=width, intermediate_size=3 * width,
            num_hidden_layers=arguments.layers, num_attention_heads=width // 32,
        ).save_pretrained(folder / "model")  # fmt: skip
        fp8 = "fp8" if torch.cuda.is_available() else "fp8, emulated"
        runs = {"bf16": ("bf16", 0), fp8: ("fp8", 0), "bf16, another seed": ("bf16", 1)}
        curves = {name: losses(folder, precision, steps, seed) for name, (precision, seed) in runs.items()}

    arguments.chart.parent.mkdir(parents=True, exist_ok=True)
    title = f"Training loss on {arguments.text.name}, in nats a byte"
    arguments.chart.write_text(
        charts.curves(title, *((name, dict(enumerate(curves[name], 1))) for name in ("bf16", fp8)))
    )
    print(f"| Steps | {' | '.join(curves)} |\n| --- |{' ---: |' * len(curves)}")
    stretch = max(1, steps // 4)
    for start in range(0, steps, stretch):
        means = (f"{statistics.mean(curve[start : start + stretch]):.3f}" for curve in curves.values())
        print(f"| {start + 1} to {min(steps, start + stretch)} | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
