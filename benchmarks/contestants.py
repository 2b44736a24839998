"""One contestant's run, in a process of its own, which run.py starts.

All get the same weights, the same rows in the same order, and the same optimizer. Each goes through
its real training entry point, with its loader, and logs every step.
"""

import inspect
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samestep import null_gpu

from workloads import BETAS, CLIP, EPS, LORA_ALPHA, LORA_RANK, LR, WORKLOADS, Row, Workload, read_rows

OUT_OF_MEMORY = 75  # an exit status
_LONG_RUN = 100_000  # steps. The benchmark times the start of a long run, for which samestep compiles


@dataclass(frozen=True)
class Entry:
    workload: Workload
    model: str
    folder: Path  # has data.jsonl
    output: Path
    rows: int  # per micro-batch, for contestants that do not choose it themselves


class Stopwatch:
    """Reports each step as a line of JSON, and waits for a line that lets the next begin."""

    def __init__(self, channel: int, steps: int) -> None:
        self._channel, self._steps = channel, steps
        self._ended = self._logged = 0
        self._counted = _counts()

    def step_ended(self) -> None:
        counts = asdict(_counts() - self._counted) if null_gpu.ACTIVE else {}
        peak = peak_bytes()
        self._ended += 1
        self._counted = _counts()  # so that the wait above is not counted
        self._report(ended=time.time(), peak_bytes=peak, counts=counts)
        if not sys.stdin.readline():
            os._exit(1)

    def logged(self, loss: float, grad_norm: float, kernels: str = "") -> None:
        self._logged += 1
        self._report(loss=loss, grad_norm=grad_norm, kernels=kernels)
        if self._logged == self._ended == self._steps:
            os._exit(0)  # saving is not timed

    def _report(self, **metadata: Any) -> None:
        os.write(self._channel, f"{json.dumps(metadata)}\n".encode())


def peak_bytes() -> int:
    """Waits for a GPU, and returns its peak since the last call. On a CPU it is the peak of the entire process."""
    import torch

    if not torch.cuda.is_available():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def _counts() -> Any:
    """Returns the null GPU's counts so far, or None on a real device."""
    if not null_gpu.ACTIVE:
        return None
    from nullgpu.counters import Counts

    return Counts.now()


