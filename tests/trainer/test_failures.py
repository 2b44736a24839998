"""Kills, signals and hangs, in real processes."""

import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from samestep import Callback, Trainer
from samestep.callbacks import stopping, watchdog
from samestep.callbacks.base import Requests, State
from samestep.checkpoint.store import CheckpointStore
from samestep.cli import launch
from samestep.config.schema import Timeout
from samestep.distributed import World
from samestep.engine.engine import Engine
from samestep.errors import Interrupted

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9])
RUN = {"train__batch_size": 2, "train__length": 8, "checkpoint__every": 2}


def die_before_publishing(config):
    publish = CheckpointStore.publish
    CheckpointStore.publish = lambda store, step, files: (
        publish(store, step, files) if step < 4 else os.kill(os.getpid(), 9)
    )
    Trainer(config).fit()


def test_a_kill_during_a_save_loses_only_that_save(setup):
    config, unbroken = (setup(DOCUMENTS, output=name, **RUN, checkpoint__keep=1) for name in ("run", "unbroken"))
    with jobs.Job(1, die_before_publishing, config) as job:
        assert job.statuses() == [-9]
    assert sorted(os.listdir(f"{config['output']}/checkpoints")) == [".step-000004.partial", "step-000002"]
    jobs.fit(config), jobs.fit(unbroken)
    assert os.listdir(f"{config['output']}/checkpoints") == ["step-000008"]
    assert jobs.column(config, "loss") == jobs.column(unbroken, "loss")


@pytest.mark.parametrize(("number", "rank"), [(signal.SIGUSR1, 1), (signal.SIGINT, 0)])
def test_a_signal_to_one_rank_saves_and_ends_all(setup, write, number, rank):
    config = setup(DOCUMENTS, train__length=10**6)
    with jobs.Job(2, jobs.command_line, "train", write("config.yaml", yaml.dump(config))) as job:
        job.until(lambda: jobs.last_step(config) >= 2)
        os.kill(job.ranks[rank].pid, number)
        assert job.statuses() == [128 + number] * 2
    assert jobs.saved_steps(config) == [jobs.last_step(config)]


def train_with_endless_saves(file):
    CheckpointStore.begin = lambda store, step: time.sleep(600)
    jobs.command_line("train", file)


def test_a_second_ctrl_c_waits_for_no_save(setup, write):
    config = setup(DOCUMENTS, **RUN)
    with jobs.Job(1, train_with_endless_saves, write("config.yaml", yaml.dump(config))) as job:
        job.until(lambda: jobs.last_step(config) >= 3)
        os.kill(job.ranks[0].pid, signal.SIGINT)
        job.until(lambda: "Press Ctrl-C again" in job.said())
        os.kill(job.ranks[0].pid, signal.SIGINT)
        assert job.statuses() == [130]


def fit_with_a_signal_in_evaluation(config, at_call):
    evaluate, calls = Engine.evaluate, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == at_call and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return evaluate(*arguments)

    Engine.evaluate = signalled
    with pytest.raises(Interrupted, match="SIGTERM: saved"):
        Trainer(config).fit()


def test_a_signal_interrupts_an_evaluation_which_is_rerun_on_resume(setup, write):
    sets = [write("a.jsonl", DOCUMENTS[:2]), write("b.jsonl", DOCUMENTS[2:])]
    settings = {**RUN, "data__eval": sets, "eval": {"every": 4, "best": {"low": {}}}, "checkpoint__keep": 1}
    config, unbroken = (setup(DOCUMENTS, output=name, **settings) for name in ("run", "unbroken"))
    jobs.on_ranks(2, fit_with_a_signal_in_evaluation, config, 1)
    assert jobs.saved_steps(config) == [4] and jobs.records(config, "eval") == []
    jobs.on_ranks(2, fit_with_a_signal_in_evaluation, config, 3)  # the last one
    assert jobs.saved_steps(config) == [4, 8] and not Path(config["output"], "model").exists()
    state, reference = jobs.fit(config, 2), jobs.fit(unbroken, 2)
    assert state == reference == jobs.fit(config)
    assert "nothing left to train" in jobs.said(config)
    assert jobs.records(config, "eval") == jobs.records(unbroken, "eval")


