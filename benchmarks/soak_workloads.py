"""The tiny runs of the soak test: one for each kind of training, with the layouts that it can run on."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

STEPS = 24
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sits", "sings", "now"]
BLOCK = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {**BLOCK, "num_key_value_heads": 2, "max_position_embeddings": 128, "tie_word_embeddings": True}
#: The number of processes, and the keys of `layout`.
LAYOUTS = {
    "single": (1, {}),
    **{axis: (2, {axis: 2}) for axis in ("shard", "replicate", "tensor", "context", "pipeline")},
}

Config = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """`write` puts the model and the data into a folder, and returns the config's sections that name them."""

    write: Callable[[Path, float], Config]
    layouts: tuple[str, ...]
    trainer_arguments: Callable[[float], dict[str, Any]] = lambda dropout: {}

    def config(self, folder: Path, dropout: float) -> Config:
        config: Config = {
            "train": {"batch_size": 4, "length": STEPS, "precision": "fp32"},
            # With the default eps, AdamW would turn the rounding of a gradient near zero into a full update.
            "optimizer": {"lr": 3e-3, "eps": 1e-4},
            "schedule": {"warmup": 2},
            "eval": {"every": 5, "best": {"low": {}}, "export_best": "low"},
            "checkpoint": {"every": 2, "keep": 2, "weights_every": 9},
            "log": {"to": []},
        }
        folder.mkdir(parents=True)
        for section, keys in self.write(folder, dropout).items():
            config[section] = config.get(section, {}) | keys
        return config


def sentence(seed: int, max_words: int = 3) -> str:
    rng = np.random.default_rng(seed)
    return " ".join(rng.choice(WORDS, rng.integers(1, max_words + 1)))


def write_records(file: Path, make: Callable[[int], dict[str, Any]], seeds: range) -> str:
    file.write_text("".join(json.dumps(make(seed)) + "\n" for seed in seeds))
    return str(file)


def write_splits(folder: Path, make: Callable[[int], dict[str, Any]]) -> Config:
    splits = {"train": range(18), "eval": range(100, 103)}
    return {split: write_records(folder / f"{split}.jsonl", make, seeds) for split, seeds in splits.items()}


def write_model(folder: Path, auto_class: Any, config: Any) -> Config:
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder / "model")
    return {"name": str(folder / "model")}


def write_llama(folder: Path, dropout: float, layers: int = 1) -> Config:
    config = hf.LlamaConfig(vocab_size=258, attention_dropout=dropout, **LLAMA | {"num_hidden_layers": layers})
    return write_model(folder, hf.AutoModelForCausalLM, config) | {"tokenizer": "bytes"}


def pretraining(folder: Path, dropout: float) -> Config:
    """A weighted mixture of packed text, with a held-out fraction."""
    sources = [
        {"path": write_records(folder / name, lambda seed: {"text": sentence(seed, 9)}, seeds), "weight": weight}
        for name, seeds, weight in [("web.jsonl", range(30), 3), ("code.jsonl", range(50, 70), 1)]
    ]
    return {"model": write_llama(folder, dropout, layers=2), "data": {"train": sources, "eval": 0.1, "seq_len": 32}}


def lora(folder: Path, dropout: float) -> Config:
    data = write_splits(folder, lambda seed: {"instruction": sentence(seed), "output": sentence(seed + 500)})
    adapter = {"rank": 2, "dropout": dropout, "targets": ["q_proj", "down_proj"]}
    return {"model": write_llama(folder, 0) | {"chat_template": "chatml", "lora": adapter}, "data": data}


def dpo(folder: Path, dropout: float) -> Config:
    def pair(seed: int) -> dict[str, Any]:
        return {"prompt": sentence(seed), "chosen": " " + sentence(seed + 500), "rejected": f" no {seed}"}

    return {"model": write_llama(folder, 0), "data": write_splits(folder, pair), "objective": {"kind": "dpo"}}


def speech(folder: Path, dropout: float) -> Config:
    def clip(seed: int) -> dict[str, Any]:
        rng = np.random.default_rng(seed)
        seconds = np.arange(rng.integers(1200, 2400)) / 8000
        samples = 0.3 * np.sin(rng.uniform(2000, 9000) * seconds) + rng.normal(0, 0.02, len(seconds))
        soundfile.write(folder / f"{seed}.wav", samples, 8000)
        return {"audio": f"{seed}.wav", "text": sentence(seed, 2)}

    audio = {"bins": 8, "stack": 3, "stride": 2, "speeds": [0.9, 1.0, 1.1], "spec_augment": {"time_share": 0.2}}
    return {"model": write_llama(folder, dropout), "data": write_splits(folder, clip) | {"audio": audio, "seq_len": 40}}


def images(folder: Path, dropout: float) -> Config:
    def question(seed: int) -> dict[str, Any]:
        record = {"prompt": sentence(seed, 2), "completion": sentence(seed + 500, 2)}
        if seed % 4:  # Some ranks then get a micro-batch without an image.
            pixels = np.random.default_rng(seed).integers(0, 256, (8, 12, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{seed}.png")
            record["image"] = f"{seed}.png"
        return record

    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<end>", "<turn>", "<image>"])
    special = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<end>"}
    template = (
        "{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special),
        chat_template=template,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder / "model")
    ids = {"vocab_size": 260, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 0}
    text = {"model_type": "llama", **LLAMA, **ids, "attention_dropout": dropout}
    vision = {"model_type": "clip_vision_model", **BLOCK, "image_size": 8, "patch_size": 4}
    config = hf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=259, vision_feature_layer=-1)
    model = write_model(folder, hf.AutoModelForMultimodalLM, config) | {"freeze": "vision"}
    return {"model": model, "data": write_splits(folder, question)}


def classifier(dropout: float) -> dict[str, Any]:
    """A user's own module, data and loss."""

    def loss(model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        points, labels = batch
        return F.cross_entropy(model(points), labels, reduction="sum"), len(labels)

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 3)
    )
    items = [(torch.randn(4) + index % 3, index % 3) for index in range(23)]
    return {"model": model, "train_data": items[:18], "eval_data": items[18:], "loss": loss}


WORKLOADS = {
    "lm": Workload(pretraining, tuple(LAYOUTS)),
    "lora": Workload(lora, ("single", "shard", "tensor")),
    "dpo": Workload(dpo, ("single", "shard", "context")),
    "speech": Workload(speech, ("single", "shard")),
    "images": Workload(images, ("single", "shard")),
    "module": Workload(lambda folder, dropout: {}, ("single", "shard", "replicate"), classifier),
}
