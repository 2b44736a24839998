"""Callbacks, evaluations, the control file and hook programs."""

import json
import math
import os
import signal
import sys
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from samestep import Callback, RunError

import families
import jobs
import plain

DOCUMENTS = plain.documents([9, 3, 14, 20, 5, 7])
# Training on one token only makes any other text less likely, so the first evaluation is the best.
ONE_TOKEN = [{"input_ids": [5] * 12}] * 2


class Writes(Callback):
    """A control file, during the given steps."""

    def __init__(self, config, texts):
        self.file, self.texts = Path(config["output"], "control.yaml"), texts

    def on_step_start(self, state):
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if is_first and (text := self.texts.get(state.step + 1)):
            self.file.write_text(text)


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_start(self, state):
        if state.step + 1 == self.step:
            raise ZeroDivisionError


def test_hooks_come_in_order_with_the_state_of_their_moment(setup, write):
    calls, states, norms = [], {}, []

    def hook(name):
        def note(self, state, *arguments):
            calls.append(f"{name[3:]} {state.step}")
            states[calls[-1]] = json.loads(json.dumps(state.to_dict()))
            if name == "on_before_update":
                norms.append(torch.cat([each.flatten() for each in arguments[0].values()]).double().norm().item())

        return note

    names = "start epoch_start step_start before_update step_end epoch_end evaluate save error end"
    Notes = type("Notes", (Callback,), {f"on_{name}": hook(f"on_{name}") for name in names.split()})
    config = setup(DOCUMENTS, data__eval=write("held.jsonl", DOCUMENTS[:1]), train__batch_size=3, train__length=3)
    config |= {"eval": {"at_start": True}, "checkpoint": {"every": 2, "background": False}}
    with pytest.raises(ZeroDivisionError):
        jobs.fit(config, callbacks=[Notes(), Crash(3)])
    jobs.fit(config, callbacks=[Notes()])
    assert ", ".join(calls) == (
        "start 0, evaluate 0, epoch_start 0, step_start 0, before_update 0, step_end 1, step_start 1, before_update 1, "
        "step_end 2, epoch_end 2, save 2, epoch_start 2, step_start 2, error 2, end 2, "
        "start 2, epoch_start 2, step_start 2, before_update 2, step_end 3, evaluate 3, save 3, end 3"
    )
    losses = jobs.column(config, "loss")
    assert norms == pytest.approx(jobs.column(config, "grad_norm"), rel=1e-5)
    assert jobs.column(config, "loss", "eval")[0] == pytest.approx(
        plain.step(config["model"]["name"], DOCUMENTS[:1])[0]
    )
    keys = "micro_step epoch epoch_step evaluations checkpoints end_of_epoch last_step finished epoch_loss"
    found = [[states[moment][key] for key in keys.split()] for moment in ("epoch_end 2", "end 3")]
    assert found == [
        [2, 1, 0, 1, 0, True, False, False, pytest.approx(fmean(losses[:2]))],
        [3, 1, 1, 2, 2, False, True, True, losses[2]],
    ]
    assert states["save 2"]["run_id"] == states["end 3"]["run_id"]


class Adds(Callback):
    def add_metrics(self, state, record):
        rank = torch.distributed.get_rank()
        return {"share": (1 + 4 * rank, 2 + 5 * rank), "rank": rank}

    def on_evaluate(self, state, records, requests):
        requests.finish = state.step == 2 and torch.distributed.get_rank() == 1


def test_added_metrics_are_summed_over_ranks_and_one_rank_can_finish_or_steer_the_run(setup, write):
    config = setup(DOCUMENTS, data__eval=write("held.jsonl", DOCUMENTS[:2]), train__length=9, schedule__kind="constant")
    config["eval"] = {"every": 1, "train_rows": 6, "best": {"most": {"metric": "share", "mode": "max"}}}
    state = jobs.fit(config, 2, callbacks=[Adds(), Writes(config, {1: "optimizer.lr: 0"})])
    assert (state.step, state.finished, state.best["most"]["value"]) == (2, True, 6 / 9)
    assert (jobs.column(config, "share"), jobs.column(config, "rank")) == ([6 / 9] * 2, [0.5] * 2)
    jobs.assert_identical(jobs.stored(config, "model/", step=1), jobs.stored(config, "model/", step=2))
    held, seen = jobs.records(config, "eval")[-2:]
    model = plain.load(Path(config["output"], "model"))
    expected = [plain.loss_of(model, documents)[0].item() for documents in (DOCUMENTS[:2], DOCUMENTS)]
    assert [held["loss"], seen["loss"]] == pytest.approx(expected, rel=1e-5)
    assert held["gap"] == held["loss"] - seen["loss"]
    assert jobs.fit(config).step == 2


