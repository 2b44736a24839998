"""The way from a step's prompts to micro-batches of samples, with the rest of the product."""

import datetime
import json
import os
import random
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import sampled
import torch
import yaml
from sampled import PROMPTS, groups_of
from transformers import AutoModelForSequenceClassification
from transformers.models.llama.modeling_llama import LlamaMLP

from samestep import Callback, Trainer
from samestep.config import load_config
from samestep.config.recipe import differences, recipe
from samestep.data import summary
from samestep.errors import InputError
from samestep.planner.cluster import Cluster
from samestep.planner.report import Plan
from samestep.trainer.verify import verify
from samestep.types import Progress

import building
import jobs
import plain
from layouts import named, processes

MANY = [{"prompt": f"Question {number}", "kind": "varied"} for number in range(11)]
ADAM = {"optimizer__kind": "adamw", "optimizer__momentum": "auto", "checkpoint__every": 3, "train__batch_size": 2}


class Kill(Callback):
    def on_before_update(self, state, gradients):
        if state.step == 4:
            os.kill(os.getpid(), 9)


def fit_until_killed(config):
    Trainer(config, callbacks=[Kill()]).fit()


@pytest.mark.parametrize(
    ("options", "stream"),
    [jobs.slow({}, False), ({"iterations": 2, "steps_per_round": 2, "kl_weight": 0.1}, True)],
    ids=["defaults", "in a round of a stream"],
)
def test_a_killed_run_resumes_to_the_same_samples_and_weights(grpo, options, stream):
    settings = ADAM | {"train__length": 7, "data__stream": stream, "data__stream_block": 2}
    settings |= {"checkpoint__background": False}
    whole, killed = (grpo(records=MANY, options=options, output=name, **settings) for name in ("whole", "killed"))
    jobs.fit(whole)
    with jobs.Job(1, fit_until_killed, killed, variables=[{}]) as job:
        assert job.statuses() == [-9]
    assert jobs.saved_steps(killed) == [3]
    jobs.fit(killed)
    assert jobs.results(killed) == jobs.results(whole)
    assert groups_of(killed, -1) == groups_of(whole, -1)
    jobs.assert_identical(jobs.stored(killed), jobs.stored(whole))


@pytest.mark.slow
def test_a_round_and_the_reference_resume_on_another_layout(grpo):
    options, settings = {"steps_per_round": 2, "kl_weight": 0.5}, {"train__length": 3, "train__batch_size": 2}
    whole, moved = (grpo(records=MANY, options=options, output=name, **settings) for name in ("whole", "moved"))
    jobs.fit(whole)
    jobs.fit(moved, stop_at=1)
    moved["layout"] |= {"shard": 2, "pipeline": 2}
    jobs.fit(moved, 4, stop_at=2)
    moved["layout"] |= {"shard": 1, "pipeline": 1, "tensor": 2}
    jobs.fit(moved, 2)
    assert groups_of(moved, -1) == groups_of(whole, -1)
    for step in (2, 3):
        plain.assert_close(sampled.gradients_at(moved, step), sampled.gradients_at(whole, step))


def test_a_round_is_sampled_anew_if_the_objective_changes_within_it(grpo):
    config = grpo(records=MANY, options={"steps_per_round": 2}, train__length=2, train__batch_size=2)
    jobs.fit(config, stop_at=1)
    config["objective"]["kl_weight"] = 0.1
    jobs.fit(config, accept_changes=True)
    assert [len(groups_of(config, call)) for call in (0, 1)] == [4, 2]
    assert "since the run had none until now" in jobs.said(config) and jobs.records(config)[1]["kl"] < 1e-9
    assert re.findall(r"step (\d)/2 .*  kl \d", jobs.said(config)) == ["2"]


@pytest.mark.parametrize(("others", "outcome"), [([], "1 have no reward at all"), (["number"], "the other rewards")])
def test_missing_rewards_are_counted_over_a_step(grpo, write, others, outcome):
    source = write("some.py", "def some(completions): return [None] + [1.0] * (len(completions) - 1)")
    records, options = [{"prompt": "Sum?", "answer": "4"}] * 2, {"rewards": [f"{source}:some", *others]}
    config = grpo(records=records, options=options, train__batch_size=2, sampling__max_new_tokens=2)
    config["data"]["eval"] = config["data"]["train"]
    config["eval"] = {"scores": ["number"], "max_new_tokens": 1}  # so that one prompt is tried before the first step
    jobs.fit(config)
    assert re.findall(rf"no reward to (\d+ of \d+) answers.*; {outcome}", jobs.said(config)) == ["1 of 8"]


