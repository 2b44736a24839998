"""A failure in an evaluation or in a callback costs no trained step, and the resumed run is the unbroken one."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

from samestep import Callback, InputError, Trainer
from samestep.config.load import load_config
from samestep.engine.engine import Engine
from samestep.engine.recorder import Recorder
from samestep.metrics import MEASURED
from samestep.trainer import recovery

import jobs
import plain

DOCUMENTS = plain.documents([21, 3, 17, 9, 12])
# Training on one token makes other text less likely, so the first evaluation is the best and patience runs out.
ONE_TOKEN = [{"input_ids": [5] * 12}] * 6
HOOKS = (
    "on_epoch_start", "on_step_start", "on_before_update", "on_step_end", "add_metrics", "on_metrics", "on_log",
    "on_epoch_end", "on_evaluate", "on_save", "state_dict",
)  # fmt: skip


@pytest.fixture
def config_of(setup, write):
    """Epochs of 2 steps. It evaluates at 2, 4 and 6, saves at 2 (the best), 3 and 6, and stops early at 6."""

    def config(output, **settings):
        return setup(
            ONE_TOKEN, output=output, data__eval=write("held.jsonl", DOCUMENTS), train__batch_size=3, train__length=9,
            eval={"every": 2, "best": {"low": {"patience": 2, "threshold": 9}}}, log__every=1,
            checkpoint={"every": 3, "keep": 2, "weights_every": 4}, **settings,
        )  # fmt: skip

    return config


class Counting(Callback):
    """Counts the calls of its hooks. `failing` raises once the run has reached `step`, after it has counted."""

    def __init__(self, failing=None, step=0, rank=0, error=ZeroDivisionError):
        self.calls, self._step = {}, 0
        self._failing, self._at, self._rank, self._error = failing, step, rank, error

    def _note(self, hook):
        if hook not in ("on_save", "state_dict"):  # how often these are called depends on where a run pauses
            self.calls[hook] = self.calls.get(hook, 0) + 1
        if hook == self._failing and self._step >= self._at and int(os.environ.get("RANK", 0)) == self._rank:
            raise self._error

    def state_dict(self):
        self._note("state_dict")
        return self.calls

    def load_state_dict(self, saved):
        self.calls = saved


def _counted(hook):
    def call(self, state, *arguments):
        self._step = max(self._step, state.step)
        self._note(hook)

    return call


for _hook in HOOKS[:-1]:
    setattr(Counting, _hook, _counted(_hook))


def outcome(config):
    """All that a run leaves, without what tells of its pauses and its speed."""
    folder = Path(config["output"])
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    records = [{key: line[key] for key in line.keys() - MEASURED} for line in lines if line["kind"] != "restart"]
    metadata = json.loads(max((folder / "checkpoints").glob("step-*/state.json")).read_text())
    return {
        "records": records,
        "state": metadata["state"] | {"run_id": None},
        "calls": metadata["callbacks"].get("Counting"),
        "is recovery": "pending" in metadata,
        "saved": (jobs.saved_steps(config), jobs.saved_steps(config, "snapshots")),
        "tensors": {name: tensor.tolist() for name, tensor in jobs.stored(config).items()},
    }


def test_a_failure_in_any_hook_saves_the_step_and_the_run_ends_as_an_unbroken_one(config_of, monkeypatch):
    monkeypatch.setattr(recovery, "_FREE_SECONDS", -1e9)  # so that no save before an evaluation helps
    # As on a GPU, some steps' records are still unread when the failure comes.
    monkeypatch.setattr(Recorder, "should_read", False)
    unbroken, broken = (
        config_of("unbroken", log={"to": [], "every": 4}),
        config_of("broken", log={"to": [], "every": 4}),
    )
    jobs.fit(unbroken, callbacks=[Counting()])
    failures = [
        ("on_step_start", 1), ("on_metrics", 2), ("on_evaluate", 2), ("on_step_end", 3), ("on_epoch_start", 4),
        ("on_before_update", 5), ("add_metrics", 6), ("on_evaluate", 6),
    ]  # fmt: skip
    for hook, step in failures:
        with pytest.raises(ZeroDivisionError):
            jobs.fit(broken, callbacks=[Counting(hook, step)])
        assert jobs.saved_steps(broken)[-1] == step, hook
    assert jobs.fit(broken, callbacks=[Counting()]).stopped_early
    found, expected = outcome(broken), outcome(unbroken)
    assert found["calls"].pop("on_log") >= expected["calls"].pop("on_log")  # each start logs its first step
    assert found == expected
    assert jobs.saved_steps(broken) == [2, 3, 6]


@pytest.mark.parametrize(
    "failures",
    [
        [("on_log", 1), ("on_epoch_end", 4), ("state_dict", 5)],
        jobs.slow([("on_step_end", step) for step in range(1, 7)]),
        jobs.slow([("on_save", 2), ("on_save", 6)]),
    ],
    ids=["other hooks", "every step", "on_save"],
)
def test_the_other_hooks_and_a_call_of_exit(config_of, failures):
    unbroken, broken = config_of("unbroken"), config_of("broken")
    jobs.fit(unbroken, callbacks=[Counting()])
    for hook, step in failures:
        with pytest.raises(SystemExit):
            jobs.fit(broken, callbacks=[Counting(hook, step, error=SystemExit)])
        assert jobs.saved_steps(broken)[-1] == step, hook
    jobs.fit(broken, callbacks=[Counting()])
    found, expected = outcome(broken), outcome(unbroken)
    if failures[-1][0] == "state_dict":  # it could not say what it had counted in its last step
        assert found.pop("calls") != expected.pop("calls")
    assert found == expected


def fit_with_a_failing_evaluation(config, at_call, how):
    """Rank 1 fails, while rank 0 waits for it in the model's collectives."""
    evaluate, calls = Engine.evaluate, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == at_call and os.environ["RANK"] == "1":
            os.kill(os.getpid(), 9) if how == "killed" else 1 / 0
        return evaluate(*arguments)

    Engine.evaluate = failing
    if how == "raises":
        recovery._FREE_SECONDS = -1e9
    Trainer(config, callbacks=[Counting()]).fit()


