"""Whole jobs of classifiers and reward models. A steady step may not wait for the device."""

import json
import random

import classifiers
import pytest

import whole_job
from nullgpu import launch, workloads


@pytest.mark.parametrize(
    ("kind", "model", "card", "ranks", "settings"),
    [
        ("classify", "llama", "H100", 2, {"layout.context": 2}),
        ("classify", "bert", "A100", 1, {}),
        ("reward", "llama", "T4", 1, {"model.lora": {}}),
    ],
    ids=["decoder", "encoder", "reward"],
)
def test_a_whole_job(tmp_path, kind, model, card, ranks, settings):
    draw = random.Random(0)
    keys = ("prompt", "chosen", "rejected") if kind == "reward" else ("text", "text_pair")
    records = [{key: classifiers.text(draw, 10) for key in keys} | {"label": index % 3} for index in range(40)]
    (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = whole_job.SETTINGS | settings | {"objective.kind": kind, "layout.compile": False}
    settings |= {"data.train": str(tmp_path / "records.jsonl"), "data.eval": 0.2, "model.tokenizer": "bytes"}
    if model == "bert":
        settings |= {"model.name": classifiers.folder_of(tmp_path, model), "model.init": "pretrained"}
        settings |= {"model.tokenizer": None, "data.seq_len": 50}
    config = workloads.config_for(tmp_path, "llama", settings, documents=0)
    for outcome in launch.run(whole_job.run, config, card=card, ranks=ranks):
        assert outcome.warnings == [] and outcome.first_resumed_step == whole_job.LENGTH
        for step in (outcome.steps[number - 1] for number in whole_job.STEADY):
            assert step.counts.flops > 0 and step.counts.waits == step.counts.pageable_copies == 0
    exported = json.loads((tmp_path / "export" / "config.json").read_text())
    assert len(exported["id2label"]) == (1 if kind == "reward" else 3)