def test_transformers_early_stopping_ends_the_run_across_a_resume(setup, write):
    class Watches(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_save = state.global_step == 1

        def on_train_end(self, args, state, control, **parts):
            seen.append(state)

    seen = []
    config = setup(ONE_TOKEN, data__eval=write("held.jsonl", DOCUMENTS), train__length=50, eval__every=2)
    for stop_at in (5, None, None):
        state = jobs.fit(config, callbacks=[EarlyStoppingCallback(3), Watches], stop_at=stop_at)
    losses = jobs.column(config, "loss", "eval")
    assert (state.step, state.finished, jobs.saved_steps(config)) == (8, True, [1, 5, 8])
    assert (seen[-1].global_step, seen[-1].max_steps, seen[-1].epoch, seen[-1].best_metric) == (8, 50, 8, losses[0])
    assert [entry["eval_loss"] for entry in seen[-1].log_history if "eval_loss" in entry] == losses
    assert Path(config["output"], "model", "config.json").exists()


@pytest.mark.parametrize("axis", [None, "shard", "tensor", "context", "pipeline"])
def test_samples_are_transformers_greedy_ones_on_every_layout(setup, tmp_path, axis):
    prompts, model = ["Once", "a", "To be or not"], families.make("llama")
    model.resize_token_embeddings(258, mean_resizing=False)
    model.save_pretrained(tmp_path / "wide")
    config = setup(DOCUMENTS, train__length=1, model={"name": str(tmp_path / "wide"), "tokenizer": "bytes"})
    config["eval"], config["layout"] = (
        {"prompts": prompts, "sample_tokens": 6},
        {"device": "cpu", axis or "shard": 1 + bool(axis)},
    )
    jobs.fit(config, 1 + bool(axis))
    model, expected = plain.load(Path(config["output"], "model")), []
    for prompt in prompts:
        ids = torch.tensor([[256, *prompt.encode()]])
        new = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
        expected.append(bytes(each for each in new if each < 256).decode(errors="replace"))
    assert jobs.column(config, "text", "sample") == expected and any(expected)


def test_the_control_file_changes_the_run_and_a_bad_one_does_not(setup):
    config = setup(DOCUMENTS, train__length=4, schedule__kind="linear", checkpoint__keep=None)
    config["optimizer"] = {"kind": "sgd", "lr": 0.1, "weight_decay": 0}
    texts = {
        1: "optimizer: {lr: 0.2, clip: 0.01}\ntrain.length: 10\nsave: true",
        2: "checkpoint.every: 2",
        3: "optimizer.lr: -1\nstop: true",
        4: "train.length: 2",
        5: "optimizer.lrr: [",
        6: "seed: 3",
        7: "stop: true",
    }
    state = jobs.fit(config, callbacks=[Writes(config, texts)])
    assert (state.step, state.total_steps, jobs.saved_steps(config)) == (7, 10, [1, 2, 4, 6, 7])
    assert jobs.column(config, "step", "control") == [1, 2, 7]
    for words in ("greater than or equal to 0", "2 steps, and 4 are done", "not YAML", "seed is not a key"):
        assert words in jobs.said(config)
    assert [path.name for path in Path(config["output"]).glob("control*.yaml")] == ["control.refused.yaml"]
    before, after = (jobs.stored(config, "model/", step=step) for step in (1, 2))
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before]).norm().item()
    assert moved == pytest.approx(0.18 * 0.01, rel=1e-3)
    assert jobs.fit(config).step == 10
    assert jobs.column(config, "lr") == pytest.approx([0.1, *(0.2 * (1 - done / 10) for done in range(1, 10))])


@pytest.mark.usefixtures("no_recovery")
def test_a_ramp_restarts_patience_and_a_live_change_resume_bit_for_bit(setup, write):
    def config(output):
        return setup(
            ONE_TOKEN * 5 + [{"input_ids": [5, 6] * 4}], output=output, data__eval=write("held.jsonl", DOCUMENTS),
            train={"batch_size": 4, "batch_ramp": {"length": 6}, "length": 9}, schedule={"restart_every": 4},
            eval={"every": 3, "best": {"low": {"patience": 4, "threshold": 9}}},
            checkpoint={"every": 4, "background": False},
        )  # fmt: skip

    whole, broken, texts = (
        config("whole"),
        config("broken"),
        {6: "{optimizer.lr: 0.02, train.length: 20, evaluate: true}"},
    )
    state = jobs.fit(whole, callbacks=[Writes(whole, texts)])
    assert (state.step, state.stopped_early) == (15, True)
    assert jobs.column(whole, "rows")[:4] == [1, 1, 2, 2]
    assert jobs.column(whole, "lr")[8:10] == pytest.approx([0.02, 0.01 * (1 + math.cos(math.pi / 4))])
    # The first crash loses the step of the change, and nobody writes the file again.
    for callbacks in ([Writes(broken, texts), Crash(8)], [Crash(11)]):
        with pytest.raises(ZeroDivisionError):
            jobs.fit(broken, callbacks=callbacks)
    assert jobs.fit(broken) == state
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))
    for kind, name in [("train", "loss"), ("train", "lr"), ("eval", "loss"), ("control", "changes")]:
        assert jobs.column(broken, name, kind) == jobs.column(whole, name, kind)