class Trouble(Callback):
    """Rank 1 stops at step 3, while the others wait for it in a group that has a long timeout of its own."""

    def __init__(self, how):
        self.how = how

    def on_start(self, state):
        self.group = dist.new_group()
        time.sleep(1.2 * (self.how == "stuck"))  # longer than a step may take

    def on_step_end(self, state, requests):
        if state.step == 3 and dist.get_rank() == 1:
            {"stuck": read_from_a_dead_disk, "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP)}[self.how]()
        elif state.step == 3:
            dist.recv(torch.zeros(1), 1, self.group)


def read_from_a_dead_disk():
    time.sleep(600)


def fit_into_trouble(config, how):
    watchdog._TICK_SECONDS, watchdog._ANSWER_SECONDS = 0.1, 3.0
    Trainer(config, callbacks=[Trouble(how)]).fit()


@pytest.mark.parametrize("how", ["stuck", "frozen"])
def test_a_hang_report_names_the_rank_and_its_location(setup, tmp_path, monkeypatch, how):
    config = setup(DOCUMENTS, **RUN | {"checkpoint__background": False}, timeout__step_s=1)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "error.json"))
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    with jobs.Job(2, fit_into_trouble, config, how) as job:
        job.ranks[0].join(120)
        assert job.ranks[0].exitcode == 1, job.said()
        assert how == "frozen" or job.statuses() == [1, 1]
        headline, culprit, waiting = job.said().partition("error: ")[2].splitlines()[:3]
    assert "the job hangs" in headline and "timeout.step_s" in headline and culprit in jobs.said(config)
    assert "rank 0 (on " in waiting and "waiting for other ranks after step 3" in waiting
    assert culprit in json.loads((tmp_path / "error.json").read_text())["message"]["message"]
    reports = Path(config["output"], "hangs")
    if how == "frozen":
        assert "rank 1 does not answer" in culprit
    else:
        assert "rank 1 (on " in culprit and "stuck after step 3, in read_from_a_dead_disk" in culprit
        assert "time.sleep(600)" in (reports / "rank-1.txt").read_text()
    assert b"all_reduce" in (reports / "gloo" / "trace_0").read_bytes()
    assert jobs.saved_steps(config) == [2]


def test_a_new_stage_has_the_long_limit_again():
    dog, limits = watchdog.Watchdog(World(torch.device("cpu")), Timeout(start_s=100, step_s=1)), []
    dog.on_start(State())
    for step in range(1, 7):
        dog.before_step(step)
        limits.append(dog._limit())
        dog.on_step_end(State(step=step, stage=int(step >= 3)), Requests())
    assert limits == [100, 100, 1, 100, 100, 1]


def launch_ranks_whose_last_save_fails():
    def run(*words):
        signal.raise_signal(signal.SIGTERM)
        ended = {1: -signal.SIGTERM, 0: 1}  # rank 1 is ended by the launcher while it lets rank 0 speak
        raise ChildFailedError("", {rank: ProcessFailure(rank, 0, code, "") for rank, code in ended.items()})

    rank = Mock()
    with (
        patch("torch.distributed.launcher.api.elastic_launch", return_value=run),
        patch("psutil.Process.children", return_value=[rank]),
    ):
        status = launch._launch(2, None)
    sys.exit(status if rank.send_signal.called else 0)


def test_a_save_that_fails_after_a_signal_is_not_reported_as_saved():
    with jobs.Job(1, launch_ranks_whose_last_save_fails) as job:
        assert (job.statuses(), "Traceback" in job.said()) == ([1], False), job.said()


def launch_with_the_signals_of_windows():
    for name in ("SIGUSR1", "SIGKILL"):
        delattr(signal, name)
    importlib.reload(stopping)

    def press_ctrl_c_twice(*words):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    rank = Mock(send_signal=Mock(side_effect=ValueError), kill=lambda: os.write(2, b"killed"))
    with (
        patch("torch.distributed.launcher.api.elastic_launch", return_value=press_ctrl_c_twice),
        patch("psutil.Process.children", return_value=[rank]),
    ):
        launch._launch(2, None)


def test_the_launcher_works_without_the_signals_that_windows_lacks():
    with jobs.Job(1, launch_with_the_signals_of_windows) as job:
        assert (job.statuses(), job.said()) == ([130], "killed")


def test_ranks_that_lose_another_say_so_and_end(setup, write):
    config = setup(DOCUMENTS, train__length=10**6, checkpoint__every=1)
    with jobs.Job(2, jobs.command_line, "train", write("config.yaml", yaml.dump(config))) as job:
        job.until(lambda: jobs.last_step(config) >= 2)
        job.ranks[1].kill()
        assert job.statuses() == [1, -9]
        assert "lost another rank" in job.said() and "Traceback" not in job.said()
