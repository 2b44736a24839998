"""TensorBoard, Weights & Biases and MLflow, with their real clients and no server."""

import json
import sys
import threading
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.summary.writer import event_file_writer

from samestep import Callback, InputError
from samestep.callbacks.histograms import histograms
from samestep.callbacks.trackers import base
from samestep.callbacks.trackers.base import hyperparameters
from samestep.callbacks.trackers.mlflow import MLflow
from samestep.callbacks.trackers.tensorboard import TensorBoard
from samestep.distributed import World

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 30])


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {"WANDB__SERVICE_WAIT": "600", "WANDB_INIT_TIMEOUT": "600"}  # for a busy machine
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(base, "CLOSING_SECONDS", 600.0)
    # Files of one second are read in the order of this counter as text, where 10 comes before 9.
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(0))


class Crash(Callback):
    def on_log(self, state, record):
        if record["step"] == 3:
            raise ZeroDivisionError


def run_in_two_starts(setup, tracker, **log):
    """The first dies a step after its checkpoint."""
    config = setup(DOCUMENTS, train__length=4, checkpoint__every=2, log__every=1, log__to=tracker, log__note="a try")
    config["log"] |= log
    with pytest.raises(ZeroDivisionError):
        jobs.fit(config, callbacks=[Crash()])
    config["checkpoint"]["every"] = 50
    jobs.fit(config)
    assert "warning" not in jobs.said(config)
    return config, dict(enumerate(jobs.column(config, "loss"), start=1))


@pytest.mark.usefixtures("no_recovery")
def test_tensorboard_has_each_step_once_and_the_hyperparameters(setup):
    config, losses = run_in_two_starts(setup, "tensorboard")
    events = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    assert [(e.step, pytest.approx(e.value)) for e in events.Scalars("train/loss")] == list(losses.items())
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (found["optimizer.lr"].number_value, found["layout.recompute"].string_value) == (0.01, "none")
    assert (found["model_config.model_type"].string_value, found["log.note"].string_value) == ("llama", "a try")
    assert events.Tensors("note/text_summary")[-1].tensor_proto.string_val == [b"a try"]


@pytest.mark.usefixtures("no_recovery")
def test_the_means_between_logs_survive_a_kill_and_another_number_of_processes(setup):
    class Dies(Callback):
        def on_step_start(self, state):
            if state.step == 7:
                raise ZeroDivisionError

    config = setup(DOCUMENTS, train__length=11, checkpoint__every=6, log__every=4, log__to="tensorboard")
    with pytest.raises(ZeroDivisionError):
        jobs.fit(config, callbacks=[Dies()])
    jobs.fit(config, 2)
    events = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    for name in ("loss", "grad_norm"):
        values = jobs.column(config, name)
        expected = [(last, pytest.approx(fmean(values[first:last]))) for first, last in [(0, 4), (4, 8), (8, 11)]]
        assert [(event.step, event.value) for event in events.Scalars(f"train_mean/{name}")] == expected
    assert not {"train_mean/lr", "train_mean/tokens_seen"} & {*events.Tags()["scalars"]}


@pytest.mark.usefixtures("no_recovery")
def test_mlflow_resumes_the_same_run_and_has_each_step_once(setup):
    mlflow = pytest.importorskip("mlflow")
    config, losses = run_in_two_starts(setup, "mlflow")
    client = mlflow.MlflowClient(Path(config["output"], "mlflow").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("samestep").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(metric.step, metric.value) for metric in history] == list(losses.items())
    assert (run.info.status, run.info.run_name, run.data.params["optimizer.lr"]) == ("FINISHED", "run", "0.01")
    assert (run.data.params["checkpoint.every"], run.data.tags["checkpoint.every from step 3"]) == ("2", "50")
    assert (run.data.params["model_config.model_type"], run.data.tags["mlflow.note.content"]) == ("llama", "a try")


