"""Makes the paused runs in `runs/` with a released version, and records how that version goes on.

From the repository's root, with the release's commit in place of f00199e, which made the runs that are stored now:

    mkdir /tmp/release && git archive f00199e | tar -x -C /tmp/release
    OMP_NUM_THREADS=1 PYTHONPATH=/tmp/release/src:tests python -m released.make_runs [NAME ...]

A run that is already stored is left alone. Never make one again because a test fails: users have runs like it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers as hf
import yaml
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from released import stored

PAUSE_AT = 3
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sits", "sings", "now"]
BYTES = {character: at for at, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {**LAYERS, "num_key_value_heads": 1, "max_position_embeddings": 128, "tie_word_embeddings": True}


def sentence(seed, most=6):
    draw = np.random.default_rng(seed)
    return " ".join(draw.choice(WORDS, draw.integers(1, most + 1)))


def write(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def texts(name, seeds):
    return write(name, [{"text": sentence(seed)} for seed in seeds])


def chats(name, seeds):
    return write(name, [{"instruction": sentence(seed, 2), "output": sentence(seed + 500, 3)} for seed in seeds])


def pairs(name, seeds):
    def pair(seed):
        return {"prompt": sentence(seed, 3), "chosen": " " + sentence(seed + 500, 2), "rejected": f" no {seed}"}

    return write(name, map(pair, seeds))


def clips(name, seeds):
    Path("audio").mkdir(exist_ok=True)
    for seed in seeds:
        draw = np.random.default_rng(seed)
        time = np.arange(draw.integers(1200, 2400)) / 8000
        samples = 0.3 * np.sin(draw.uniform(2000, 9000) * time * (1 + time)) + draw.normal(0, 0.02, len(time))
        soundfile.write(f"audio/{seed}.wav", samples, 8000)
    return write(name, [{"audio": f"audio/{seed}.wav", "text": sentence(seed, 2)} for seed in seeds])


def pictures(name, seeds):
    """Every fourth row has no image."""
    Path("images").mkdir(exist_ok=True)
    records = []
    for seed in seeds:
        records.append({"prompt": sentence(seed, 2), "completion": sentence(seed + 500, 2)})
        if seed % 4:
            pixels = np.random.default_rng(seed).integers(0, 256, (8, 12, 3), np.uint8)
            Image.fromarray(pixels).save(file := f"images/{seed}.png")
            records[-1]["image"] = file
    return write(name, records)


def save(auto, config):
    """Every weight is disturbed, so that none is 0 or 1 and every one matters to the loss."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained("model")
    return {"name": "./model"}


def llama(**options):
    return save(hf.AutoModelForCausalLM, hf.LlamaConfig(vocab_size=258, **LLAMA, **options)) | {"tokenizer": "bytes"}


def mixture():
    web, code, chat = texts("web.jsonl", range(12)), texts("code.jsonl", range(20, 26)), chats("chat.jsonl", range(5))
    first = [{"path": web, "weight": 3}, {"path": code, "weight": 1}]
    second = [{"path": web, "weight": 1}, {"path": chat, "weight": 2}, {"path": code, "weight": 0.5}]
    third = [{"path": code, "weight": 1}, {"path": chat, "weight": 1}]
    stages = [{"train": first, "length": 2}, {"train": second, "length": 3}, {"train": third}]
    return {
        "model": llama(attention_dropout=0.1) | {"chat_template": "chatml"},
        "data": {"stages": stages, "eval": texts("eval.jsonl", range(40, 44)), "seq_len": 96},
        "train": {"length": 7, "batch_size": 4},
    }


def stream():
    for part in range(3):
        texts(f"text/{part}.jsonl", range(10 * part, 10 * part + 7))
    data = {"train": "text", "stream": True, "stream_block": 4, "seq_len": 24}
    return {"model": llama(), "data": data | {"eval": texts("eval.jsonl", range(40, 44))}, "train": {"length": 8}}


def lora_best():
    """The best step by `first` is before the pause, and its patience runs out after it."""
    rules = {"lowest": {"metric": "loss"}, "first": {"metric": "loss", "threshold": 100, "patience": 2}}
    return {
        "model": llama() | {"chat_template": "chatml", "lora": {"rank": 2, "alpha": 4, "dropout": 0.1}},
        "data": {"train": chats("train.jsonl", range(14)), "eval": 0.25},
        "train": {"length": 9},
        "eval": {"best": rules, "export_best": "first"},
    }


def dpo():
    return {
        "model": llama(),
        "data": {"train": pairs("train.jsonl", range(13)), "eval": pairs("eval.jsonl", range(20, 23))},
        "objective": {"kind": "dpo", "beta": 0.2, "rejected_beta": 0.1, "sft_weight": 0.1, "positive_penalty": 2},
    }


def dpo_lora():
    lora = {"rank": 2, "dropout": 0.1, "targets": ["q_proj", "v_proj", "down_proj"]}
    return dpo() | {"model": llama() | {"lora": lora}, "objective": {"kind": "dpo"}}


