"""IPO, SimPO and ORPO against plain PyTorch, and against TRL."""

import math

import pytest
import torch
import torch.nn.functional as F

from samestep import Trainer
from samestep.config import load_config
from samestep.errors import InputError
from samestep.objectives.dpo import _log_odds
from samestep.objectives.registry import needs_of

import jobs
import plain
from layouts import configure, named, processes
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

PAIRS, SIDES = pairs(7), ("chosen", "rejected")
OPTIONS = {"ipo": {"beta": 0.4, "sft_weight": 0.1}, "simpo": {"beta": 1.5, "margin": 0.3}, "orpo": {"beta": 0.5}}
pytestmark = pytest.mark.usefixtures("empty_cache")


def configured(setup, loss, family="llama", layout=None, records=PAIRS, options=None, **settings):
    keys = {"kind": "dpo", "loss": loss, **(OPTIONS[loss] if options is None else options)}
    settings |= {f"objective__{key}": value for key, value in keys.items()}
    return configure(setup, family, {"micro_batch_tokens": 96} | (layout or {}), records, **settings)


def plainly(model, initial, loss, records=PAIRS):
    def means(model, side):
        return torch.stack([answer_logprob(model, r["prompt"], r[side]) / len(r[side]) for r in records])

    beta, (chosen, rejected) = OPTIONS[loss]["beta"], (means(model, side) for side in SIDES)
    if loss == "ipo":
        sft_losses = -OPTIONS[loss]["sft_weight"] * chosen
        chosen, rejected = chosen - means(initial, "chosen").detach(), rejected - means(initial, "rejected").detach()
        losses = (chosen - rejected - 1 / (2 * beta)) ** 2 + sft_losses
    elif loss == "simpo":
        losses = -F.logsigmoid(beta * chosen - beta * rejected - OPTIONS[loss]["margin"])
    else:
        odds = [side.exp() / (1 - side.exp()) for side in (chosen, rejected)]
        losses = -chosen - beta * F.logsigmoid(torch.log(odds[0] / odds[1]))
    figures = {"loss": losses, "reward_chosen": beta * chosen, "reward_accuracy": (chosen > rejected).double()}
    return {name: values.mean() for name, values in figures.items()}


@pytest.mark.parametrize(
    ("loss", "family", "layout"),
    [
        *((loss, "llama", {}) for loss in OPTIONS),
        ("orpo", "bloom", {}),  # padded
        jobs.slow("ipo", "llama", {"shard": 2, "context": 2}),
        jobs.slow("simpo", "llama", {"tensor": 2, "replicate": 2}),
        jobs.slow("orpo", "llama", {"pipeline": 2}),
        jobs.slow("simpo", "deep_moe", {"shard": 2, "expert": 2}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs(setup, loss, family, layout):
    config = configured(setup, loss, family, layout, **TWO_STEPS, optimizer__lr=0.02)
    jobs.fit(config, processes(layout))
    initial = plain.load(config["model"]["name"])
    documents = [{"input_ids": record["prompt"] + record[side]} for record in PAIRS for side in SIDES]
    for step, model in enumerate([plain.load(config["model"]["name"]), trained(config, 1)], start=1):
        expected = plainly(model, initial, loss)
        balancing = getattr(model.config, "router_aux_loss_coef", 0) * plain.imbalance(model, documents)[0]
        (expected["loss"] + balancing).backward()
        found = jobs.stored(config, "optimizer/", "/momentum_buffer", step)
        plain.assert_close(found, {name: weight.grad for name, weight in model.named_parameters()})
        assert_figures(jobs.records(config)[step - 1], expected)
    has_reference = loss == "ipo"
    assert (
        ("Computing the reference's" in jobs.said(config)) == bool(jobs.stored(config, "reference/")) == has_reference
    )


@pytest.mark.parametrize(("loss", "quantize"), [("ipo", "nf4"), jobs.slow("simpo", None), jobs.slow("orpo", "nf4")])
def test_an_adapter_trains_as_in_peft(setup, loss, quantize):
    config = configured(setup, loss, model__lora={"rank": 2}, model__quantize=quantize, train__length=2)
    assert_adapter_step(config, lambda model, initial: plainly(model, initial, loss)["loss"])


@pytest.mark.parametrize("loss", OPTIONS)
def test_the_defaults_give_trls_loss_and_gradients(setup, tmp_path, loss):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from trl.experimental import cpo, orpo

    folder, tokenizer = text_model(tmp_path)
    records = [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, I think."},
        {"prompt": "2 + 2 =", "chosen": " 4, of course", "rejected": " 5"},
    ]
    config = configured(setup, loss, records=records, options={}, model__name=folder, **TWO_STEPS)
    common = {"output_dir": str(tmp_path / "trl"), "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    parts = {"train_dataset": datasets.Dataset.from_list(records), "processing_class": tokenizer}
    if loss == "ipo":
        theirs = trl.DPOTrainer(
            plain.load(folder), plain.load(folder), trl.DPOConfig(**common, loss_type="ipo"), **parts
        )
    elif loss == "simpo":
        arguments = cpo.CPOConfig(**common, loss_type="simpo", cpo_alpha=0, beta=2)
        theirs = cpo.CPOTrainer(plain.load(folder), arguments, **parts)
    else:
        theirs = orpo.ORPOTrainer(plain.load(folder), orpo.ORPOConfig(**common), **parts)
    batch = theirs.data_collator(list(theirs.train_dataset))

    def their_loss(model):
        if loss != "orpo":
            return theirs.compute_loss(model, batch)
        # TRL's supervised term takes in the prompt, and ours is the mean loss of the chosen answer.
        chosen, rejected, *_ = theirs.concatenated_forward(model, batch)
        return -(chosen + theirs.odds_ratio_loss(chosen, rejected)[0]).mean()

    assert_trl_steps(config, theirs.model, their_loss)


@pytest.mark.parametrize("loss", ["simpo", jobs.slow("ipo"), jobs.slow("orpo")])
def test_a_resume_is_exact_and_verify_agrees(setup, loss):
    settings = {"train__length": 3, "train__batch_size": 3, "data__stream": loss == "simpo"}
    whole, broken = (configured(setup, loss, output=name, **settings) for name in ("whole", "broken"))
    jobs.fit(whole)
    jobs.fit(broken, stop_at=1)
    jobs.fit(broken)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))
    assert Trainer(whole).verify()


def test_the_odds_of_a_certain_answer_are_finite():
    logprobs = torch.tensor([0.0, math.log(0.8)], dtype=torch.float64, requires_grad=True)
    odds = _log_odds(logprobs)
    odds.sum().backward()
    assert odds[1].item() == pytest.approx(math.log(4)) and odds.isfinite().all() and logprobs.grad.isfinite().all()


def test_each_loss_has_its_defaults_and_refuses_the_keys_of_others():
    def settings(**keys):
        return load_config({"objective": {"kind": "dpo", **keys}}).objective

    assert [(each.beta, each.margin) for each in (settings(loss="simpo"), settings())] == [(2, 0.5), (0.1, None)]
    assert settings(loss="simpo", margin=0, beta=0.1).options.items() >= {"margin": 0, "beta": 0.1}.items()
    assert [needs_of(settings(loss=loss)).reference for loss in OPTIONS] == [True, False, False]
    for loss, key in [("sigmoid", "margin"), ("ipo", "rejected_beta"), ("orpo", "sft_weight")]:
        with pytest.raises(InputError, match=f"objective: {key} is for the loss .*, and this is {loss}"):
            settings(loss=loss, **{key: 1})
