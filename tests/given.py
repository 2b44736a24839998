"""Runs from objects, and the runs from names and files that they are compared with."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file

from samestep import Trainer

import jobs
from answering import chat

CHATS = [{"messages": chat(f"{n} and {n}?", str(2 * n) * (1 + n % 3))} for n in range(6)]


def settings(output, **sections):
    base = {
        "train": {"batch_size": 3, "length": 2},
        "optimizer": {"lr": 0.01},
        "layout": {"device": "cpu"},
        "log": {"to": []},
    }
    return {"output": str(output)} | base | {key: base.get(key, {}) | value for key, value in sections.items()}


def load(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options)


def exported(config):
    (file,) = Path(config["output"], "model").glob("*.safetensors")
    return load_file(file)


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def logits(model):
    return model.eval()(torch.arange(5, 20)[None]).logits


def assert_same_run(config, reference):
    assert jobs.results(config) == jobs.results(reference)
    assert jobs.records(config, "eval") == jobs.records(reference, "eval")
    jobs.assert_identical(exported(config), exported(reference))


def by_names(output, name, records, held_out=None, **sections):
    """The run that a name and files give."""
    data = {}
    for key, rows in (("train", records), ("eval", held_out)):
        if rows:
            data[key] = f"{output}-{key}.jsonl"
            Path(data[key]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = settings(output, **sections)
    config |= {"model": config.get("model", {}) | {"name": name}, "data": config.get("data", {}) | data}
    Trainer(config).fit()
    return config