def speech():
    audio = {"bins": 8, "stack": 3, "stride": 2, "speeds": [0.9, 1.0, 1.1], "spec_augment": {"time_share": 0.2}}
    data = {"train": clips("train.jsonl", range(7)), "eval": clips("eval.jsonl", [20, 21]), "audio": audio}
    return {"model": llama(), "data": data | {"seq_len": 40}}


def bestrq():
    """The layer that predicts the labels has 8,192 rows, so a narrow model and plain SGD keep the run small."""
    config = speech()
    narrow = LLAMA | {"hidden_size": 4, "num_attention_heads": 1}
    save(hf.AutoModelForCausalLM, hf.LlamaConfig(vocab_size=258, **narrow))
    return config | {"objective": {"kind": "bestrq"}, "optimizer": {"kind": "sgd", "lr": 0.5}}


def images():
    core = Tokenizer(models.BPE(BYTES, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<end>", "<turn>", "<image>"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<end>", pad_token="<end>")
    template = (
        "{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    resizing = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(resizing, tokenizer, chat_template=template, **options).save_pretrained("model")
    ids = {"vocab_size": 260, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 0}
    text = {"model_type": "llama", **LLAMA, **ids, "attention_dropout": 0.1}
    vision = {"model_type": "clip_vision_model", **LAYERS, "image_size": 8, "patch_size": 4}
    config = hf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=259, vision_feature_layer=-1)
    return {
        "model": save(hf.AutoModelForMultimodalLM, config) | {"freeze": "vision"},
        "data": {"train": pictures("train.jsonl", range(8)), "eval": pictures("eval.jsonl", [21, 22])},
    }


def whisper():
    tokenizer = hf.WhisperTokenizer(vocab=BYTES | {"<|endoftext|>": 256}, merges=[], pad_token="<|endoftext|>")
    marks = ["startoftranscript", "en", "translate", "transcribe", "notimestamps"]
    tokenizer.add_tokens([f"<|{mark}|>" for mark in marks], special_tokens=True)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1), tokenizer).save_pretrained("model")
    sizes = {"d_model": 8, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 20}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    ids = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256, "decoder_start_token_id": 257}
    config = hf.WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, dropout=0.1, **sizes, **ids)
    data = {"train": clips("train.jsonl", range(7)), "eval": clips("eval.jsonl", [20, 21])}
    return {
        "model": save(hf.AutoModelForSpeechSeq2Seq, config),
        "data": data,
        "optimizer": {"kind": "sgd", "lr": 0.1, "momentum": 0.9},  # AdamW's state would double the run's size
    }


def own_module():
    return {"train": {"batch_size": 4, "length": 7}}


def callback():
    data = {"train": texts("train.jsonl", range(10)), "eval": texts("eval.jsonl", range(40, 44)), "packing": "none"}
    return {"model": llama(), "data": data, "train": {"length": 9}, "eval": {"every": 1}}


def hybrid():
    """The release ran this model on padded rows."""
    heads = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
    }
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
    model = save(hf.AutoModelForCausalLM, hf.Qwen3_5TextConfig(vocab_size=258, **LLAMA | layers | heads))
    data = {"train": texts("train.jsonl", range(30)), "eval": texts("eval.jsonl", range(40, 44)), "seq_len": 48}
    return {"model": model | {"tokenizer": "bytes"}, "data": data}


RUNS = [mixture, stream, lora_best, dpo, dpo_lora, speech, bestrq, images, whisper, own_module, callback, hybrid]


def make(describe):
    name = describe.__name__
    (folder := Path(stored.MADE_IN, name)).mkdir(parents=True)
    os.chdir(folder)
    config = {
        "output": "run",
        "seed": 3,
        "train": {"batch_size": 3, "length": 6, "precision": "fp32"},
        # With the usual eps, AdamW would turn the rounding of a gradient near zero into a whole step.
        "optimizer": {"lr": 0.01, "eps": 1e-4},
        "schedule": {"warmup": 2},
        "eval": {"every": 2},
        "layout": {"device": "cpu"},
        "log": {"to": []},
    }
    for section, keys in describe().items():
        config[section] = config.get(section, {}) | keys
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False, default_flow_style=None))

    state = stored.trainer(name, folder).fit()
    expected = {"state": stored.state_of(state), "records": stored.records("run")}
    shutil.rmtree("run")

    assert not stored.trainer(name, folder).fit(stop_at=PAUSE_AT).finished
    paused = shutil.copytree(
        folder, f"{folder}.paused", ignore=shutil.ignore_patterns("*.log", "*.lock", "timers.json")
    )
    stored.trainer(name, folder).export("export")
    expected["export"] = stored.exported(Path("export"))
    state = stored.trainer(name, folder).fit()
    assert (stored.state_of(state), stored.records("run")) == (expected["state"], expected["records"]), name

    Path(paused, "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.copytree(paused, stored.HERE / "runs" / name)


if __name__ == "__main__":
    Path(stored.MADE_IN).mkdir()
    try:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SAMESTEP_CACHE"] = cache
            for describe in RUNS:
                wanted = describe.__name__ in sys.argv[1:] or not sys.argv[1:]
                if wanted and not (stored.HERE / "runs" / describe.__name__).exists():
                    make(describe)
    finally:
        shutil.rmtree(stored.MADE_IN)
