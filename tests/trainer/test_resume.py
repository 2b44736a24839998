"""The same command resumes a run, on any number of processes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from samestep import Callback, InputError, Trainer
from samestep.checkpoint import manifest
from samestep.data.sources import IndexedSource

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 30, 12, 21])
RUN = {"train__batch_size": 3, "train__length": "2 epochs", "schedule__warmup": 2}  # 8 steps
DROPOUT = {"attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.1}


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_metrics(self, state, record):
        if record["step"] == self.step:
            raise ZeroDivisionError


class Counter(Callback):
    steps = 0

    def on_step_end(self, state, requests):
        self.steps += 1
        requests.save = self.steps == 2 and os.environ.get("LOCAL_RANK") != "0"

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


@pytest.mark.parametrize(("ranks", "precision"), [(1, "fp32"), jobs.slow(2, "fp32"), (1, "fp16"), (2, "bf16")])
def test_resuming_with_dropout_is_bit_identical(setup, ranks, precision):
    settings = {**RUN, "model__overrides": DROPOUT, "train__precision": precision, "layout__micro_batch_tokens": 48}
    unbroken, broken = (setup(DOCUMENTS, "gpt2", output, **settings) for output in ("unbroken", "broken"))
    jobs.fit(unbroken, ranks)
    for step in (2, 4):  # within an epoch, and its last
        state = jobs.fit(broken, ranks, stop_at=step)
        assert (state.step, state.epoch, state.finished) == (step, step // 4, False)
    assert jobs.fit(broken, ranks).finished
    assert jobs.results(broken) == jobs.results(unbroken)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(unbroken))
    assert "depend on the layout" in jobs.said(broken)


def test_dropout_differs_from_step_to_step(setup):
    config = setup(DOCUMENTS[:1], "gpt2", model__overrides=DROPOUT, optimizer__lr=0, train__length=3)
    jobs.fit(config)
    assert len(set(jobs.column(config, "loss"))) == 3


@pytest.mark.parametrize("family", ["llama", jobs.slow("mixtral")])
def test_a_run_resumes_on_other_numbers_of_processes(setup, family):
    unbroken, moved = (setup(DOCUMENTS, family, name, **RUN, optimizer__eps=1e-4) for name in ("unbroken", "moved"))
    jobs.fit(unbroken)
    for ranks, stop_at in [(2, 2), (1, 3), (3, 6), (4, None)]:
        moved["layout"]["replicate"] = 2 if ranks == 4 else 1
        jobs.fit(moved, ranks, stop_at=stop_at)
    for name in ("step", "rows", "tokens", "target_tokens", "lr"):
        assert jobs.column(moved, name) == jobs.column(unbroken, name)
    assert jobs.column(moved, "loss") == pytest.approx(jobs.column(unbroken, "loss"), rel=2e-5)
    plain.assert_close(jobs.stored(moved, "model/"), jobs.stored(unbroken, "model/"))


@pytest.mark.slow
def test_a_run_resumes_into_a_pipeline_layout_and_out_of_it(setup):
    settings = {**RUN, "train__length": 4, "optimizer__eps": 1e-4, "checkpoint__every": 1}
    unbroken, moved = (setup(DOCUMENTS, "deep", name, **settings) for name in ("unbroken", "moved"))
    jobs.fit(unbroken)
    jobs.fit(moved, stop_at=1)
    jobs.fit(moved | {"layout": {"device": "cpu", "pipeline": 2, "tensor": 2}}, 4, stop_at=3)
    plain.assert_close(jobs.stored(moved, "model/", step=2), jobs.stored(unbroken, "model/", step=2))
    jobs.fit(moved)
    assert jobs.column(moved, "loss") == pytest.approx(jobs.column(unbroken, "loss"), rel=2e-5)


def test_resuming_late_reads_no_more_rows_than_resuming_early(setup, monkeypatch):
    asked, take = [], IndexedSource.take
    monkeypatch.setattr(IndexedSource, "take", lambda self, *where: asked.append(where[:2]) or take(self, *where))
    for step in (10, 10_000_000):
        config = setup(DOCUMENTS, output=f"at{step}", train__batch_size=5, train__length=step + 1)
        jobs.fit(config, stop_at=1)
        checkpoint = Path(config["output"], "checkpoints", "step-000001")
        metadata = json.loads((checkpoint / "state.json").read_text())
        metadata["state"] |= {"step": step, "rows": 5 * step, "epoch": step // 2}
        rewritten = manifest.write_bytes(checkpoint, "state.json", json.dumps(metadata).encode())
        manifest.write(checkpoint, manifest.read(checkpoint) | rewritten)
        checkpoint.rename(checkpoint.with_name(f"step-{step:06d}"))
        asked.clear()
        assert jobs.fit(config).step == step + 1
        assert asked == [(5 * step, 5)]


@pytest.mark.usefixtures("no_recovery")
def test_after_a_crash_each_step_is_recorded_once(setup):
    settings = {**RUN, "checkpoint__every": 3, "eval__every": 2, "data__eval": 0.2, "train__batch_size": 2}
    unbroken, crashed = (setup(DOCUMENTS, output=name, **settings) for name in ("unbroken", "crashed"))
    jobs.fit(unbroken)
    for step in (2, 5, 7):
        with pytest.raises(ZeroDivisionError):
            jobs.fit(crashed, callbacks=[Crash(step)])
        with open(f"{crashed['output']}/metrics.jsonl", "a") as metrics:
            metrics.write('{"kind": "tra')
    jobs.fit(crashed)
    assert jobs.results(crashed) == jobs.results(unbroken)
    assert jobs.records(crashed, "eval") == jobs.records(unbroken, "eval")


def test_a_finished_run_says_so_and_rewrites_a_missing_export(setup):
    config = setup(DOCUMENTS, **RUN)
    jobs.fit(config)
    before = jobs.records(config)
    shutil.rmtree(f"{config['output']}/model")
    assert jobs.fit(config).finished
    assert jobs.records(config) == before
    assert "This run is finished" in jobs.said(config) and "another output, or a longer train" in jobs.said(config)
    weights = dict(plain.load(f"{config['output']}/model").named_parameters())
    jobs.assert_identical(weights, jobs.stored(config, "model/"))


def test_a_step_that_is_trained_again_is_exported_again(setup):
    config = setup(DOCUMENTS, **RUN, checkpoint__every=4)
    jobs.fit(config)
    shutil.rmtree(f"{config['output']}/checkpoints/step-000008")
    config["optimizer"]["lr"] = 0.1
    jobs.fit(config, accept_changes=True)
    weights = dict(plain.load(f"{config['output']}/model").named_parameters())
    jobs.assert_identical(weights, jobs.stored(config, "model/"))


def test_the_saved_config_resumes_the_run(setup):
    config = setup(DOCUMENTS, **RUN)
    jobs.fit(config, stop_at=3)
    saved = Path(config["output"], "config.yaml")
    assert yaml.safe_load(saved.read_text())["layout"]["micro_batch_tokens"] == "auto"
    assert Trainer(saved).fit().step == 8


def test_a_changed_recipe_is_refused_or_recorded(setup, write):
    config = setup(DOCUMENTS, **RUN)
    jobs.fit(config)
    config["data"]["train"] = write("moved.json", json.dumps(DOCUMENTS))  # the same data
    config["checkpoint"] = {"keep": 7}
    assert jobs.fit(config).finished

    config["optimizer"]["lr"] = 0.5
    config["train"] |= {"length": "3 epochs", "batch_size": 5}
    config["data"]["train"] = write("other.jsonl", DOCUMENTS[::-1])
    with pytest.raises(InputError, match=r"(?s)optimizer.lr: 0.01 -> 0.5.*data.train.*--accept-changes"):
        jobs.fit(config)
    jobs.fit(config, accept_changes=True, stop_at=9)
    assert jobs.fit(config).step == 10
    assert jobs.column(config, "rows")[-3:] == [1, 5, 5]
    (change,) = jobs.records(config, "change")
    assert change["changes"]["train.length"] == ["2 epochs", "3 epochs"]
    assert json.loads(Path(config["output"], "model", "samestep.json").read_text())["step"] == 10


def test_callback_state_is_kept_and_one_ranks_request_holds_for_all(setup):
    config = setup(DOCUMENTS, **RUN)
    jobs.fit(config, 2, [Counter()], stop_at=5)
    assert sorted(os.listdir(f"{config['output']}/checkpoints")) == ["step-000002", "step-000005"]
    counter = Counter()
    jobs.fit(config, 1, [counter])
    assert counter.steps == 8


def test_what_auto_chose_is_used_again_on_the_same_hardware(setup, monkeypatch):
    config = setup(DOCUMENTS, **RUN)
    jobs.fit(config, stop_at=2)
    monkeypatch.setattr("samestep.engine.hardware.memory_bytes", lambda world: 1)
    jobs.fit(config, stop_at=4)
    assert jobs.said(config).count("recompute none") == 2


def test_a_time_limit_saves_and_pauses(setup):
    config = setup(DOCUMENTS, **RUN)
    assert jobs.fit(config, time_limit_s=0).step == 1
    assert os.listdir(f"{config['output']}/checkpoints") == ["step-000001"]


def test_folders_that_are_not_free_are_left_alone(setup, write, monkeypatch):
    config = setup(DOCUMENTS, train__length=1)
    mine = Path(write("run/config.yaml", "mine"))
    with pytest.raises(InputError, match="not from a samestep run"):
        jobs.fit(config)
    assert os.listdir(mine.parent) == ["config.yaml"]
    mine.unlink()

    monkeypatch.setattr("samestep.checkpoint.run_folder._LOCK_WAIT_SECONDS", 0)
    with FileLock(mine.parent / ".lock"), pytest.raises(InputError, match="another job"):
        jobs.fit(config)

    jobs.fit(config)
    shutil.rmtree(mine.parent / "checkpoints")
    with pytest.raises(InputError, match="trained model and no checkpoint"):
        jobs.fit(config)


def test_going_back_to_a_step_happens_once_and_deletes_nothing(setup):
    config = setup(DOCUMENTS, **RUN, checkpoint__every=2, checkpoint__keep=None)
    jobs.fit(config)
    first, weights = jobs.results(config), jobs.stored(config)
    with pytest.raises(InputError, match="no checkpoint of step 3; it has 2, 4, 6, 8"):
        jobs.fit(config | {"resume": {"step": 3}})

    config["resume"] = {"step": 4}
    jobs.fit(config, stop_at=5)
    assert jobs.saved_steps(config) == [2, 4, 5]
    aside = Path(config["output"], "set-aside")
    assert sorted(os.listdir(aside)) == ["checkpoints-step-000006", "checkpoints-step-000008", "metrics.jsonl"]
    assert len((aside / "metrics.jsonl").read_text().splitlines()) == 8
    jobs.fit(config)  # as a scheduler would start it again
    assert jobs.saved_steps(config) == [2, 4, 5, 6, 8]
    assert [record["step"] for record in jobs.records(config, "resume")] == [4]
    assert jobs.results(config) == first
    jobs.assert_identical(jobs.stored(config), weights)


def test_a_run_starts_from_another_and_leaves_it_alone(setup, tmp_path):
    source = setup(DOCUMENTS, output="source", **RUN, checkpoint__every=4, checkpoint__weights_every=3)
    jobs.fit(source)

    def files():
        return {path: path.read_bytes() for path in (tmp_path / "source").rglob("*") if path.is_file()}

    def branch(name, step=4, without=(), **settings):
        start = {"run": source["output"], "step": step, "without": list(without)}
        return setup(DOCUMENTS, output=name, **RUN | settings, checkpoint__every=1, checkpoint__keep=1, resume=start)

    before, whole = files(), branch("whole")
    jobs.fit(whole, stop_at=6)
    jobs.fit(whole)
    assert jobs.results(whole) == jobs.results(source)[4:]
    jobs.assert_identical(jobs.stored(whole), jobs.stored(source))
    with pytest.raises(InputError, match="has checkpoints of its own"):
        jobs.fit(branch("whole", step=8))
    with pytest.raises(InputError, match=r"optimizer.lr: 0.01 -> 0.5"):
        jobs.fit(branch("other", optimizer__lr=0.5))

    with pytest.raises(InputError, match="only the weights of step 3"):
        jobs.fit(branch("weights", step=3))
    weights = branch("weights", step=3, without=["optimizer"])
    jobs.fit(weights, stop_at=4)
    assert jobs.column(weights, "loss") == jobs.column(source, "loss")[3:4]
    assert {int(count) for count in jobs.stored(weights, "optimizer/", "/step").values()} == {1}

    anew = branch("anew", without=["data"], optimizer__lr=0)
    jobs.fit(anew, stop_at=2)
    assert jobs.column(anew, "tokens") == jobs.column(source, "tokens")[:2]
    assert {int(count) for count in jobs.stored(anew, "optimizer/", "/step").values()} == {4 + 2}
    jobs.assert_identical(jobs.stored(anew, "model/"), jobs.stored(source, "model/", step=4))
    assert files() == before
