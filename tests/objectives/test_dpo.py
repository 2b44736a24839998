"""DPO against plain PyTorch with a second model, and against TRL."""

import json
import math
import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from samestep import Callback
from samestep.callbacks.watchdog import Watchdog
from samestep.config import load_config
from samestep.data.logprob_table import LogprobTable
from samestep.errors import InputError, Interrupted
from samestep.planner.cluster import Cluster
from samestep.planner.job import Job
from samestep.trainer import reference_logprobs
from samestep.trainer import verify as compare

import jobs
import plain
from layouts import configure, memory_for, named, processes
from preferences import TWO_STEPS, answer_logprob, assert_figures, assert_trl_steps, pairs, text_model, trained

SIDES = ("chosen", "rejected")
OPTIONS = {"beta": 0.3, "rejected_beta": 0.2, "positive_penalty": 2.0, "sft_weight": 0.1}
COMPUTING = "Computing the reference's"
pytestmark = pytest.mark.usefixtures("empty_cache")


PAIRS, HELD = pairs(7), pairs(5, seed=1)


def dpo(setup, family="llama", layout=None, records=PAIRS, options=None, **settings):
    settings |= {f"objective__{key}": value for key, value in {"kind": "dpo", **(options or {})}.items()}
    return configure(setup, family, {"micro_batch_tokens": 96} | (layout or {}), records, **settings)


