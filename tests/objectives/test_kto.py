"""KTO against plain PyTorch with a second model, and against TRL."""

import random

import pytest
import torch

import samestep
from samestep import Trainer
from samestep.config import load_config
from samestep.errors import InputError
from samestep.modalities.datasets import Datasets
from samestep.objectives.kto import KTO
from samestep.types import Needs, Objective

import jobs
import plain
from layouts import configure, memory_for, named, processes
from preferences import (
    TWO_STEPS,
    answer_logprob,
    assert_adapter_step,
    assert_figures,
    assert_trl_steps,
    pairs,
    text_model,
    trained,
)

OPTIONS = {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 0.7}
pytestmark = pytest.mark.usefixtures("empty_cache")


def answers(count, seed=0):
    """They use few tokens and are mostly desirable, so that a step makes mismatched answers likelier too."""
    draw = random.Random(seed)
    return [
        {
            "prompt": pair["prompt"],
            "completion": [draw.randrange(3, 9) for _ in pair["chosen"]],
            "label": number % 4 > 0,
        }
        for number, pair in enumerate(pairs(count, seed))
    ]


ANSWERS, HELD = answers(8), answers(5, seed=1)


def kto(setup, family="llama", layout=None, records=ANSWERS, options=OPTIONS, **settings):
    settings |= {f"objective__{key}": value for key, value in {"kind": "kto", **options}.items()}
    return configure(setup, family, layout or {}, records, **settings)


def mismatched(config, split="train"):
    """Each record's prompt with the answer that its baseline uses. tests/data/test_feedback.py checks these."""
    datasets = Datasets(load_config(config), KTO.needs)
    rows = datasets.train.sources[0].rows if split == "train" else datasets.eval["eval"][0]
    documents = (datasets.mismatched(document).read() for document in rows.examples())
    return [(ids[weights == 0].tolist(), ids[weights > 0].tolist()) for ids, weights in documents]


