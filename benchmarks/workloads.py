"""The workloads. Each is written out as a model folder and token ids, which every contestant then reads."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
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
    shape: dict[str, int] | None  # of a Llama with random weights; None: SmolLM2, with its own
    chats: bool  # one example a row, whose second half is the target; else documents cut into full rows
    seq_len: int
    median_length: int
    batch_size: int
    steps: int
    precision: str
    peer_micro_batch: int  # rows per pass for a peer, which has to hold their full logits


WORKLOADS = {
    "pretrain-1b": Workload(LLAMA_1B, False, 4096, 600, 16, 12, "bf16", 2),
    "pretrain-135m": Workload(LLAMA_135M, False, 4096, 600, 16, 12, "bf16", 4),
    "sft-1b": Workload(LLAMA_1B, True, 4096, 300, 64, 12, "bf16", 2),
    "sft-cpu": Workload(None, True, 2048, 200, 8, 6, "fp32", 8),
    # Seconds on any machine: these try the benchmark itself, and measure nothing of interest.
    "pretrain-tiny": Workload(LLAMA_TINY, False, 64, 20, 4, 4, "fp32", 2),
    "sft-tiny": Workload(LLAMA_TINY, True, 64, 20, 4, 4, "fp32", 2),
}


def write_model(workload: Workload, folder: Path) -> str:
    if workload.shape is None:
        return SMOLLM
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(**workload.shape, max_position_embeddings=workload.seq_len, tie_word_embeddings=True)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "model")
    return str(folder / "model")


def write_data(workload: Workload, chats: Path | None, file: Path) -> None:
    """Token ids with labels, one document a line, exactly as many as the run takes."""
    rows = workload.batch_size * workload.steps
    documents = _real_chats(chats, workload)[:rows] if chats else _generated(workload, rows)
    file.write_text("".join(json.dumps(document) + "\n" for document in documents))


def _real_chats(chats: Path, workload: Workload) -> list[dict[str, list[int]]]:
    from samestep.build.data_report import examples
    from samestep.build.inputs import Inputs
    from samestep.config import load_config

    inputs = Inputs(load_config({"model": {"name": SMOLLM}, "data": {"train": chats, "seq_len": workload.seq_len}}))
    return [
        {"input_ids": each["input_ids"], "labels": np.where(each["weights"], each["input_ids"], -100).tolist()}
        for each in examples(inputs.train)
    ]


def _generated(workload: Workload, rows: int) -> list[dict[str, list[int]]]:
    draw = np.random.default_rng(0)
    vocabulary = (workload.shape or LLAMA_135M)["vocab_size"]
    documents: list[dict[str, list[int]]] = []
    for _ in range(rows):
        room = workload.seq_len
        while room:
            length = int(np.clip(draw.lognormal(np.log(workload.median_length), 1.1), 2, room))
            length += room - length == 1  # a document of one token has no target
            ids = draw.integers(3, vocabulary, length).tolist()
            context = length // 2 if workload.chats else 1
            documents.append({"input_ids": ids, "labels": [-100] * context + ids[context:]})
            room = 0 if workload.chats else room - length
    return documents