@pytest.mark.parametrize(
    ("record", "columns", "suggested"),
    [
        ({"question": "Sum?", "answer": "4"}, {}, "{instruction: question}"),
        (
            {"task": "Sum?", "truth": "4"},
            {"prompt": "task", "completion": "truth"},
            "{instruction: task, output: truth}",
        ),
    ],
)
def test_the_columns_suggested_for_plain_prompts_make_chats_with_references(grpo, record, columns, suggested):
    settings = {"records": [record], "options": {"rewards": ["number"]}, "sampling__max_new_tokens": 1}
    jobs.fit(config := grpo(data__columns=columns, train__batch_size=1, **settings))
    assert f"data.columns={suggested}" in jobs.said(config) and "answers are trained on" not in jobs.said(config)
    jobs.fit(config := grpo(data__columns=yaml.safe_load(suggested), train__batch_size=1, output="chats", **settings))
    assert "as plain text" not in jobs.said(config) and jobs.records(config, "rollout")[0]["reference"] == "4"


def test_a_prompt_runs_once_and_samples_without_an_advantage_not_at_all(grpo, monkeypatch):
    records = [{"prompt": letter + "abcdefghijklmnopqrstuvwxyz", "kind": "varied"} for letter in "123"]
    config, tokens = grpo(layout={"micro_batch_tokens": 100}, records=[*records, PROMPTS[2]]), []

    class Count(Callback):
        def on_start(self, state):
            def forward(module, hidden, real=LlamaMLP.forward):
                tokens.append(hidden.shape[1] * torch.is_grad_enabled())
                return real(module, hidden)

            monkeypatch.setattr(LlamaMLP, "forward", forward)

    jobs.fit(config, callbacks=[Count()])
    trained = [group for group in groups_of(config) if len({reward for *_, reward in group}) > 1]
    assert len(trained) == 3
    assert sum(tokens) / 2 <= sum(len(group[0][0]) + sum(len(answer) for _, answer, _ in group) for group in trained)


def test_a_step_without_any_signal_has_a_gradient_of_zero(grpo):
    config = grpo(records=[PROMPTS[2]])
    jobs.fit(config)
    (record,) = jobs.records(config)
    assert (record["loss"], record["grad_norm"], record["no_signal"], record["target_tokens"]) == (0, 0, 1, 0)