def plainly(model, initial, records, others, beta=0.1, desirable_weight=1, undesirable_weight=1):
    def log_ratios(examples):
        return torch.stack([answer_logprob(model, *e) - answer_logprob(initial, *e).detach() for e in examples])

    kl = log_ratios(others).mean().clamp(min=0).detach()
    ratios = log_ratios((record["prompt"], record["completion"]) for record in records)
    good = torch.tensor([record["label"] for record in records])
    losses = (
        desirable_weight * (1 - torch.sigmoid(beta * (ratios[good] - kl))),
        undesirable_weight * (1 - torch.sigmoid(beta * (kl - ratios[~good]))),
    )
    rewards = {"reward_chosen": beta * ratios[good].mean(), "reward_rejected": beta * ratios[~good].mean()}
    return {"loss": torch.cat(losses).mean(), "kl": kl, **rewards}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {}),
        ("bloom", {"micro_batch_tokens": 400}),  # padded
        ("llama", {"shard": 2}),
        jobs.slow("llama", {"tensor": 2, "context": 2}),
        jobs.slow("llama", {"replicate": 2, "pipeline": 2}),
        jobs.slow("deep_moe", {"shard": 2, "expert": 2, "reshard": True}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs_with_one_baseline_for_the_step(setup, write, family, layout):
    config = kto(setup, family, layout, **TWO_STEPS, optimizer__lr=0.02, data__eval=write("held.jsonl", HELD))
    jobs.fit(config, processes(layout))
    initial, others = plain.load(config["model"]["name"]), mismatched(config)
    documents = [{"input_ids": record["prompt"] + record["completion"]} for record in ANSWERS]
    for step, model in enumerate([plain.load(config["model"]["name"]), trained(config, 1)], start=1):
        expected = plainly(model, initial, ANSWERS, others, **OPTIONS)
        balancing = getattr(model.config, "router_aux_loss_coef", 0) * plain.imbalance(model, documents)[0]
        (expected["loss"] + balancing).backward()
        found = jobs.stored(config, "optimizer/", "/momentum_buffer", step)
        plain.assert_close(found, {name: weight.grad for name, weight in model.named_parameters()})
        assert_figures(jobs.records(config)[step - 1], expected)
    assert expected["kl"] > 0.1
    held_out = plainly(trained(config), initial, HELD, mismatched(config, "eval"), **OPTIONS)
    margin = held_out["reward_chosen"] - held_out["reward_rejected"]
    assert_figures(jobs.records(config, "eval")[0], held_out | {"reward_margin": margin})


def test_the_baseline_is_of_the_steps_own_prompts_also_after_running_out_of_memory(setup):
    settings = {"train__batch_size": 4, "data__shuffle": False, "optimizer__lr": 0.02}
    config = kto(setup, layout={"micro_batch_tokens": 400}, **TWO_STEPS, **settings)
    with memory_for(50, spared=4) as callbacks:  # in the second step's baseline
        jobs.fit(config, callbacks=callbacks)
    assert "Out of memory: taking the step again" in jobs.said(config)
    initial = plain.load(config["model"]["name"])
    expected = plainly(trained(config, 1), initial, ANSWERS[4:], mismatched(config)[4:], **OPTIONS)
    assert_figures(jobs.records(config)[1], expected)
    assert expected["kl"] > 0.1


def test_a_negative_estimate_counts_as_0(setup):
    config = kto(setup, records=[record | {"label": False} for record in ANSWERS], train__length=2)
    jobs.fit(config)
    last = jobs.records(config)[1]
    assert (last["kl"], last["reward_chosen"]) == (0, None) and last["reward_rejected"] < 0


@pytest.mark.parametrize("quantize", [None, jobs.slow("nf4")])
def test_an_adapter_trains_as_in_peft(setup, quantize):
    config = kto(setup, model__lora={"rank": 2}, model__quantize=quantize, train__length=2)
    others = mismatched(config)
    assert_adapter_step(config, lambda model, initial: plainly(model, initial, ANSWERS, others, **OPTIONS)["loss"])


def test_the_loss_and_gradients_are_trls(setup, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder, tokenizer = text_model(tmp_path)
    records = [  # Of two records, each gets the other's answer in both trainers.
        {"prompt": "The sky is", "completion": " blue, I think.", "label": True},
        {"prompt": "The sea is", "completion": " red, I think.", "label": False},
    ]
    options = {"desirable_weight": 3.0, "undesirable_weight": 0.5}
    config = kto(setup, records=records, options=options, model__name=folder, **TWO_STEPS, optimizer__lr=0.05)
    arguments = trl.KTOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False, **options)
    theirs = trl.KTOTrainer(
        plain.load(folder), plain.load(folder), arguments,
        train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer,
    )  # fmt: skip
    batch = theirs.data_collator(list(theirs.train_dataset))
    assert_trl_steps(config, theirs.model, lambda model: theirs.compute_loss(model, batch))
    assert jobs.column(config, "kl")[1] > 0.1


def test_a_resume_without_the_cache_is_exact_and_computes_no_reference(setup, write, empty_cache):
    settings = {"train__length": 4, "train__batch_size": 3, "data__eval": 0.2}
    whole, broken = (kto(setup, "gpt2", records=ANSWERS + HELD, output=name, **settings) for name in ("a", "b"))
    jobs.fit(whole)
    jobs.fit(broken, stop_at=2)
    empty_cache()
    jobs.fit(broken)
    assert "Computing the reference's" not in jobs.said(broken)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))
    assert jobs.evaluate(broken)[0]["loss"] == jobs.records(whole, "eval")[-1]["loss"]


@pytest.mark.parametrize("has_data", [True, jobs.slow(False)])
def test_verify_agrees(setup, has_data):
    config = kto(setup)
    if not has_data:
        del config["data"]["train"]
    assert Trainer(config).verify()


@pytest.mark.slow
def test_half_precision_and_a_mixture(setup, write):
    sources = [{"path": write(f"{name}.jsonl", records)} for name, records in (("one", ANSWERS), ("two", HELD))]
    config = kto(setup, options={}, train__precision="bf16", data__train=sources)
    jobs.fit(config)
    record = jobs.records(config)[0]
    assert [record[name] for name in ("loss", "loss/one", "loss/two")] == pytest.approx([0.5] * 3, abs=5e-3)


def test_a_plugin_gets_the_reference_of_documents_that_are_no_pairs(setup):
    class Drift(Objective):
        needs = Needs(reference=True, dropout=False)

        def count(self, batch):
            return batch.documents

        def __call__(self, batch, head):
            logprobs = batch.sum_per_document(head.logprobs() * batch.target_weights)
            return (logprobs - batch.per_document["reference"] - 1).square().sum().float(), {}

    samestep.register.objective("drift", Drift)
    config = setup(plain.documents([9, 30, 60, 5, 17], masked=False), objective__kind="drift", data__packing="whole")
    verdict = Trainer(config).verify()
    assert verdict.agrees and verdict.losses[0][0] == pytest.approx(1, abs=1e-4)
    config["data"]["packing"] = "concat"
    with pytest.raises(InputError, match=r"concat is not possible .* scores each record as one document"):
        jobs.fit(config)
