"""The rules of eval.best."""

import re
from pathlib import Path

import pytest
import torch
from transformers import EarlyStoppingCallback

from samestep import Callback, InputError, Trainer
from samestep.callbacks.base import Requests, State
from samestep.callbacks.best import BestRules
from samestep.config import load_config
from samestep.config.schema import Best

import jobs
import plain

# Training on one token only makes any other text less likely, so the first evaluation is the best.
TRAIN = [{"input_ids": [5] * 12}] * 2
HELD_OUT = plain.documents([33, 2, 48, 11, 20], seed=2)


def test_rules_follow_their_metric_sets_threshold_and_patience():
    rules = {"mean": Best(threshold=0.25, patience=2), "hits": Best(metric="accuracy", sets=["b"], patience=3)}
    callback, state, seen = BestRules(rules, ["a", "b"]), State(total_steps=100), []
    callback.adopt(state, [])
    # The mean loss is 3, 2.875, 2.5, unknown, 2.5, 2.375, 3.
    metrics = [(2, 4, 0.1), (2, 3.75, 0.1), (1, 4, 0.1), (None, 1, 0.2), (3, 2, 0.2), (2, 2.75, 0.1), (3, 3, None)]
    for state.step, (a, b, hits) in enumerate(metrics, start=1):
        requests = Requests()
        callback.on_evaluate(
            state, [{"set": "a", "loss": a, "accuracy": 1}, {"set": "b", "loss": b, "accuracy": hits}], requests
        )
        seen.append((requests.save, *(state.best[name]["patience_left"] for name in rules), state.finished))
    assert seen == [
        (True, 2, 3, False), (False, 1, 2, False), (True, 2, 1, False), (True, 1, 3, False),
        (False, 0, 2, False), (False, 0, 1, False), (False, 0, 0, True),
    ]  # fmt: skip
    assert [(each["step"], each["value"]) for each in state.best.values()] == [(3, 2.5), (4, 0.2)]

    BestRules({"mean": Best(sets=["a"]), "hits": rules["hits"]}, ["a", "b"]).adopt(state, [3, 4])
    assert (state.best["mean"]["step"], state.best["hits"]["step"], state.kept) == (None, 4, [3])
    callback.adopt(state, [3])
    assert (state.best["hits"]["step"], state.finished) == (None, False)


def test_the_best_and_the_newest_checkpoint_are_both_kept(setup, write, tmp_path):
    settings = {"checkpoint": {"every": 3, "keep": 1}, "eval": {"every": 2, "best": {"low": {}}}}
    config = setup(TRAIN, data__eval=write("held.jsonl", HELD_OUT), train__length=10, **settings)
    jobs.fit(config, 2, stop_at=5)
    state = jobs.fit(config)
    losses = jobs.column(config, "loss", "eval")
    assert min(losses) == losses[0] == state.best["low"]["value"]
    assert jobs.saved_steps(config) == [2, 10]
    for rule, status in [("lov", 2), ("low", 0)]:
        with jobs.Job(
            1, jobs.command_line, "export", config["output"], "--best", rule, "--to", tmp_path / "out"
        ) as job:
            assert job.statuses() == [status] and ("did you mean low?" if status else "Exported step 2") in job.said()
    jobs.assert_identical(dict(plain.load(tmp_path / "out").named_parameters()), jobs.stored(config, "model/", step=2))


def test_early_stopping_survives_a_resume_and_exports_the_best(setup, write):
    sets = {"data__eval": write("held.jsonl", HELD_OUT), "data__test": write("test.jsonl", HELD_OUT[:1])}
    rule = {"patience": 2}
    config = setup(TRAIN, **sets, train__length=50, eval={"every": 2, "best": {"low": rule}, "export_best": "low"})
    jobs.fit(config, stop_at=5)
    for _ in range(2):
        state = jobs.fit(config)
        assert (state.step, state.finished, state.stopped_early) == (6, True, True)
    assert [(r["step"], r["set"]) for r in jobs.records(config, "eval")] == [
        (2, "eval"),
        (4, "eval"),
        (6, "eval"),
        (6, "test"),
    ]
    exported = plain.load(Path(config["output"], "model"))
    jobs.assert_identical(dict(exported.named_parameters()), jobs.stored(config, "model/", step=2))
    rule["patience"] = 3
    assert jobs.fit(config).step == 8