def test_hook_programs_get_whole_checkpoints_and_their_failures_stop_nothing(setup):
    script = (
        "import os, sys; e = {k[9:]: v for k, v in os.environ.items()};"
        "print(e['EVENT'], e['STEP'], e['EPOCH'], e['RUN_ID'], os.path.exists(e['CHECKPOINT'] + '/state.json'),"
        "os.path.exists(e.get('MODEL', '') + '/config.json'), sys.argv[1]); sys.exit(e['EVENT'] == 'epoch')"
    )
    command = [sys.executable, "-S", "-c", script, "$HOME;*"]
    config = setup(DOCUMENTS, train__batch_size=3, train__length=3, checkpoint={"every": 1, "keep": 1})
    config["hooks"] = {"checkpoint": command, "epoch": command, "end": command}
    state = jobs.fit(config)
    jobs.fit(config)
    lines = [line for line in Path(config["output"], "hooks.log").read_text().splitlines() if line[:2] != "=="]
    events = ["checkpoint 1 0", "checkpoint 2 1", "epoch 2 1", "checkpoint 3 1", "end 3 1"]
    assert lines == [f"{event} {state.run_id} True {event[:3] == 'end'} $HOME;*" for event in events]
    assert "hooks.epoch of step 2 failed: it ended with status 1" in jobs.said(config)

    config = setup(DOCUMENTS, output="other", hooks={"checkpoint": "./absent", "end": "sleep 60", "timeout_s": 0.1})
    assert jobs.fit(config).finished
    assert "No such file" in jobs.said(config) and "it was ended after 0.1 s" in jobs.said(config)


def test_all_ranks_stay_for_the_end_hook_which_a_signal_ends_and_the_next_start_repeats(setup, write, tmp_path):
    script = f"cd {tmp_path}; test -e pid && exec echo repeated; sleep 600 & echo $! > new; mv new pid; wait"
    config = setup(DOCUMENTS, train__length=1, hooks={"end": ["sh", "-c", script]})
    with jobs.Job(2, jobs.command_line, "train", write("config.json", json.dumps(config))) as job:
        job.until(lambda: (tmp_path / "pid").exists() and "Waiting for the hooks" in job.said())
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
        try:
            job.ranks[1].join(1)  # Slurm's --wait and torchrun start a timer when the first rank exits.
            assert job.ranks[1].is_alive()
            os.kill(job.ranks[0].pid, signal.SIGTERM)
            assert job.statuses() == [-signal.SIGTERM, 1]
            assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE
        finally:
            if sleeper.is_running():
                sleeper.kill()
    for _ in range(2):
        jobs.fit(config)
    assert Path(config["output"], "hooks.log").read_text().splitlines().count("repeated") == 1


def test_a_signal_in_the_last_step_leaves_the_end_hook_to_the_next_start(setup, tmp_path):
    class Signal(Callback):
        def on_step_end(self, state, requests):
            signal.raise_signal(signal.SIGUSR1)

    config = setup(DOCUMENTS, train__length=1, hooks={"end": ["touch", str(tmp_path / "ran")]})
    with pytest.raises(RunError) as raised:
        jobs.fit(config, callbacks=[Signal()])
    assert raised.value.status == 128 + signal.SIGUSR1 and not (tmp_path / "ran").exists()
    assert jobs.fit(config).finished and (tmp_path / "ran").exists()


def test_no_control_file_ends_the_run(setup):
    config = setup(DOCUMENTS, train__length=6, schedule__decay="6 rows")
    texts = ["save: !!bool x", "train.length: 1e30", "train.length: 1e30 tokens", "a: " + "[" * 5000, "evaluate: true"]
    assert jobs.fit(config, callbacks=[Writes(config, dict(enumerate(texts, 1)))]).step == 6
    assert jobs.said(config).count("is refused") >= 4 and not any(jobs.column(config, "changes", "control"))


@pytest.mark.parametrize(("lr", "expected"), [(0.1, [0.1, 0.5]), (0.2, [0.2, 0.2])])
@pytest.mark.usefixtures("no_recovery")
def test_a_start_without_a_checkpoint_is_steered_again_only_under_the_same_recipe(setup, lr, expected):
    config = setup(DOCUMENTS, train__length=2, schedule__kind="constant", optimizer__lr=0.1)
    with pytest.raises(ZeroDivisionError):
        jobs.fit(config, callbacks=[Writes(config, {1: "optimizer.lr: 0.5"}), Crash(2)])
    config["optimizer"]["lr"] = lr
    jobs.fit(config)
    assert jobs.column(config, "lr") == expected
    assert ("is not repeated: optimizer.lr = 0.5 (step 1)" in jobs.said(config)) == (lr == 0.2)