def plainly(model, initial, records, beta=0.1, rejected_beta=None, positive_penalty=0, sft_weight=0):
    def scores(model, side):
        return (answer_logprob(model, record["prompt"], record[side]) for record in records)

    now, before = ([torch.stack([*scores(each, side)]) for side in SIDES] for each in (model, initial))
    chosen, rejected = beta * (now[0] - before[0].detach()), (rejected_beta or beta) * (now[1] - before[1].detach())
    per_token = now[0] / torch.tensor([len(record["chosen"]) for record in records])
    losses = -F.logsigmoid(chosen - rejected - positive_penalty * F.relu(-chosen)) - sft_weight * per_token
    figures = {"loss": losses, "reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
    return {
        name: values.mean() for name, values in (figures | {"reward_accuracy": (chosen > rejected).double()}).items()
    }


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"micro_batch_tokens": 48}),  # less than a pair
        jobs.slow("gemma2", {}),
        ("bloom", {}),  # padded
        jobs.slow("llama", {"replicate": 2}),
        ("llama", {"tensor": 2, "context": 2, "pipeline": 2}),
        jobs.slow("deep_moe", {"shard": 2, "expert": 2, "reshard": True}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs_at_the_start_and_away_from_it(setup, family, layout):
    # The first pair is outvoted, so that its chosen answer falls and the penalty applies.
    records = [*PAIRS, *[{**PAIRS[0], "chosen": PAIRS[0]["rejected"], "rejected": PAIRS[0]["chosen"]}] * 3]
    config = dpo(setup, family, layout, records, OPTIONS, **TWO_STEPS, optimizer__lr=0.02)
    jobs.fit(config, processes(layout))
    initial = plain.load(config["model"]["name"])
    documents = [{"input_ids": record["prompt"] + record[side]} for record in records for side in SIDES]
    for step, model in enumerate([plain.load(config["model"]["name"]), trained(config, 1)], start=1):
        expected = plainly(model, initial, records, **OPTIONS)
        balancing = getattr(model.config, "router_aux_loss_coef", 0) * plain.imbalance(model, documents)[0]
        (expected["loss"] + balancing).backward()
        found = jobs.stored(config, "optimizer/", "/momentum_buffer", step)
        plain.assert_close(found, {name: weight.grad for name, weight in model.named_parameters()})
        assert_figures(jobs.records(config)[step - 1], expected)
    assert jobs.column(config, "rows") == [len(records)] * 2
    without_penalty = plainly(model, initial, records, **OPTIONS | {"positive_penalty": 0})
    assert expected["loss"] > without_penalty["loss"] + 1e-4
    assert "Not using" not in jobs.said(config)


@pytest.mark.slow
def test_one_pair_on_four_ranks(setup):
    config = dpo(setup, layout={"shard": 2, "pipeline": 2}, records=PAIRS[:1])
    jobs.fit(config, 4)
    model = plain.load(config["model"]["name"])
    plainly(model, model, PAIRS[:1])["loss"].backward()
    plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize("precision", [jobs.slow("bf16"), "fp16"])
def test_half_precision_is_near_fp32_also_after_running_out_of_memory(setup, precision):
    config = dpo(setup, layout={"micro_batch_tokens": 400}, train__precision=precision)
    with memory_for(100, spared=0) as callbacks:
        jobs.fit(config, callbacks=callbacks)
    assert "Out of memory: taking the step again" in jobs.said(config)
    assert jobs.column(config, "loss") == [pytest.approx(math.log(2), abs=5e-3)]
    model, found = plain.load(config["model"]["name"]), jobs.gradients(config)
    plainly(model, model, PAIRS)["loss"].backward()
    for name, weight in model.named_parameters():
        assert (found[name] - weight.grad).norm() < 0.05 * weight.grad.norm(), name


def test_the_loss_and_gradients_are_trls(setup, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder, tokenizer = text_model(tmp_path)
    records = [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, I think."},
        {"prompt": "2 + 2 =", "chosen": " 4, of course", "rejected": " 5"},
        {"prompt": "Say hello:", "chosen": " hello", "rejected": " help"},
    ]
    config = dpo(setup, records=records, model__name=folder, **TWO_STEPS, optimizer__lr=0.1)
    arguments = trl.DPOConfig(
        str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    theirs = trl.DPOTrainer(
        plain.load(folder), plain.load(folder), arguments,
        train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer,
    )  # fmt: skip
    batch = theirs.data_collator(list(theirs.train_dataset))
    assert_trl_steps(config, theirs.model, lambda model: theirs.compute_loss(model, batch))
    first, second = jobs.column(config, "loss")
    assert first == pytest.approx(math.log(2), abs=1e-6) and second < 0.65


def test_dropout_leaves_the_start_at_ln_2_and_a_resume_is_exact(setup, write):
    settings = {"model__overrides": {"resid_pdrop": 0.5}, "train__length": 3, "eval__at_start": True}
    settings |= {"data__eval": write("held.jsonl", HELD), "eval__best": {"best": {"metric": "reward_accuracy"}}}
    whole, broken = (dpo(setup, "gpt2", output=name, **settings) for name in ("whole", "broken"))
    state = jobs.fit(whole)
    for kind in ("train", "eval"):
        first = jobs.records(whole, kind)[0]
        assert (first["loss"], first["reward_accuracy"]) == (pytest.approx(math.log(2), abs=1e-6), 0)
    assert "Training without resid_pdrop" in jobs.said(whole)
    assert state.best["best"]["mode"] == "max"
    jobs.fit(broken, stop_at=1)
    jobs.fit(broken)
    assert COMPUTING not in jobs.said(broken)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))


@pytest.mark.parametrize("layout", [{}, jobs.slow({"pipeline": 2, "shard": 2})], ids=named)
def test_the_reference_stays_the_initial_model_on_another_machine_and_for_new_sets(setup, write, empty_cache, layout):
    config = dpo(setup, train__length=3, optimizer__lr=0.05)
    jobs.fit(config, stop_at=2)
    empty_cache()
    config["data"] |= {"eval": write("held.jsonl", HELD), "test": write("test.jsonl", HELD[:2])}
    config["layout"] |= layout
    initial = plain.load(config["model"]["name"])
    alone = config | {"layout": {"device": "cpu"}}
    assert_figures(jobs.evaluate(alone)[0], plainly(trained(config), initial, HELD))
    empty_cache()
    jobs.fit(config, processes(layout))
    assert f"{COMPUTING} log-probabilities of 7 pairs" in jobs.said(config)
    assert_figures(jobs.records(config)[2], plainly(trained(config, 2), initial, PAIRS))
    for record, records in zip(jobs.records(config, "eval"), (HELD, HELD[:2]), strict=True):
        assert_figures(record, plainly(trained(config), initial, records))


def test_under_lora_the_reference_is_the_base_model(setup, write, empty_cache):
    from peft import PeftModel

    config = dpo(setup, model__lora={"rank": 2, "dropout": 0.5}, train__length=2, optimizer__lr=0.05)
    jobs.fit(config)
    assert jobs.column(config, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    empty_cache()
    config["data"]["eval"], base = write("held.jsonl", HELD + PAIRS), config["model"]["name"]
    model = PeftModel.from_pretrained(plain.load(base), Path(config["output"], "model"))
    (record,) = jobs.evaluate(config)
    assert_figures(record, plainly(model, plain.load(base), HELD + PAIRS))
    assert record["reward_margin"] > 0.01


def test_other_weights_in_the_models_folder_are_never_taken_for_the_reference(setup, write, model_of, tmp_path):
    folder = shutil.copytree(model_of("llama"), tmp_path / "copy")
    config = dpo(setup, model__name=str(folder), train__length=2)
    jobs.fit(config, stop_at=1)
    trained(config).save_pretrained(folder)
    jobs.fit(config)
    assert_figures(jobs.records(config)[1], plainly(trained(config, 1), plain.load(model_of("llama")), PAIRS))
    config["data"]["eval"] = write("held.jsonl", HELD)
    with pytest.raises(InputError, match="it has other weights now"):
        jobs.evaluate(config)
    fresh = dpo(setup, model__name=str(folder), output="fresh")
    jobs.fit(fresh)
    assert jobs.column(fresh, "loss") == [pytest.approx(math.log(2), abs=1e-6)]


def test_a_run_that_starts_from_another_has_that_one_as_its_reference(setup, write):
    first = dpo(setup, output="first", optimizer__lr=0.05)
    jobs.fit(first)
    second = dpo(setup, output="second", resume={"run": first["output"], "without": ["data", "optimizer"]})
    jobs.fit(second)
    assert jobs.column(second, "loss") == [pytest.approx(math.log(2), abs=1e-6)]
    second["data"]["eval"] = write("held.jsonl", HELD)
    assert_figures(jobs.evaluate(second)[0], plainly(trained(second), trained(first), HELD))


def test_evaluating_a_supervised_run_on_pairs_compares_it_with_its_start(setup, write):
    config = setup(plain.documents([20, 30]), train__length=1)
    jobs.fit(config)
    config |= {"objective": {"kind": "dpo"}, "data": {"eval": write("held.jsonl", HELD)}}
    assert_figures(jobs.evaluate(config)[0], plainly(trained(config), plain.load(config["model"]["name"]), HELD))


class Lengthen(Callback):
    def __init__(self, output):
        self.file = Path(output, "control.yaml")

    def on_start(self, state):
        self.file.write_text("train.length: 2")


def test_only_the_pairs_in_use_are_scored_and_a_longer_run_scores_more(setup):
    config = dpo(setup, train__batch_size=3, data__shuffle=False, checkpoint__every=1, schedule__kind="constant")
    jobs.fit(config, callbacks=[Lengthen(config["output"])])
    assert jobs.said(config).count(f"{COMPUTING} log-probabilities of 3 pairs") == 2
    assert_figures(
        jobs.records(config)[1], plainly(trained(config, 1), plain.load(config["model"]["name"]), PAIRS[3:6])
    )


def test_the_time_limit_pauses_the_scoring_and_each_start_adds_to_it(setup, monkeypatch):
    monkeypatch.setattr(reference_logprobs, "_ENTRIES_PER_RANK", 3)
    config = dpo(setup)
    assert [jobs.fit(config, time_limit_s=0).step for _ in range(3)] == [0, 0, 1]
    assert re.findall(rf"{COMPUTING} log-probabilities of (\d) pairs", jobs.said(config)) == ["7", "4", "1"]
    assert jobs.column(config, "loss") == [pytest.approx(math.log(2), abs=1e-6)]


def test_a_signal_during_the_scoring_for_a_longer_run_saves_the_trained_weights(setup, monkeypatch):
    settings = {"train__batch_size": 3, "data__shuffle": False, "schedule__kind": "constant"}
    config, score = dpo(setup, **settings, checkpoint__keep=None), reference_logprobs.ReferenceLogprobs._score

    def signalled(reference, rows):
        if reference.weights_have_moved:
            signal.raise_signal(signal.SIGTERM)
        return score(reference, rows)

    monkeypatch.setattr(reference_logprobs, "_ENTRIES_PER_RANK", 1)
    with mock.patch.object(reference_logprobs.ReferenceLogprobs, "_score", signalled), pytest.raises(Interrupted):
        jobs.fit(config, callbacks=[Lengthen(config["output"])])
    assert jobs.saved_steps(config) == [1] and "1 of 3 pairs are cached" in jobs.said(config)
    assert jobs.fit(config).step == 2 and jobs.column(config, "reward_margin")[1] != pytest.approx(0, abs=1e-4)
    expected = plainly(trained(config, 1), plain.load(config["model"]["name"]), PAIRS[3:6])
    assert_figures(jobs.records(config)[1], expected)


def _killed_after_two_groups(config):
    keep, kept = LogprobTable.keep, []

    def keep_and_die(*arguments):
        kept.append(keep(*arguments))
        if len(kept) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        mock.patch.object(LogprobTable, "keep", keep_and_die),
        mock.patch.object(reference_logprobs, "_ENTRIES_PER_RANK", 2),
    ):
        jobs.fit(config)


def test_a_killed_computation_goes_on_and_each_group_tells_the_watchdog(setup, tmp_path):
    config = dpo(setup)
    with jobs.Job(1, _killed_after_two_groups, config) as job:
        assert job.statuses() == [-signal.SIGKILL]
    damaged, _ = (tmp_path / "cache" / "scores").glob("*/*")
    damaged.write_bytes(damaged.read_bytes()[:-3])
    events, score = [], reference_logprobs.ReferenceLogprobs._score
    with (
        mock.patch.object(reference_logprobs, "_ENTRIES_PER_RANK", 2),
        mock.patch.object(reference_logprobs.ReferenceLogprobs, "_score", lambda *a: events.append("S") or score(*a)),
        mock.patch.object(Watchdog, "beat", lambda *_, slow=False: events.append("b" * slow)),
    ):
        jobs.fit(config)
    assert f"{COMPUTING} log-probabilities of 5 pairs" in jobs.said(config)
    assert "".join(events).count("bS") == events.count("S") == 3
    assert jobs.column(config, "loss") == [pytest.approx(math.log(2), abs=1e-6)]


def _verified(config):
    return compare.verify(load_config(config), steps=2)


@pytest.mark.parametrize("ranks", [1, jobs.slow(2)])
def test_verify_and_plan_know_pairs(setup, ranks):
    config = dpo(setup, layout={"tensor": ranks}, options=OPTIONS)
    del config["data"]["train"]
    verdict = jobs.on_ranks(ranks, _verified, config)[0]
    assert verdict.agrees, verdict
    assert len(verdict.losses) == 2
    assert Job.of(load_config(config), Cluster.named("h100", 2, 8)).step_tokens == len(PAIRS) * 2 * 48


@pytest.mark.slow
def test_smollm_learns_to_prefer_polite_answers(smollm, shared_data, write, tmp_path):
    records = json.loads((shared_data / "preference_chosen_rejected.json").read_text())
    words = [f"data.train={write('train.jsonl', records[:400])}", f"data.eval={write('held.jsonl', records[-100:])}"]
    words += [f"output={tmp_path / 'run'}", "eval.every=null", "layout.device=cpu"]
    jobs.Trainer(load_config(Path(__file__).parents[2] / "examples" / "preferences.yaml", words)).fit()
    run = {"output": tmp_path / "run"}
    assert jobs.column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    assert jobs.records(run, "eval")[-1]["reward_accuracy"] > 0.7
