"""Helpers for tests of `train.bitwise`."""

import json
from pathlib import Path

import torch

from samestep import Trainer
from samestep.metrics import MEASURED

import jobs
import layouts
import plain

#: A step of 11 of them has about five micro-batches, so that some ranks idle in its last round.
DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 33, 30, 12, 45, 7, 22, 38, 5, 19, 28, 11, 44, 14, 6, 35])
for _document in DOCUMENTS:  # counts that fp32 cannot add exactly
    _document["weights"] = [weight * 0.7 for weight in _document["weights"]]


def configure(setup, output="run", family="llama", documents=DOCUMENTS, **settings):
    bitwise = {"train__bitwise": True, "train__micro_batch_tokens": 64, "train__length": 3, "train__batch_size": 11}
    return setup(documents, family, output, **bitwise | {"optimizer__clip": 0.1} | settings)


def on_layout(config, layout):
    """The same recipe in another folder."""
    return config | {"output": f"{config['output']}-{layouts.named(layout)}", "layout": config["layout"] | layout}


def _fit(config, threads, options):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        Trainer(config).fit(**options)
    finally:
        torch.set_num_threads(before)


def fit(config, threads=1, **options):
    """On as many processes as the config's layout names."""
    jobs.on_ranks(layouts.processes(config["layout"]), _fit, config, threads, options)


def weights_hash(config):
    newest = Path(config["output"], "checkpoints", f"step-{jobs.saved_steps(config)[-1]:06d}")
    return json.loads((newest / "state.json").read_text())["weights_hash"]


def outcome(config):
    """What a finished run leaves: its records, its checkpoint's tensors and hash, and its exported weights."""
    others = (
        record
        for kind in ("eval", "sample", "answer", "rollout", "confusions")
        for record in jobs.records(config, kind)
    )
    return {
        "train": jobs.results(config, any_layout=True),
        "other records": [{name: value for name, value in r.items() if name not in MEASURED} for r in others],
        **{name: t.flatten().view(torch.uint8).numpy().tobytes() for name, t in jobs.stored(config).items()},
        "hash": weights_hash(config),
        "export": [file.read_bytes() for file in sorted(Path(config["output"], "model").glob("*.safetensors"))],
    }


def assert_same(config, reference):
    found, expected = outcome(config), outcome(reference)
    assert expected["export"] and len({record["weights_checksum"] for record in expected["train"]}) > 1
    assert found["train"] == expected["train"]
    assert found["other records"] == expected["other records"]
    assert [name for name in found | expected if found.get(name) != expected.get(name)] == []


def assert_same_on(config, *others, threads=1):
    """Train `config` as it is, and again with each of the `others` as its layout's keys."""
    fit(config)
    for layout in others:
        fit(other := on_layout(config, layout), threads)
        assert_same(other, config)
