"""The workloads of post_training.py."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Options = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    #: Reads the folder of data files, and returns records in a format that both trainers take.
    records: Callable[[Path], list[dict[str, Any]]]
    batch_size: int  # records per step
    config: dict[str, Options]  # samestep's keys by section, beside those that all workloads share
    #: Makes TRL's trainer from the model's name, the arguments of its config, the dataset and the stopwatch.
    trl: Callable[[str, Options, Any, Any], Any]
    trl_settings: dict[str, Options]  # by contestant. "trl" is its defaults
    seq_len: int = 1024
    target: float = 1.5  # our speed over that of TRL's fastest setting


def micro_batches(rows: int, count: int) -> Options:
    """TRL takes a step in `count` micro-batches, without activation checkpointing."""
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": count, "gradient_checkpointing": False}


def polite_pairs(folder: Path) -> list[dict[str, Any]]:
    """Chats from instruction-data-with-preference.json of LLMs-from-scratch."""
    return [
        {
            "prompt": [{"role": "user", "content": f"{record['instruction']}\n\n{record['input']}".strip()}],
            **{side: [{"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")},
        }
        for record in json.loads((folder / "preference_chosen_rejected.json").read_text(encoding="utf-8"))
    ]


def trl_dpo(model: str, options: Options, dataset: Any, watch: Any) -> Any:
    import trl

    watch.count_ahead(trl.DPOTrainer, "_precompute_ref_logps")
    arguments = trl.DPOConfig(**options, model_init_kwargs={"dtype": "float32"})
    return trl.DPOTrainer(model, args=arguments, train_dataset=dataset)


def trl_reward(model: str, options: Options, dataset: Any, watch: Any) -> Any:
    import trl

    arguments = trl.RewardConfig(**options, model_init_kwargs={"dtype": "float32"})
    return trl.RewardTrainer(model, args=arguments, train_dataset=dataset)


def gsm8k_prompts(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / "qa_gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines()
    return [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]


def alternating_reward(completions: list[Any], **columns: Any) -> list[float]:
    """No sample has its group's mean, so that no trainer can skip any."""
    return [float(index % 2) for index in range(len(completions))]


def trl_grpo(model: str, options: Options, dataset: Any, watch: Any) -> Any:
    import trl

    sizes = {"num_generations": 8, "max_completion_length": 64, "shuffle_dataset": False}
    arguments = trl.GRPOConfig(**options, **sizes, model_init_kwargs={"dtype": "float32"})
    return trl.GRPOTrainer(model, alternating_reward, arguments, dataset)


def polite_chats(folder: Path) -> list[dict[str, Any]]:
    return [{"messages": pair["prompt"] + pair["chosen"]} for pair in polite_pairs(folder)]


def trl_distill(model: str, options: Options, dataset: Any, watch: Any) -> Any:
    """Of TRL's two trainers, only that for GKD can distill on the data's own answers. Its beta of 0 is forward KL."""
    from transformers import AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    loading = {key: {"dtype": "float32"} for key in ("model_init_kwargs", "teacher_model_init_kwargs")}
    arguments = GKDConfig(**options, **loading, lmbda=0.0, beta=0.0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    return GKDTrainer(model, _TEACHER, arguments, train_dataset=dataset, processing_class=tokenizer)


_UNPADDED = {"pad_to_multiple_of": None}  # On an H100 it would pad prompts and answers to multiples of 128.
_TEACHER = "HuggingFaceTB/SmolLM2-135M"
_PRECOMPUTED = {"precompute_ref_log_probs": True}

WORKLOADS = {
    "dpo": Workload(
        polite_pairs,
        8,
        {"objective": {"kind": "dpo"}},
        trl_dpo,
        {
            "trl": {},
            "trl-8": micro_batches(8, 1) | _PRECOMPUTED,
            "trl-2": micro_batches(2, 4) | _PRECOMPUTED,
            "trl-1": micro_batches(1, 8) | _PRECOMPUTED,
        },
    ),
    # Each trainer draws its own new score head, so the losses differ.
    "reward": Workload(
        polite_pairs,
        8,
        {"objective": {"kind": "reward"}},
        trl_reward,
        {"trl": {}, "trl-8": micro_batches(8, 1), "trl-2": micro_batches(2, 4), "trl-1": micro_batches(1, 8)},
    ),
    "grpo": Workload(
        gsm8k_prompts,
        4,
        {
            "objective": {"kind": "grpo", "rewards": [f"{__name__}:alternating_reward"], "group_size": 8},
            "sampling": {"max_new_tokens": 64},
        },
        trl_grpo,
        {
            "trl": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
            "trl-8": micro_batches(8, 4) | _UNPADDED,
            "trl-2": micro_batches(2, 16) | _UNPADDED,
        },
        target=2.5,
    ),
    "distill": Workload(
        polite_chats,
        8,
        {"objective": {"kind": "distill", "teacher": _TEACHER}},
        trl_distill,
        {"trl": {}, "trl-8": micro_batches(8, 1), "trl-2": micro_batches(2, 4)},
    ),
}
