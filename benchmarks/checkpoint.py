"""Measures how long a background or blocking save stalls training, on a model of SmolLM2-135M's shape.

These are real runs of AdamW in fp32. Steps are tiny, so a save is requested only when the previous one is complete.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from transformers import LlamaConfig

import samestep
from samestep.trainer.checkpoint_manager import CheckpointManager

SHAPE = LlamaConfig(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
    num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
)  # fmt: skip


class Done(Exception):
    """Ends a run without the save of a pause. The recovery checkpoint that it causes is not timed."""


class Saves(samestep.Callback):
    def __init__(self, count: int) -> None:
        self.left, self.under_way = count, False
        self.steps: dict[bool, list[float]] = {False: [], True: []}  # seconds, by whether a save was being written
        self.began = time.perf_counter()

    def on_step_end(self, state, requests) -> None:
        if state.step > 1:
            self.steps[self.under_way].append(time.perf_counter() - self.began)
        self.began = time.perf_counter()
        if state.step > 2 and not self.under_way:
            if not self.left:
                raise Done
            requests.save, self.under_way, self.left = True, True, self.left - 1

    def on_save(self, state, path) -> None:
        self.under_way = False
        self.bytes = sum(file.stat().st_size for file in path.rglob("*"))


def measure(folder: Path, background: bool, count: int) -> dict:
    saves, held, save = Saves(count), [], CheckpointManager.save

    def timed(*arguments, **options) -> None:
        began = time.perf_counter()
        save(*arguments, **options)
        saves.began = time.perf_counter()
        held.append(saves.began - began)

    config = {
        "output": folder / "run",
        "model": {"name": folder / "model", "init": "random"},
        "data": {"train": folder / "data.jsonl"},
        "train": {"length": 10**6, "batch_size": 1, "precision": "fp32"},
        "checkpoint": {"every": None, "keep": None, "background": background},
        "log": {"to": [], "every": None},
    }
    CheckpointManager.save = timed
    try:
        samestep.Trainer(config, callbacks=[saves]).fit()
    except Done:
        shutil.rmtree(folder / "run")
    finally:
        CheckpointManager.save = save
    return {
        "background": background,
        "gigabytes": round(saves.bytes / 1e9, 2),
        "held_up_s": [round(seconds, 2) for seconds in held],
        "step_s": round(statistics.median(saves.steps[False]), 2),
        "steps_while_writing_s": [round(seconds, 2) for seconds in saves.steps[True]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", help="On the disk to measure. Default: the temporary folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch)
        SHAPE.save_pretrained(folder / "model")
        (folder / "data.jsonl").write_text(json.dumps({"input_ids": list(range(3, 35))}) + "\n")
        for background in (True, False):
            print(json.dumps(measure(folder, background, arguments.saves)), flush=True)


if __name__ == "__main__":
    main()
