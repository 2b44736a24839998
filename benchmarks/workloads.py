"""The workloads. Each is written out as a model folder and token ids, which every contestant then reads."""

import gc
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from samestep import null_gpu

END_OF_TEXT = 2  # ends each generated document, and occurs nowhere else
LR, BETAS, EPS, CLIP = 2e-5, (0.9, 0.95), 1e-8, 1.0
LORA_RANK, LORA_ALPHA = 16, 32

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
LLAMA_135M = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152,
}  # fmt: skip
LLAMA_TINY = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512,
}  # fmt: skip


@dataclass(frozen=True)
class Workload:
    shape: dict[str, int] | None  # of a Llama with random weights, or None for the pretrained SmolLM2
    chats: bool  # one example per row, with its second half as the target; otherwise, documents packed into full rows
    seq_len: int
    median_length: int
    batch_size: int
    steps: int
    precision: str
    peer_rows: int  # a peer's best rows per micro-batch, halved until it fits in memory
    contestants: tuple[str, ...]  # beside samestep at its defaults
    lora: bool = False

    def shortened(self, layers: int | None = None, steps: int | None = None) -> "Workload":
        if layers and self.shape is None:
            raise SystemExit(f"--layers is for workloads with random weights, and this one loads {SMOLLM}")
        shape = self.shape | {"num_hidden_layers": layers} if self.shape and layers else self.shape
        return replace(self, shape=shape, steps=steps or self.steps)


_OPTIONS = ("samestep-merged", "samestep-graphs", "samestep-liger", "samestep-cudnn")
_PRETRAINING = ("trainer", "trainer-liger", "trainer-compiled", "torchtitan", "samestep-equal-pass", *_OPTIONS)
_FINE_TUNING = ("trainer", "trainer-unpadded", "trl")
_GPU_FINE_TUNING = (*_FINE_TUNING, "trainer-liger")
_CPU_BF16 = ("samestep-compiled", *_FINE_TUNING)

WORKLOADS = {
    "pretrain-1b": Workload(
        LLAMA_1B, False, 4096, 600, 16, 12, "bf16", 8, (*_PRETRAINING, "samestep-fp8", "torchtitan-fp8")
    ),
    "pretrain-135m": Workload(LLAMA_135M, False, 4096, 600, 16, 12, "bf16", 16, _PRETRAINING),
    "sft-1b": Workload(LLAMA_1B, True, 4096, 300, 64, 12, "bf16", 32, _GPU_FINE_TUNING),
    "lora-8b": Workload(LLAMA_8B, True, 4096, 300, 64, 12, "bf16", 16, _GPU_FINE_TUNING, lora=True),
    "lora-8b-32k": Workload(LLAMA_8B, False, 32768, 10**9, 1, 3, "bf16", 1, (), lora=True),  # one document a row
    "sft-cpu": Workload(None, True, 2048, 200, 8, 6, "fp32", 1, _FINE_TUNING),
    "sft-cpu-bf16": Workload(None, True, 2048, 200, 8, 6, "bf16", 1, _CPU_BF16),
    # These take seconds on any machine. They test the benchmark itself, and their speeds mean nothing.
    "pretrain-tiny": Workload(LLAMA_TINY, False, 64, 20, 4, 4, "fp32", 2, ("trainer",)),
    "sft-tiny": Workload(LLAMA_TINY, True, 64, 20, 4, 4, "fp32", 2, _FINE_TUNING),
    "sft-tiny-bf16": Workload(LLAMA_TINY, True, 64, 20, 4, 4, "bf16", 1, _CPU_BF16),
    "lora-tiny": Workload(LLAMA_TINY, True, 64, 20, 4, 4, "fp32", 2, _FINE_TUNING, lora=True),
}
DEFAULTS = {"cuda": ["pretrain-1b", "pretrain-135m", "sft-1b", "lora-8b", "lora-8b-32k"], "cpu": ["sft-cpu"]}

Row = list[dict[str, list[int]]]  # its documents


def read_rows(workload: Workload, folder: Path) -> list[Row]:
    rows: list[Row] = []
    remaining = 0
    for document in map(json.loads, (folder / "data.jsonl").read_text().splitlines()):
        if workload.chats or not remaining:
            rows.append([])
            remaining = workload.seq_len
        rows[-1].append(document)
        remaining -= len(document["input_ids"])
    return rows


def tokens_per_step(workload: Workload, folder: Path) -> list[int]:
    sizes = [sum(len(document["input_ids"]) for document in row) for row in read_rows(workload, folder)]
    return [sum(sizes[at : at + workload.batch_size]) for at in range(0, len(sizes), workload.batch_size)]


def write_model(workload: Workload, folder: Path) -> str:
    if workload.shape is None:
        return SMOLLM
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(**{"tie_word_embeddings": True, **workload.shape}, max_position_embeddings=workload.seq_len)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes minutes to draw 8 billion weights
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if null_gpu.ACTIVE:
        _write_zeros(model, folder / "model")
    else:
        model.save_pretrained(folder / "model")
    del model
    gc.collect()
    torch.cuda.empty_cache()  # the contestants need the whole card
    return str(folder / "model")


def _write_zeros(model: Any, folder: Path) -> None:
    """Writes zero weights for the null GPU as a sparse file, which takes no time or space."""
    model.config.save_pretrained(folder)
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def write_data(workload: Workload, chats: Path | None, file: Path) -> None:
    """Writes token ids with labels, one document per line, exactly as many as the run needs."""
    rows = workload.batch_size * workload.steps
    documents = _real_chats(chats, workload)[:rows] if chats else _generated(workload, rows)
    file.write_text("".join(json.dumps(document) + "\n" for document in documents))


def _real_chats(chats: Path, workload: Workload) -> list[dict[str, list[int]]]:
    from samestep.config import load_config
    from samestep.data.summary import examples
    from samestep.modalities.datasets import Datasets

    inputs = Datasets(load_config({"model": {"name": SMOLLM}, "data": {"train": chats, "seq_len": workload.seq_len}}))
    return [
        {"input_ids": example["input_ids"], "labels": np.where(example["weights"], example["input_ids"], -100).tolist()}
        for example in examples(inputs.train)
    ]


def _generated(workload: Workload, rows: int) -> list[dict[str, list[int]]]:
    rng = np.random.default_rng(0)
    vocabulary = (workload.shape or LLAMA_135M)["vocab_size"]
    documents: list[dict[str, list[int]]] = []
    for _ in range(rows):
        remaining = workload.seq_len
        while remaining:
            length = int(np.clip(rng.lognormal(np.log(workload.median_length), 1.1), 2, remaining))
            length += remaining - length == 1  # a document of one token has no target
            ids = [*rng.integers(END_OF_TEXT + 1, vocabulary, length - 1).tolist(), END_OF_TEXT]
            context = length // 2 if workload.chats else 1
            documents.append({"input_ids": ids, "labels": [-100] * context + ids[context:]})
            remaining = 0 if workload.chats else remaining - length
    return documents