def test_mlflow_gets_the_steps_of_a_run_that_goes_back_and_trains_them_differently(setup):
    mlflow = pytest.importorskip("mlflow")
    config = setup(DOCUMENTS, train__length=4, checkpoint__every=1, checkpoint__keep=None, log__every=1)
    config["log"]["to"] = "mlflow"
    jobs.fit(config)
    first = jobs.column(config, "loss")
    config["resume"], config["optimizer"]["lr"] = {"step": 1}, 0.1
    jobs.fit(config, accept_changes=True, stop_at=2)
    jobs.fit(config)
    client = mlflow.MlflowClient(Path(config["output"], "mlflow").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("samestep").experiment_id])
    logged = [metric.value for metric in client.get_metric_history(run.info.run_id, "train/loss")]
    assert logged == first + jobs.column(config, "loss")[1:]


def test_mlflow_keeps_tracking_when_its_experiment_is_deleted_before_or_during_a_run(tmp_path, caplog):
    mlflow = pytest.importorskip("mlflow")
    client = mlflow.MlflowClient(tmp_path.as_uri())
    client.delete_experiment(client.create_experiment("project"))
    tracker = MLflow(tmp_path)
    tracker.load()
    tracker.open(base.TrackedRun("id", "run", "project", 1, {}))
    for step, name in [(1, "project-2"), (2, "project-3")]:
        tracker.write(step, {"train/loss": 1.0}, "")
        experiment = client.get_experiment_by_name(name).experiment_id
        (run,) = client.search_runs([experiment])
        assert [metric.step for metric in client.get_metric_history(run.info.run_id, "train/loss")] == [step]
        assert f"has been deleted, so this run is in {name}" in caplog.text
        client.delete_experiment(experiment)