def fit_with(config, callback):
    Trainer(config, callbacks=[callback]).fit()


def test_one_of_two_ranks_fails_or_is_killed_and_no_step_is_lost(config_of):
    unbroken, broken = (config_of(name, layout__shard=2) for name in ("unbroken", "broken"))
    starts = [
        (1, fit_with, Counting("on_step_end", 1, rank=1)),
        (2, fit_with_a_failing_evaluation, 1, "raises"),
        (4, fit_with_a_failing_evaluation, 2, "killed"),
        (5, fit_with, Counting("on_before_update", 5, rank=0)),
    ]
    for step, function, *arguments in starts:
        with jobs.Job(2, function, broken, *arguments) as job:
            assert 0 not in job.statuses()
            assert jobs.saved_steps(broken)[-1] == step, job.said() + job.said(1)
            assert "killed" in arguments or "ZeroDivisionError" in job.said() + job.said(1)
    for config in (broken, unbroken):
        jobs.fit(config, 2, callbacks=[Counting()])
    assert outcome(broken) == outcome(unbroken)


def test_buffers_that_the_failed_steps_passes_changed_are_saved_as_they_were(tmp_path):
    def fit(output, *failure):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        config = {"output": str(tmp_path / output), "train": {"batch_size": 4, "length": 3}, "log": {"to": []}}
        parts = {"train_data": list(torch.randn(12, 2)), "loss": lambda model, batch: (model(batch)[0].sum(), 1)}
        Trainer(config | {"layout": {"device": "cpu"}}, model=model, callbacks=[Counting(*failure)], **parts).fit()
        return jobs.stored(config)

    with pytest.raises(ZeroDivisionError):
        fit("broken", "on_before_update", 2)
    assert jobs.saved_steps({"output": tmp_path / "broken"}) == [2]
    jobs.assert_identical(fit("broken"), fit("unbroken"))


class TenMinuteSteps(Callback):
    """Only rank 0's clock runs fast."""

    def __init__(self):
        self.seconds, self.saved = 0.0, []

    def on_before_update(self, state, gradients):
        self.seconds += 590 * (torch.distributed.get_rank() == 0)

    def on_save(self, state, path):
        self.saved.append(state.step)


def steps_saved_by_the_clock(configs):
    monotonic, found = time.monotonic, []
    for config in configs:
        clock = TenMinuteSteps()
        time.monotonic = lambda: monotonic() + clock.seconds  # noqa: B023
        Trainer(config, callbacks=[clock]).fit()
        found.append(clock.saved)
    return found


def test_no_checkpoint_gets_older_than_half_an_hour_and_the_ranks_agree(setup):
    settings = {"default": {}, "by steps too": {"every": 4}, "off": {"at_least_every": None}}
    configs = [setup(DOCUMENTS, output=name, train__length=8, checkpoint=each) for name, each in settings.items()]
    assert jobs.on_ranks(2, steps_saved_by_the_clock, configs) == [[[3, 6, 8], [3, 4, 7, 8], [8]]] * 2


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 1800),
        ({"every": "1 epoch"}, 1800),
        ({"every": "2 hours"}, None),
        ({"every": None}, None),
        ({"every": None, "at_least_every": "5 minutes"}, 300),
    ],
)
def test_the_clock_gives_way_to_an_interval_that_speaks_of_time_or_of_no_saves(setup, settings, seconds):
    assert load_config(setup(DOCUMENTS, checkpoint=settings)).checkpoint.most_seconds_apart == seconds


def test_the_clocks_limit_has_to_be_a_time(setup):
    with pytest.raises(InputError, match=r"checkpoint\.at_least_every"):
        load_config(setup(DOCUMENTS, checkpoint={"at_least_every": 500}))
