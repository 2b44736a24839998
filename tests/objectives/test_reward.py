"""Reward models against plain PyTorch and TRL, and their exports as scorers."""

import random
from pathlib import Path

import classifiers
import pytest
import torch
import torch.nn.functional as F
from classifiers import folder_of
from transformers import AutoTokenizer

from samestep.config import load_config
from samestep.data.prompts import Prompt
from samestep.distributed import World
from samestep.scoring.function import Answer
from samestep.scoring.reward_model import RewardModel
from samestep.trainer.verify import verify
from samestep.types import GenerationRequest

import families
import jobs
import plain
import templates
from layouts import configure, named, processes

SIDES = ("chosen", "rejected")
_draw = random.Random(0)
TEXTS = [{key: f" {classifiers.text(_draw, 12)}" for key in ("prompt", *SIDES)} for _ in range(5)]


def token_pairs():
    """One answer ends with the pad id, one pair has equal sides, and some have a margin."""
    draw = random.Random(0)
    pairs = [
        {key: draw.choices(range(3, families.VOCABULARY), k=draw.randint(1, 20)) for key in ("prompt", *SIDES)}
        for _ in range(7)
    ]
    pairs[0]["chosen"].append(0)
    pairs[1]["rejected"] = pairs[1]["chosen"]
    return [pair | ({"margin": index / 2} if index % 2 else {}) for index, pair in enumerate(pairs)]


@pytest.fixture
def reward(setup, tmp_path):
    def config(records, family="llama", layout=None, head=None, options=None, **settings):
        folder = folder_of(tmp_path, family, head)
        config = configure(setup, "llama", {"micro_batch_tokens": 96} | (layout or {}), records, **settings)
        return classifiers.with_objective(config, "reward", folder, **options or {})

    return config


@pytest.mark.parametrize(
    ("family", "layout", "stream"),
    [
        ("llama", {"micro_batch_tokens": 48}, False),  # less than a pair. The prompts are shared
        ("llama", {"shard": 2, "context": 2}, True),
        jobs.slow("llama", {"tensor": 2, "pipeline": 2}, False),
        jobs.slow("deep_moe", {"shard": 2, "expert": 2}, False),
        ("bert", {}, False),
    ],
    ids=lambda value: named(value) if value not in (True, False) else "stream" * value,
)
def test_every_gradient_is_plain_pytorchs(reward, family, layout, stream):
    pairs = token_pairs()
    config = reward(pairs, family, layout, ["LABEL_0"], {"margin": 0.25}, data__stream=stream)
    if family == "deep_moe":
        config["model"]["overrides"] = {"router_aux_loss_coef": 0.0}
    jobs.fit(config, processes(layout))
    model = classifiers.load(config["model"]["name"])
    chosen, rejected = (
        classifiers.scores(model, [{"input_ids": pair["prompt"] + pair[side]} for pair in pairs])[:, 0]
        for side in SIDES
    )
    loss = -F.logsigmoid(chosen - rejected - torch.tensor([pair.get("margin", 0.25) for pair in pairs])).mean()
    loss.backward()
    if family == "bert":  # The bias cancels in each difference, and autograd leaves only a rounding error.
        assert model.classifier.bias.grad.abs() < 1e-6
        model.classifier.bias.grad.zero_()
    plain.assert_close(jobs.gradients(config), classifiers.gradients(model))
    expected = {"loss": loss, "reward_accuracy": (chosen > rejected).double(), "reward_margin": chosen - rejected}
    (record,) = jobs.records(config)
    assert {name: record[name] for name in expected} == pytest.approx(
        {name: values.mean().item() for name, values in expected.items()}, rel=2e-5, abs=2e-6
    )
    assert record["rows"] == len(pairs) and "Not using" not in jobs.said(config)


def as_chats(records):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {key: [{"role": roles[key], "content": text.strip()}] for key, text in record.items()} for record in records
    ]


@pytest.mark.parametrize("are_chats", [False, True])
def test_the_loss_and_gradients_are_trls(reward, tmp_path, are_chats):
    """TRL ends a plain text with EOS. If that is the pad token too, it reads the token before it, as here."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    records = [record | {"margin": index / 4} for index, record in enumerate(as_chats(TEXTS) if are_chats else TEXTS)]
    config = reward(records, layout={"micro_batch_tokens": 400}, head=["LABEL_0"], data__seq_len=200)
    tokenizer = AutoTokenizer.from_pretrained(folder := config["model"]["name"])
    tokenizer.chat_template = templates.CHATML
    tokenizer.save_pretrained(folder)
    jobs.fit(config)
    arguments = trl.RewardConfig(
        str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    dataset = datasets.Dataset.from_list(records)
    theirs = trl.RewardTrainer(classifiers.load(folder), arguments, train_dataset=dataset, processing_class=tokenizer)
    loss = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert jobs.column(config, "loss") == [pytest.approx(loss.item(), rel=2e-5)]
    plain.assert_close(jobs.gradients(config), classifiers.gradients(theirs.model))


@pytest.mark.parametrize(
    ("family", "are_chats", "model"),
    [
        ("llama", True, {}),
        ("llama", False, {"lora": {"rank": 2}, "quantize": "nf4"}),
        ("bert", True, {}),
        jobs.slow("llama", True, {"lora": {"rank": 2}}),  # ChatML's tokens are added
    ],
)
def test_the_export_is_a_scorer_with_the_runs_rewards(reward, write, family, are_chats, model):
    records = as_chats(TEXTS) if are_chats else TEXTS
    config = reward(records, family, data__eval=write("held.jsonl", records), train__length=2, optimizer__lr=0.05)
    config["model"] |= model
    if family == "llama" and not model:  # a chat then ends with the pad token
        config["data"]["chat_template_kwargs"] = {"greeting": "w7"}
        template = "{{ greeting }} {% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }}{% endfor %}"
        config["model"]["chat_template"] = write("template.jinja", template)
    jobs.fit(config)
    scorer = RewardModel(str(Path(config["output"], "model")), torch.device("cpu"))
    prompts = [Prompt(GenerationRequest([]), record["prompt"], None, {}, "") for record in records]
    (found,) = jobs.records(config, "eval")
    for side in SIDES:
        texts = [record[side].strip() if are_chats else record[side] for record in TEXTS]
        rewards = scorer([Answer(*pair, []) for pair in zip(prompts, texts, strict=True)], World(torch.device("cpu")))
        assert sum(rewards) / len(rewards) == pytest.approx(found[f"reward_{side}"], rel=2e-5, abs=2e-6)
    assert found["loss"] < jobs.column(config, "loss")[0]


def _verified(config):
    return verify(load_config(config), steps=2)


@pytest.mark.parametrize(("family", "layout"), [("deep_moe", {}), jobs.slow("llama", {"tensor": 2})], ids=named)
def test_verify_knows_reward_models(reward, family, layout):
    verdict = jobs.on_ranks(processes(layout), _verified, reward(token_pairs(), family, layout))[0]
    assert verdict.agrees and "score.weight" in verdict.differences, verdict