def wandb_records(file):
    """Its log is LevelDB's: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.usefixtures("no_recovery")
def test_wandb_resumes_the_same_run_and_has_each_step_once(setup, monkeypatch):
    wandb, limits = pytest.importorskip("wandb"), []
    finish = wandb.Run.finish

    def watched(run, **options):
        limits.append(run.settings.finish_timeout)
        finish(run, **options)

    monkeypatch.setattr(wandb.Run, "finish", watched)
    monkeypatch.setattr(sys, "argv", ["train.py", "--token=hunter2"])
    try:
        config, losses = run_in_two_starts(setup, "wandb", histograms_every=3)
    finally:
        wandb.teardown()
    files = sorted(Path(config["output"], "wandb").glob("offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns)
    records = [record for file in files for record in wandb_records(file)]

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    rows = [values(record.history.item) for record in records if record.HasField("history")]
    with_histograms = rows.pop(2)
    assert [(row["step"], row["train/loss"]) for row in rows] == [(step, losses[step]) for step in (1, 2, 3, 4)]
    counts, edges = (with_histograms[f"gradients/model.norm.weight.{part}"] for part in ("values", "bins"))
    width = len(jobs.stored(config)["model/model.norm.weight"])
    assert (with_histograms["step"], sum(counts), len(counts), len(edges)) == (3, width, 64, 65)
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "samestep", "run")
    assert values(first.config.update)["optimizer.lr"] == 0.01
    assert (values(first.config.update)["model_config.hidden_size"], first.notes) == (width, "a try")
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert limits == [540, 540]  # or a server that is down would keep the process from ending
    assert not any(b"hunter2" in file.read_bytes() for file in files)


def test_hyperparameters_have_no_credentials():
    config = {
        "data": {"train": [{"path": "https://me:hunter2@files.invalid/a.jsonl?sig=hunter2", "weight": 2}]},
        "model": {"name": "zip://m::s3://key:hun/ter2@bucket/m.zip", "lora": None, "freeze": ["a", "b"]},
        "optimizer": {"lr": "auto"},
        "hooks": {"end": ["notify", "--token", "hunter2"]},
        "callbacks": {"mine": {"key": "hunter2"}},
    }
    config["model"] |= {"processor": {"token": "hunter2", "pad_token": "_"}, "overrides": {"a": {"api_key": "hunter2"}}}
    found = hyperparameters(config, {"optimizer.lr": 0.1})
    assert "ter2" not in found.pop("model.name")
    assert found == {
        "data.train.0.path": "https://files.invalid/a.jsonl",
        "data.train.0.weight": 2,
        "model.freeze": "a, b",
        "model.processor.pad_token": "_",
        "optimizer.lr": 0.1,
    }


def test_trackers_that_are_missing_fail_or_hang_stop_no_run_and_say_so(setup, monkeypatch):
    answer, write = threading.Event(), TensorBoard.write

    def unsteady(self, step, *arguments):
        if step in (1, 2):
            raise ValueError("refused by https://me:hunter2@board.invalid")
        write(self, step, *arguments)

    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(TensorBoard, "write", unsteady)
    monkeypatch.setattr(MLflow, "load", lambda self: None)
    monkeypatch.setattr(MLflow, "open", lambda self, run: answer.wait() and None)
    monkeypatch.setattr(base, "CLOSING_SECONDS", 0)
    config = setup(DOCUMENTS, train__length=3, log__every=1, log__to=["tensorboard", "wandb", "mlflow"])
    try:
        assert jobs.fit(config).finished
    finally:
        answer.set()
    assert [line for line in jobs.said(config).splitlines() if line.startswith("warning")] == [
        "warning: Training without Weights & Biases: it needs a package: pip install wandb",
        "warning: TensorBoard misses some metrics, but training continues: refused by https://board.invalid",
        "warning: TensorBoard failed 2 times. metrics.jsonl has all the metrics",
        "warning: MLflow does not answer, so it lacks metrics. metrics.jsonl has them all",
    ]
    assert [e.step for e in EventAccumulator(f"{config['output']}/tensorboard").Reload().Scalars("train/loss")] == [3]


def test_mlflow_with_a_store_that_cannot_be_opened_stops_no_run(setup, write, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path(write("a-file", "")).as_uri() + "/below")
    config = setup(DOCUMENTS, train__length=1, log__to="mlflow")
    assert jobs.fit(config).finished and "warning: Training without MLflow: " in jobs.said(config)


@pytest.mark.parametrize(
    ("ranks", "family", "settings"),
    [
        (2, "llama", {"layout__pipeline": 2}),  # two stages have its tied embedding
        jobs.slow(4, "llama", {"layout__pipeline": 2, "layout__tensor": 2}),
        jobs.slow(4, "llama", {"layout__replicate": 2}),
        jobs.slow(2, "mixtral", {"layout__expert": 2}),
        (1, "llama", {"train__precision": "fp16"}),  # whose gradients are scaled
    ],
)
def test_histograms_match_those_of_the_full_tensors_on_any_layout(setup, model_of, ranks, family, settings):
    config = setup(DOCUMENTS, family, log__to="tensorboard", log__histograms_every=1, **jobs.KEEP_GRADIENTS, **settings)
    jobs.fit(config, ranks)
    tensors = {f"weights/{name}": weight.detach() for name, weight in plain.load(model_of(family)).named_parameters()}
    tensors |= {f"gradients/{name}": gradient for name, gradient in jobs.gradients(config).items()}
    events = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    assert set(events.Tags()["histograms"]) == tensors.keys()
    for name, tensor in tensors.items():
        (event,) = events.Histograms(name)
        found, values = event.histogram_value, tensor.flatten()
        assert (event.step, found.num, found.min, found.max) == (1, len(values), values.min(), values.max())
        assert found.sum_squares == pytest.approx(values.double().square().sum().item())
        at_most = (values[:, None] <= torch.tensor(found.bucket_limit)).sum(dim=0)
        assert torch.tensor(found.bucket).cumsum(0).tolist() == at_most.tolist()


def test_bins_of_equal_width_follow_numpys():
    tensors = {"normal": torch.randn(100_000, generator=torch.Generator().manual_seed(0)), "ones": torch.ones(7)}
    for name, histogram in histograms(tensors, World(torch.device("cpu"))).items():
        (counts, edges), expected = histogram.in_bins(64), np.histogram(tensors[name].double().numpy(), 64)
        assert edges == pytest.approx(expected[1]) and counts.sum() == len(tensors[name])
        assert np.abs(counts.cumsum() - expected[0].cumsum()).max() <= 0.002 * len(tensors[name])


def test_histograms_need_tensorboard(setup):
    with pytest.raises(InputError, match="histograms_every needs tensorboard"):
        jobs.fit(setup(DOCUMENTS, log__histograms_every=1))