def samestep_config(entry: Entry, precision: str | None = None, **layout: Any) -> dict[str, Any]:
    import torch

    workload = entry.workload
    lora = {"lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA}} if workload.lora else {}
    return {
        "output": entry.output,
        "model": {"name": entry.model, **lora},
        "data": {
            "train": entry.folder / "data.jsonl",
            "seq_len": workload.seq_len,
            "packing": "none" if workload.chats else "concat",
            "shuffle": False,
        },
        "train": {"batch_size": workload.batch_size, "precision": precision or workload.precision, "length": _LONG_RUN},
        "optimizer": {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": 0, "clip": CLIP},
        "schedule": {"kind": "constant"},
        "layout": {"device": "cuda" if torch.cuda.is_available() else "cpu", **layout},
        "log": {"every": 1},
    }


def run_samestep(entry: Entry, watch: Stopwatch, equal_micro_batch: bool = False, **options: Any) -> None:
    if equal_micro_batch:
        options |= {"micro_batch_tokens": entry.rows * entry.workload.seq_len, "recompute": "none"}
    fit_samestep(samestep_config(entry, **options), watch)


def fit_samestep(config: dict[str, Any], watch: Any) -> None:
    import samestep

    class Watch(samestep.Callback):
        def on_start(self, state: Any) -> None:
            log = "".join(file.read_text() for file in config["output"].glob("*.log"))
            self.kernels = log.partition("Kernels: ")[2].partition("\n")[0]

        def on_step_end(self, state: Any, requests: Any) -> None:
            watch.step_ended()

        def on_metrics(self, state: Any, record: dict[str, Any]) -> None:
            if record["kind"] == "train":
                watch.logged(record["loss"], record["grad_norm"], self.kernels)

    samestep.Trainer(config, callbacks=[Watch()]).fit()


def run_trainer(entry: Entry, watch: Stopwatch, tuned: bool = False, **options: Any) -> None:
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    attention = _best_attention() if tuned else "sdpa"
    one_row = attention != "sdpa"  # the flash kernels find the documents only in a single row

    def collate(rows: list[Row]) -> dict[str, Any]:
        if one_row:
            rows = [[document for row in rows for document in row]]

        def padded(make: Any, pad_value: int) -> Any:
            tensors = [torch.tensor([value for document in row for value in make(document)]) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=pad_value)

        batch = {"input_ids": padded(lambda d: d["input_ids"], 0), "labels": padded(lambda d: d["labels"], -100)}
        if entry.workload.chats and not one_row:
            return batch | {"attention_mask": padded(lambda d: [1] * len(d["labels"]), 0)}
        if one_row:  # or each layer would look for the boundaries, and wait for the device
            lengths = [len(document["labels"]) for document in rows[0]]
            bounds = torch.tensor([0, *lengths]).cumsum(0).int()
            batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            batch |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
        # transformers keeps documents apart where the positions start again.
        return batch | {"position_ids": padded(lambda d: range(len(d["labels"])), 0)}

    if tuned:
        options |= {"dataloader_num_workers": 2, "logging_nan_inf_filter": False}
    arguments = transformers.TrainingArguments(**trainer_arguments(entry), remove_unused_columns=False, **options)
    rows, model = read_rows(entry.workload, entry.folder), _model(entry, attention)
    transformers.Trainer(model, arguments, collate, rows, callbacks=[trainer_callback(watch)]).train()


def run_trl(entry: Entry, watch: Stopwatch) -> None:
    """TRL at its fastest: no activation checkpointing, and no padding. On a CPU that means one chat per micro-batch."""
    import datasets
    import tokenizers
    import torch
    import transformers
    import trl

    arguments = trl.SFTConfig(
        **trainer_arguments(entry),
        gradient_checkpointing=False,
        max_length=None,
        padding_free=entry.rows > 1,
        use_liger_kernel=torch.cuda.is_available() and find_spec("liger_kernel") is not None,
    )
    # The data is token ids already, and it asks the tokenizer only for the padding token.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    chats = datasets.Dataset.from_list([chat for (chat,) in read_rows(entry.workload, entry.folder)])
    model = _model(entry, _best_attention())
    trl.SFTTrainer(
        model, arguments, train_dataset=chats, processing_class=tokenizer, callbacks=[trainer_callback(watch)]
    ).train()


def run_torchtitan(entry: Entry, watch: Stopwatch, fp8: bool = False) -> None:
    import titan

    titan.train(entry, watch, fp8)


def _best_attention() -> str:
    """flash-attn if it is installed, and otherwise the FlashAttention 2 that is part of torch.

    Not FlexAttention: transformers' mask for a row of 14,000 tokens takes minutes to compile.
    """
    import torch
    import transformers
    from torch.nn.attention.varlen import varlen_attn

    # From torch 2.13, grouped-query attention has to be enabled explicitly.
    shared = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def attend(module: Any, query: Any, key: Any, value: Any, mask: None, scaling: float, **batch: Any) -> Any:
        inputs = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
        documents = (batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
        return varlen_attn(*inputs, *documents, scale=scaling, window_size=(-1, 0), **shared)[None], None

    if not torch.cuda.is_available():
        return "sdpa"
    if find_spec("flash_attn_interface") and torch.cuda.get_device_capability()[0] == 9:
        return "flash_attention_3"
    if find_spec("flash_attn"):
        return "flash_attention_2"
    transformers.AttentionInterface.register("torch_varlen", attend)
    return "torch_varlen"


def _model(entry: Entry, attention: str) -> Any:
    import torch
    import transformers

    frozen_in_half = entry.workload.lora and entry.workload.precision == "bf16"
    dtype = torch.bfloat16 if frozen_in_half else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        entry.model,
        dtype=dtype,
        attn_implementation=attention,
        device_map=0 if torch.cuda.is_available() else None,
        use_kernels=False,  # or newer versions download kernels from the Hub for a model that is loaded on a GPU
    )
    if not entry.workload.lora:
        return model
    import peft

    adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters)


def trainer_arguments(entry: Entry) -> dict[str, Any]:
    import torch

    return {
        "output_dir": str(entry.output),
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": entry.rows,
        "gradient_accumulation_steps": entry.workload.batch_size // entry.rows,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "bf16": entry.workload.precision == "bf16",
        "learning_rate": LR,
        "adam_beta1": BETAS[0],
        "adam_beta2": BETAS[1],
        "adam_epsilon": EPS,
        "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def trainer_callback(watch: Any) -> Any:
    import transformers

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            watch.step_ended()

        def on_log(self, *arguments: Any, logs: dict[str, float], **options: Any) -> None:
            watch.logged(float(logs["loss"]), float(logs["grad_norm"]))

    return Watch()


@dataclass(frozen=True)
class Contestant:
    run: Callable[[Entry, Stopwatch], None]
    needs: tuple[str, ...] = ()  # packages
    rows: int | None = None  # per micro-batch, in place of the workload's
    needs_card: bool = False  # the null GPU cannot simulate it
    uncounted: str = ""  # work that depends on tensor values, and so does not happen on the null GPU

    @property
    def missing(self) -> list[str]:
        card = ["a real GPU"] if self.needs_card and null_gpu.ACTIVE else []
        return [package for package in self.needs if not find_spec(package)] + card


_TITAN_UNCOUNTED = "its search for the documents' ends, which waits for the device in every row"

CONTESTANTS = {
    "samestep": Contestant(run_samestep),
    "samestep-compiled": Contestant(partial(run_samestep, compile=True)),  # which is the default on a GPU only
    "samestep-fp8": Contestant(partial(run_samestep, precision="fp8"), ("torchao",)),
    # It uses the same micro-batch size as trainer-liger.
    "samestep-equal-pass": Contestant(partial(run_samestep, equal_micro_batch=True)),
    "samestep-merged": Contestant(partial(run_samestep, kernels={"merge_products": True})),
    "samestep-graphs": Contestant(partial(run_samestep, kernels={"cuda_graphs": True})),
    "samestep-cudnn": Contestant(partial(run_samestep, kernels={"attention": "cudnn"}), needs_card=True),
    "samestep-liger": Contestant(partial(run_samestep, kernels={"layers": "liger"}, compile=False), ("liger_kernel",)),
    "trainer": Contestant(run_trainer, ("accelerate",), rows=8),
    "trainer-unpadded": Contestant(run_trainer, ("accelerate",), rows=1),
    "trainer-liger": Contestant(
        partial(run_trainer, tuned=True, use_liger_kernel=True), ("accelerate", "liger_kernel")
    ),
    "trainer-compiled": Contestant(partial(run_trainer, tuned=True, torch_compile=True), ("accelerate",)),
    "trl": Contestant(run_trl, ("trl",), uncounted="its output layer and loss"),
    "torchtitan": Contestant(run_torchtitan, ("torchtitan",), uncounted=_TITAN_UNCOUNTED),
    "torchtitan-fp8": Contestant(
        partial(run_torchtitan, fp8=True), ("torchtitan", "torchao"), uncounted=_TITAN_UNCOUNTED
    ),
}


def main() -> None:
    name, workload_name, steps, model, folder, output, rows, channel = sys.argv[1:]
    workload = WORKLOADS[workload_name].shortened(steps=int(steps))
    entry = Entry(workload, model, Path(folder), Path(output), int(rows))
    try:
        CONTESTANTS[name].run(entry, Stopwatch(int(channel), workload.steps))
    except Exception as error:
        if "CUDA out of memory" not in str(error):  # the compiler wraps that error in one of its own
            raise
        sys.exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main()
