"""A run writes only to a folder that is its own."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from samestep import Callback, InputError, RunError, Trainer
from samestep.checkpoint.run_folder import RunFolder, is_export_of
from samestep.checkpoint.saver import Saver, Target
from samestep.distributed import World

import jobs
import plain

DOCUMENTS = plain.documents([9, 3, 14, 20])


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("removed", ["", ".lock"])
def test_a_job_saves_and_prunes_nothing_once_another_has_claimed_its_folder(tmp_path, removed):
    def save(folder, step):
        target = Target(folder.checkpoints, ["x"], newest=1)
        Saver(World(torch.device("cpu")), 60).start(step, {"x": torch.ones(2)}, {}, {}, [target], background=False)

    first, second = RunFolder(tmp_path / "run"), RunFolder(tmp_path / "run")
    first.claim()
    (first.path / removed).unlink() if removed else shutil.rmtree(first.path)
    second.claim()
    save(second, 1)
    before = files_of(second.path)
    with pytest.raises(RunError, match="taken over by another job"):
        save(first, 2)
    with pytest.raises(RunError, match="taken over by another job"):
        first.checkpoints.prune(None, (), replaced=1)
    first.release()
    assert files_of(second.path) == before
    save(second, 2)
    second.release()


def replace_folder(path):
    """As if another job had started after `rm -r`, and had been given a control file."""
    shutil.rmtree(path)
    successor = RunFolder(path)
    successor.claim()
    successor.tensorboard.mkdir()
    (successor.path / "control.yaml").write_text("stop: true")
    successor.release()


class ReplacesFolder(Callback):
    def __init__(self, path):
        self.path = path

    def on_step_start(self, state):
        if state.step == 2 and os.environ.get("LOCAL_RANK", "0") == "0":
            replace_folder(self.path)


def error_of(config):
    with pytest.raises(RunError) as raised:
        Trainer(config, callbacks=[ReplacesFolder(config["output"])]).fit()
    return str(raised.value)


def test_all_ranks_stop_within_a_step_when_the_folder_is_replaced_and_leave_the_new_one_alone(setup):
    config = setup(DOCUMENTS, train__length=9, log__every=1)
    (message,) = set(jobs.on_ranks(2, error_of, config))
    assert "taken over by another job" in message
    assert {path.name for path in files_of(config["output"])} - {".lock"} == {"run.json", "control.yaml"}


def test_a_folder_that_is_replaced_during_an_evaluation_gets_no_records(setup, write, monkeypatch):
    config = setup(DOCUMENTS, train__length=1, data__eval=write("held.jsonl", DOCUMENTS))
    monkeypatch.setattr(
        "samestep.trainer.evaluation.Evaluator.evaluate", lambda *arguments: replace_folder(config["output"]) or []
    )
    with pytest.raises(RunError, match="taken over by another job"):
        jobs.fit(config)
    assert {path.name for path in files_of(config["output"])} - {".lock"} == {"run.json", "control.yaml"}


def test_an_export_of_another_run_is_not_accepted_because_its_step_is_the_same(setup):
    config = setup(DOCUMENTS, train__length=1)
    other = setup(DOCUMENTS, output="other", train__length=1, optimizer__lr=1)
    jobs.fit(config)
    jobs.fit(other)
    folder = RunFolder(config["output"])
    assert is_export_of(folder.model, folder.checkpoint())
    Trainer(other).export(folder.model)
    assert not is_export_of(folder.model, folder.checkpoint())
    jobs.fit(config)
    jobs.assert_identical(dict(plain.load(folder.model).named_parameters()), jobs.stored(config, "model/"))


def test_a_damaged_run_json_is_written_again_if_a_checkpoint_shows_whose_folder_it_is(setup):
    config = setup(DOCUMENTS, train__length=3)
    jobs.fit(config, stop_at=1)
    marker = Path(config["output"], "run.json")
    marker.write_text("")
    assert jobs.fit(config).finished and jobs.column(config, "step") == [1, 2, 3]
    assert json.loads(marker.read_text()) == {"format": 1} and "run.json was damaged" in jobs.said(config)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"run.json": ""}, None),
        ({"run.json": "", "config.yaml": "a: 1"}, "run.json is empty and there is no checkpoint"),
        ({"run.json": '{"name": "theirs"}'}, "run.json is not from a samestep run"),
        ({"checkpoints/step-000001/model.pt": ""}, "checkpoints is not from a samestep run"),
        ({"run.json": '{"format": 2}'}, "has format 2"),
    ],
)
def test_without_a_checkpoint_a_folder_is_claimed_only_if_nothing_would_be_overwritten(tmp_path, write, files, message):
    for name, content in files.items():
        write(name, content)
    folder, before = RunFolder(tmp_path), files_of(tmp_path)
    if message is None:
        folder.claim()
        folder.release()
        assert json.loads((tmp_path / "run.json").read_text()) == {"format": 1}
    else:
        with pytest.raises(InputError, match=message):
            folder.claim()
        assert files_of(tmp_path) == before
