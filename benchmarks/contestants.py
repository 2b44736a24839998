"""One contestant's run, in a process of its own: contestants.py CONTESTANT WORKLOAD MODEL FOLDER

All get the same weights, the same rows in the same order, and the same optimizer. Each goes through
its real training entry point, with its loader and logging, and saves nothing until the end.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, Workload

LR, BETAS, EPS, CLIP = 2e-5, (0.9, 0.95), 1e-8, 1.0


class Stopwatch:
    def __init__(self) -> None:
        self.step_ends: list[float] = []
        self.peak_bytes = 0

    def step_ended(self) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
            self.peak_bytes = torch.cuda.max_memory_allocated()
        else:
            kibibytes = 1 if sys.platform == "darwin" else 1024
            self.peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * kibibytes
        self.step_ends.append(time.time())


def read_rows(workload: Workload, folder: Path) -> list[list[dict[str, list[int]]]]:
    """Each row's documents."""
    rows: list[list[dict[str, list[int]]]] = []
    room = 0
    for document in map(json.loads, (folder / "data.jsonl").read_text().splitlines()):
        if workload.chats or not room:
            rows.append([])
            room = workload.seq_len
        rows[-1].append(document)
        room -= len(document["input_ids"])
    return rows


def run_samestep(workload: Workload, model: str, folder: Path, watch: Stopwatch) -> list[float]:
    import torch

    import samestep

    losses = []

    class Watch(samestep.Callback):
        def on_step_end(self, state: Any, requests: Any) -> None:
            watch.step_ended()

        def on_metrics(self, state: Any, record: dict[str, Any]) -> None:
            losses.append(record["loss"])

    config = {
        "output": folder / "samestep",
        "model": {"name": model},
        "data": {
            "train": folder / "data.jsonl",
            "seq_len": workload.seq_len,
            "packing": "none" if workload.chats else "concat",
            "shuffle": False,
        },
        "train": {"batch_size": workload.batch_size, "precision": workload.precision},
        "optimizer": {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": 0, "clip": CLIP},
        "schedule": {"kind": "constant"},
        "layout": {"device": "cuda" if torch.cuda.is_available() else "cpu"},
    }
    samestep.Trainer(config, callbacks=[Watch()]).fit()
    return losses


def run_trainer(workload: Workload, model: str, folder: Path, watch: Stopwatch, micro_batch: int = 0) -> list[float]:
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            watch.step_ended()

    def collate(rows: list[list[dict[str, list[int]]]]) -> dict[str, Any]:
        def padded(make: Any, filler: int) -> Any:
            tensors = [torch.tensor([value for document in row for value in make(document)]) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=filler)

        batch = {"input_ids": padded(lambda d: d["input_ids"], 0), "labels": padded(lambda d: d["labels"], -100)}
        if workload.chats:
            return batch | {"attention_mask": padded(lambda d: [1] * len(d["labels"]), 0)}
        # transformers keeps documents apart where the positions start again.
        return batch | {"position_ids": padded(lambda d: range(len(d["labels"])), 0)}

    micro_batch = micro_batch or workload.peer_micro_batch
    arguments = transformers.TrainingArguments(
        output_dir=str(folder / "trainer"),
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.batch_size // micro_batch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        bf16=workload.precision == "bf16",
        learning_rate=LR,
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_epsilon=EPS,
        max_grad_norm=CLIP,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
    )
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    rows = read_rows(workload, folder)
    trainer = transformers.Trainer(network, arguments, data_collator=collate, train_dataset=rows, callbacks=[Watch()])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


CONTESTANTS = {
    "samestep": run_samestep,
    "trainer": run_trainer,
    "trainer-unpadded": lambda *arguments: run_trainer(*arguments, micro_batch=1),
}

if __name__ == "__main__":
    name, workload_name, model_name, place = sys.argv[1:]
    stopwatch = Stopwatch()
    step_losses = CONTESTANTS[name](WORKLOADS[workload_name], model_name, Path(place), stopwatch)
    Path(place, f"{name}.json").write_text(json.dumps({"losses": step_losses, **vars(stopwatch)}))
