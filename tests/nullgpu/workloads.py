"""Model shapes and generated documents for the null GPU, and a way to count a few steps on them."""

import json
from pathlib import Path

import numpy as np

import samestep
from samestep.config.load import load_config
from samestep.modalities import model_spec

from nullgpu import launch
from nullgpu.counters import StepCounter

_LLAMA_3 = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
_SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 4096,
    "max_position_embeddings": 32768,
}
_WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}

# fmt: off
SHAPES = {
    # Published models.
    "llama-1b": _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-70b": _LLAMA_3 | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "smollm-135m": _LLAMA_3 | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True},
    "qwen-0.5b": {"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True},
    # Small ones, with the head sizes of their families.
    "llama": _SMALL | {"model_type": "llama"},
    "deep": _SMALL | {"model_type": "llama", "num_hidden_layers": 4},
    "gemma2": _SMALL | _WINDOWS | {"model_type": "gemma2", "head_dim": 256},
    "gemma3": _SMALL | _WINDOWS | {"model_type": "gemma3_text", "head_dim": 256},
    "gpt_oss": _SMALL | _WINDOWS | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2},
    "moe": _SMALL | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen3.5": _SMALL | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "lfm2": _SMALL | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "nemotron_h": _SMALL | {"model_type": "nemotron_h", "layers_block_type": ["linear_attention", "full_attention"], "mamba_num_heads": 8, "n_groups": 2},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_layer": 2, "n_head": 4, "vocab_size": 50257, "n_positions": 1024},
}
# fmt: on


def nested(settings):
    """A config, from dotted keys."""
    config = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return config


def config_for(folder, shape, settings=None, *, median=256, chats=False, documents=400):
    """A config with random weights and log-normal document lengths. `settings` has dotted keys.

    With `chats`, only the second half of each document is trained on.
    """
    folder = Path(folder)
    (folder / shape).mkdir(parents=True, exist_ok=True)
    (folder / shape / "config.json").write_text(json.dumps(SHAPES[shape]))
    defaults = {"output": str(folder / "run"), "model.name": str(folder / shape), "model.init": "random"}
    defaults |= {"data.train": str(folder / "documents.jsonl"), "data.seq_len": 1024, "log.to": [], "log.every": 100}
    config = nested(defaults | (settings or {}))
    draw = np.random.default_rng(0)
    with open(folder / "documents.jsonl", "w") as file:
        for length in draw.lognormal(np.log(median), 1.1, documents).clip(4, config["data"]["seq_len"]).astype(int):
            ids = draw.integers(3, 250, length).tolist()
            labels = {"labels": [-100] * (length // 2) + ids[length // 2 :]} if chats else {}
            print(json.dumps({"input_ids": ids} | labels), file=file)
    load_config(config)  # so that a mistake shows in the caller
    return config


class _FinishingCounter(StepCounter):
    def __init__(self, steps):
        super().__init__()
        self._wanted = steps

    def on_step_start(self, state):
        super().on_step_start(state)
        if len(self.steps) == self._wanted:
            launch.finish(self.steps)


def count_steps(config, steps=3):
    """For `launch.run`: the first steps of a run that is longer than that. Nothing is saved.

    The weights are left as they are allocated, since drawing a billion of them takes many seconds.
    """
    model_spec.ModelSpec.load = lambda *_, **__: None
    samestep.Trainer(config, callbacks=[_FinishingCounter(steps)]).fit()
    raise AssertionError(f"the run needs more than {steps} steps")