@pytest.mark.parametrize("change", ["another file", "the file's content", "max_rows", "nothing but the file's name"])
def test_a_rule_starts_afresh_when_its_old_values_cannot_be_compared_with_new_ones(setup, write, change):
    sets = [write("a.jsonl", HELD_OUT), write("b.jsonl", HELD_OUT)]
    rules = {name: {"sets": [name], "threshold": 9} for name in "ab"}  # No later evaluation beats the first.
    config = setup(TRAIN, data__eval=sets, train__length=3, eval={"every": 1, "best": rules, "export_best": "b"})
    jobs.fit(config, stop_at=1)
    if change == "max_rows":
        config["eval"]["max_rows"] = 2
    else:
        name = "b.jsonl" if change == "the file's content" else "moved/b.jsonl"
        sets[1] = write(name, HELD_OUT if change.startswith("nothing") else HELD_OUT[:3])
    jobs.fit(config, stop_at=2)
    state = jobs.fit(config)
    reset = "ab" if change == "max_rows" else "" if change.startswith("nothing") else "b"
    assert {name: best["step"] for name, best in state.best.items()} == {name: 1 + (name in reset) for name in "ab"}
    assert re.findall(r"eval\.best\.(\w) starts afresh", jobs.said(config)) == list(reset)
    exported = dict(plain.load(Path(config["output"], "model")).named_parameters())
    jobs.assert_identical(exported, jobs.stored(config, "model/", step=state.best["b"]["step"]))

    write("a.jsonl", HELD_OUT[:1])  # A finished run compares nothing any more, and keeps its results.
    assert jobs.fit(config).best == state.best


def test_a_finished_run_says_that_its_best_step_is_from_other_data(setup, write):
    config = setup(
        TRAIN, data__eval=write("a.jsonl", HELD_OUT), train__length=2, eval={"every": 1, "best": {"low": {}}}
    )
    best = jobs.fit(config).best
    assert jobs.fit(config).best == best and "has changed since" not in jobs.said(config)
    write("a.jsonl", HELD_OUT[:3])
    assert jobs.fit(config).best == best and "has changed since this run finished" in jobs.said(config)


@pytest.mark.parametrize(("offset", "last_step"), [(0, 3), (1, 5)])
def test_patience_starts_afresh_with_other_eval_data_also_in_transformers_callback(tmp_path, offset, last_step):
    def fit(output, eval_data, **options):
        rules = {"low": {"threshold": 99, "patience": 2}} if output == "rule" else {}
        config = {"output": str(tmp_path / output), "train": {"length": 9}, "eval": {"every": 1, "best": rules}}
        return Trainer(
            config | {"layout": {"device": "cpu"}, "log": {"to": []}},
            model=torch.nn.Linear(2, 1),
            train_data=torch.ones(4, 2),
            eval_data=eval_data,
            loss=lambda model, batch: (model(batch).square().sum(), len(batch)),
            callbacks=[] if rules else [EarlyStoppingCallback(2, early_stopping_threshold=99)],
        ).fit(**options)

    for output in ("rule", "callback"):
        fit(output, torch.ones(3, 2), stop_at=2)
        assert fit(output, torch.ones(3, 2) + offset).step == last_step


def test_rules_that_cannot_work_are_refused_before_training(setup, write):
    config = setup(TRAIN, data__eval=write("held.jsonl", HELD_OUT), eval__best={"low": {"sets": "evl"}})
    with pytest.raises(InputError, match="no set called evl; did you mean eval"):
        Trainer(config).fit()
    for override, message in [
        ("data.eval=null", "eval.best needs data.eval"),
        ("eval.export_best=lo", "did you mean low"),
        ("eval.best.low.metric=los", "did you mean loss"),
        ("resume.without=data", "needs resume.run"),
    ]:
        with pytest.raises(InputError, match=message):
            load_config(config, [override])


@pytest.mark.usefixtures("no_recovery")
def test_a_rule_on_the_training_loss_needs_no_held_out_data_and_survives_a_kill(setup):
    class Dies(Callback):
        def on_step_start(self, state):
            if state.step == 5:
                raise ZeroDivisionError

    # Only the first two means are far enough apart.
    rules = {"every": 3, "best": {"fit": {"metric": "train_loss", "threshold": 0.01, "patience": 1}}}
    schedule = {"kind": "linear", "decay_end": 3}
    config = setup(TRAIN, train__length=20, eval=rules | {"export_best": "fit"}, checkpoint__every=4, schedule=schedule)
    with pytest.raises(ZeroDivisionError):
        jobs.fit(config, callbacks=[Dies()])
    state = jobs.fit(config, 2)
    assert (state.step, state.stopped_early, state.best["fit"]["step"]) == (9, True, 6)
    assert state.best["fit"]["value"] == sum(jobs.column(config, "loss")[3:6]) / 3
    assert "The export is step 6" in jobs.said(config) and jobs.records(config, "eval") == []
    with pytest.raises(InputError, match="it takes no sets"):
        load_config({"eval": {"best": {"fit": {"metric": "train_loss", "sets": "a"}}}})
