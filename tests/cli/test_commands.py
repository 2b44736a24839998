"""The command line, in real processes."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

import jobs
import plain

ROOT = Path(__file__).parents[2]
DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9])


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["train", "--help"], 0),
        (["train", "optimizer.lrr=1"], 2),
        (["eval", "none.yaml"], 2),
        (["data"], 2),
    ],
)
def test_help_and_bad_configs_never_import_torch(words, status):
    done = jobs.command(*words, status=status, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "samestep.config" in imported
    assert not imported & {"torch", "transformers", "numpy"}
    assert "Traceback" not in done.stderr


def test_data_prints_examples_or_counts_and_nothing_else(write):
    settings = [f"data.train={write('a.jsonl', DOCUMENTS)}", "data.seq_len=45", "data.overlong=drop"]
    kept = [document for document in DOCUMENTS if len(document["input_ids"]) <= 45]
    assert [json.loads(line) for line in jobs.forked_command("data", *settings, "--dump").stdout.splitlines()] == kept
    targets = sum(weight > 0 for document in kept for weight in document["weights"])
    counts = {"records": 7, "examples": 6, "tokens": 98, "target_tokens": targets, "cut": 0, "dropped": 1}
    assert json.loads(jobs.forked_command("data", *settings, "--json").stdout) == counts
    shown = " ".join(jobs.forked_command("data", *settings, "train.length=3 epochs").stdout.split())
    for part in ("dropped 1", "tokens per row 16.3", "epochs in the run 3.00", "up to 32 2 ####", "«"):
        assert part in shown


def test_train_pause_resume_evaluate_and_export(setup, write, tmp_path):
    held_out = write("held.jsonl", DOCUMENTS[:3])
    config = setup(DOCUMENTS, train__batch_size=2, data__eval=held_out, optimizer__eps=1e-4)
    unbroken = config | {"output": str(tmp_path / "unbroken")}
    jobs.fit(unbroken)
    file = write("config.yaml", yaml.dump(config))

    assert "Paused at step 2 of 4" in jobs.command("train", file, "--nproc", 2, "--stop-at", 2).stderr
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=localhost",
        "--nproc-per-node=2",
    ]
    subprocess.run([*torchrun, "-m", "samestep", "train", file, "layout.replicate=2"], check=True, capture_output=True)
    assert jobs.column(config, "loss") == pytest.approx(jobs.column(unbroken, "loss"), rel=2e-5)

    (record,) = map(json.loads, jobs.forked_command("eval", file).stdout.splitlines())
    assert (record["step"], record["loss"]) == (4, pytest.approx(jobs.column(config, "loss", "eval")[0], rel=2e-5))
    jobs.forked_command("export", config["output"], "--to", tmp_path / "early", "--step", 2, "--dtype", "bf16")
    assert {t.dtype for t in load_file(tmp_path / "early" / "model.safetensors").values()} == {torch.bfloat16}
    assert (
        "it has 2, 4"
        in jobs.forked_command("export", config["output"], "--to", tmp_path / "no", "--step", 3, status=2).stderr
    )


def test_bad_input_on_several_processes_is_one_message(setup, write):
    file = write("config.yaml", yaml.dump(setup([*DOCUMENTS, {"input_ids": 7}])))
    (line,) = jobs.command("train", file, "--nproc", 2, status=2).stderr.splitlines()
    assert "run.jsonl, line 8: input_ids should be a list" in line


def test_a_job_survives_a_signal_and_a_kill(setup, write, tmp_path):
    config = setup(DOCUMENTS, train__batch_size=2, train__length=10**6, checkpoint__every=2)
    words = [sys.executable, "-m", "samestep", "train", write("config.yaml", yaml.dump(config)), "--nproc", "2"]
    metrics = tmp_path / "run" / "metrics.jsonl"

    def interrupt(number, at_step):
        job = subprocess.Popen(words, stderr=subprocess.DEVNULL)
        try:
            while not metrics.exists() or metrics.read_text().count("\n") < at_step:
                assert job.poll() is None
                time.sleep(0.02)
            ranks = psutil.Process(job.pid).children()
            job.send_signal(number)
            status = job.wait(120)
        finally:
            job.kill()
        _, left = psutil.wait_procs(ranks, timeout=10)
        assert len(ranks) == 2 and all(rank.status() == psutil.STATUS_ZOMBIE for rank in left)
        return status, metrics.read_text().count("\n")

    status, steps = interrupt(signal.SIGTERM, 3)
    assert status == 143
    assert (tmp_path / "run" / "checkpoints" / f"step-{steps:06d}").is_dir()
    _, steps = interrupt(signal.SIGKILL, steps + 4)

    unbroken = config | {"output": str(tmp_path / "unbroken")}
    for each in (config, unbroken):
        jobs.fit(each, 2, stop_at=steps + 2)
    assert jobs.column(config, "loss") == jobs.column(unbroken, "loss")
    jobs.assert_identical(jobs.stored(config), jobs.stored(unbroken))


@pytest.mark.slow
def test_the_demo_shows_a_bar_learns_and_samples(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/demo/write_text.py", tmp_path / "text.jsonl"], check=True)
    settings = [f"output={tmp_path}/run", f"data.train={tmp_path}/text.jsonl", "train.length=30", "layout.device=cpu"]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "HF_HUB_OFFLINE": "1"}
    words = [sys.executable, "-m", "samestep", "train", ROOT / "examples/demo/demo.yaml", *settings]
    with subprocess.Popen(words, stderr=terminal, env=environment) as job, open(screen, "rb", buffering=0) as stream:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux ends a terminal
            while more := stream.read(4096):
                shown += more
    assert job.returncode == 0
    assert all(part.encode() in shown for part in ("━", "30/30", "tokens/s", "left", "eval: loss"))
    losses = jobs.column({"output": tmp_path / "run"}, "loss")
    assert losses[-1] < 0.7 * losses[0]
    sample = jobs.command("generate", tmp_path / "run", "The ", "--max-new-tokens", 20, env=environment).stdout
    assert sample.startswith("The ") and len(sample) > 10