def test_each_format_gives_its_prompt_and_its_reference(grpo, write, tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet")
    question = [{"role": "user", "content": "Sum?"}]
    records = [
        {"prompt": "Sum?", "answer": 4},
        {"prompt": "Sum?", "completion": " 5"},
        {"prompt": question, "solution": "6"},
        {"messages": [*question, {"role": "assistant", "content": "7"}]},
        {"instruction": "Sum?", "output": "8"},
    ]
    columns = {"prompt": ["Sum?"], "blob": [b"\x00\xff"], "day": [datetime.date(2001, 2, 3)]}
    pyarrow.parquet.write_table(pyarrow.table(columns), table := tmp_path / "table.parquet")
    sources = [write("formats.jsonl", records), str(table)]
    modality = building.modality_of(grpo(records=[{}] * 6, data__train=sources, data__shuffle=False))
    rows, _ = modality.sampler(Progress()).step(Progress(), 6)
    prompts = [modality.prompt_of(row[0]) for row in rows]
    assert [prompt.reference for prompt in prompts] == ["4", " 5", "6", "7", "8", None]
    contents = ["Sum?", "Sum?", question, question, question, "Sum?"]
    assert [prompt.content for prompt in prompts] == contents
    assert [list(prompt.request.prompt) for prompt in prompts] == list(map(sampled.prompt_ids, contents))
    assert prompts[-1].columns == {"prompt": "Sum?", "blob": b"\x00\xff", "day": "2001-02-03"}
    assert summary.counts(modality.datasets.train)["examples"] == 6


def test_a_long_prompt_is_dropped_and_an_answer_ends_at_the_last_position(grpo):
    records = [{"prompt": "a" * length, "kind": "varied"} for length in (58, 64)]
    config = grpo("gpt2", records=records, data__seq_len=64, sampling__max_new_tokens=200)
    jobs.fit(config)
    assert "1 dropped, being longer than" in jobs.said(config)
    assert "as plain text, without the model's chat template" in jobs.said(config)
    ((*group,),) = groups_of(config)
    assert max(len(prompt + answer) for prompt, answer, _ in group) == 64


def test_an_evaluation_gives_the_held_out_reward_and_leaves_training_alone(grpo, write):
    settings = {"data__eval": write("held.jsonl", MANY), "eval__at_start": True, "eval__scores": ["valid_json"]}
    settings |= {"eval__max_new_tokens": 1, "eval__train_rows": 2, "eval__best": {"best": {"metric": "reward"}}}
    config, without = grpo(**settings), grpo(output="without")
    state, _ = jobs.fit(config), jobs.fit(without)
    jobs.assert_identical(jobs.stored(config, "model/"), jobs.stored(without, "model/"))
    last = json.loads(Path(f"{config['output']}-rewards", "samples.jsonl").read_text().splitlines()[-2])
    records = [record for record in jobs.records(config, "eval") if record["set"] == "eval"]
    assert records[-1]["sampled_cut_off"] == fmean(not sampled.is_stopped(answer) for _, answer, _ in last)
    assert records[-1]["reward"] == -records[-1]["loss"] == pytest.approx(fmean(reward for *_, reward in last))
    assert len(last) == records[-1]["answers"] == len(MANY)
    assert state.best["best"]["value"] == max(record["reward"] for record in records)
    assert jobs.evaluate(config)[0]["reward"] == records[-1]["reward"]


def test_the_recipe_has_the_sampling_and_the_references_but_not_the_place_of_a_reward(grpo, write, tmp_path):
    config = grpo(train__length=2)
    jobs.fit(config, stop_at=1)
    with pytest.raises(InputError, match=r"sampling.temperature: 1.0 -> 0.5"):
        jobs.fit(config | {"sampling": config["sampling"] | {"temperature": 0.5}})
    other = write("other.jsonl", [record | {"answer": "4"} for record in PROMPTS])
    with pytest.raises(InputError, match=r"data\.train"):
        jobs.fit(config | {"data": config["data"] | {"train": other}})
    moved = shutil.copy(tmp_path / "run-rewards" / "rewards.py", tmp_path / "moved.py")
    assert jobs.fit(config | {"objective": config["objective"] | {"rewards": f"{moved}:varied"}}).finished


def test_a_reward_model_that_was_trained_again_is_another_recipe(grpo, tmp_path):
    config = grpo(options={"rewards": [{"model": str(tmp_path / "judge")}]}, train__length=2)
    judge = AutoModelForSequenceClassification.from_pretrained(config["model"]["name"], num_labels=1)
    for part in (judge, sampled.TOKENIZER):
        part.save_pretrained(tmp_path / "judge")
    Trainer(config).save()
    judge.score.weight.data.neg_()
    judge.save_pretrained(tmp_path / "judge")
    with pytest.raises(InputError, match=r"objective.rewards \(the weights of judge\)"):
        jobs.fit(config)


def test_another_scorer_under_the_same_name_is_another_recipe():
    rewards = [{"scorer": scorer, "name": "right"} for scorer in ("number", "math")]
    before, after = (recipe(load_config({"objective": {"kind": "grpo", "rewards": [reward]}})) for reward in rewards)
    assert list(differences(before, after)) == ["objective.rewards"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective__rewards": []}, "objective.rewards is missing"),
        ({"objective__rewards": ["number", "contains"]}, "compares answers with references, and the records from"),
        ({"objective__group_size": 1}, "group_size"),
        ({"objective__sampler_correction": False, "objective__correction_cap": 3}, "correction_cap needs"),
        ({"objective__iterations": 3}, "a train.batch_size that is a multiple of it"),
        ({"objective": {"kind": "lm"}}, "the sampling section is for"),
        ({"sampling__temperature": 0}, "sampling.temperature"),
        ({"data__packing": "concat"}, "where a row is one prompt"),
        ({"data__overlong": "error", "data__seq_len": 8}, "set data.overlong to drop"),
        ({"layout__loader_workers": 2}, "layout.loader_workers does not apply to a run that samples"),
        ({"train__length": "1000 tokens"}, "lengths are not known in advance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused(grpo, settings, message):
    with pytest.raises(InputError, match=message):
        jobs.fit(grpo(**settings))


@pytest.mark.parametrize("layout", [{}, jobs.slow({"tensor": 2})], ids=named)
def test_verify_compares_the_gradients_of_the_layouts_samples(grpo, layout):
    records = [record | {"kind": "equal"} for record in random.Random(0).sample(MANY, 3)]
    config = grpo(layout=layout, records=records, options={"kl_weight": 0.5, "drop_cut_off": True})
    (verdict, *_) = jobs.on_ranks(processes(layout), verify, load_config(config), 2)
    assert verdict.agrees and max(verdict.differences.values()) > 0


def test_a_plan_counts_each_sample_and_the_reference(grpo):
    def planned(**options):
        config = grpo(options=options, layout={"micro_batch_tokens": "auto", "recompute": "none", "compile": False})
        return Plan.of(load_config(config), Cluster.named("h100", 1))

    without, with_reference = planned(), planned(kl_weight=0.1)
    assert "Each step has 16 full rows of 60 tokens" in without.text(1)
    added = with_reference.candidates[0].memory.weights - without.candidates[0].memory.weights
    assert added == pytest.approx(4 * without.sizes.cost.parameters, rel=0.15)
