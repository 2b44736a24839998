"""What a run shows on a terminal, in a log and in a notebook."""

import io
import logging
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from samestep import Callback, console
from samestep.callbacks import bars
from samestep.callbacks.base import State
from samestep.checkpoint.run_folder import RunFolder
from samestep.config.load import load_config
from samestep.trainer import summary

import building
import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 30])


class Screen(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        return re.split(r"[\r\n]", re.sub(r"\x1b\[[?\d;]*\w", "", self.getvalue()))


def on_a_terminal(monkeypatch):
    screen = Screen()
    terminal = Console(file=screen, width=80, markup=False, highlight=False, _environ={"TERM": "xterm"})
    monkeypatch.setattr(sys, "stderr", screen)
    for module in (console, bars):
        monkeypatch.setattr(module, "terminal", terminal)
    return screen


def test_a_terminal_gets_one_bar_and_lines_that_fit(setup, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    config, screen = setup(DOCUMENTS, train__length=3, log__peak_tflops=1), on_a_terminal(monkeypatch)
    jobs.fit(config)
    lines = screen.lines()
    assert any(re.fullmatch(r"3/3 ━+ loss \S+  \S+ tokens/s  MFU \d+%  0:00:00 left", line) for line in lines)
    assert [line for line in lines if len(line) > 80 and config["output"] not in line] == []
    assert not any(line.startswith("step ") for line in lines) and "step 3/3  loss" in jobs.said(config)
    assert f"  samestep report {config['output']} --to report.html" in lines


def test_under_slurm_even_a_terminal_gets_plain_lines(setup, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    config, screen = setup(DOCUMENTS, train__length=3), on_a_terminal(monkeypatch)
    jobs.fit(config)
    assert screen.getvalue() == jobs.said(config) and "step 3/3  loss" in screen.getvalue()


def test_a_notebook_gets_one_bar_that_is_replaced_in_place(setup, monkeypatch, capsys):
    shown, updates = [], []

    def display(forms, raw, display_id):
        shown.append(forms)
        return SimpleNamespace(update=lambda forms, raw: updates.append(forms))

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    jobs.fit(setup(DOCUMENTS, train__length=3))
    (bar,) = (forms for forms in shown if "<progress" in forms["text/html"])  # the other display has the curves
    assert '<progress value="0" max="3"' in bar["text/html"]
    updates = [forms for forms in updates if "<progress" in forms["text/html"]]
    assert '<progress value="3" max="3"' in updates[-1]["text/html"] and "3/3  loss" in updates[-1]["text/plain"]
    assert "step 3/3" not in capsys.readouterr().err


def test_the_startup_summary_lists_each_auto_as_an_override_that_gives_the_same_run(setup):
    config = setup(DOCUMENTS, optimizer__kind="sgd", optimizer__lr="auto", train__precision="auto")
    config["data"] = {"train": config["data"]["train"]}
    jobs.fit(config)
    words = shlex.split(re.search("^Auto: (.*)", jobs.said(config), re.MULTILINE)[1])
    layout = ["shard=1", "micro_batch_tokens=2048", "recompute=none", "reshard=false", "compile=false"]
    assert set(words) == {
        *("data.seq_len=2048", "data.packing=none", "train.length=1 epoch", "train.precision=fp32"),
        *("optimizer.lr=2e-05", "optimizer.momentum=0.0"),
        *(f"layout.{each}" for each in (*layout, "kernels.attention=per_document", "kernels.layers=lean")),
    }
    again = load_config(config, [*words, f"output={config['output']}-again"]).model_dump(mode="json")
    jobs.fit(again)
    assert "Auto:" not in jobs.said(again) and jobs.results(again) == jobs.results(config)


@pytest.mark.parametrize(("tokenizer", "prompts"), [("bytes", ['"Hello"']), (None, [])])
def test_the_final_summary_suggests_only_a_prompt_that_the_model_accepts(setup, capsys, tokenizer, prompts):
    modality = building.modality_of(setup(DOCUMENTS, model__tokenizer=tokenizer, model__init="random"))
    modality.prepare(training=True)
    with console.messages():
        summary.finished(modality, State(), RunFolder("run"))
    assert re.findall("samestep generate run (.*)", capsys.readouterr().err) == prompts


@pytest.fixture
def library_output(monkeypatch):
    """What the libraries' own handlers show."""
    stream = io.StringIO()
    for name, variable in (("transformers", "TRANSFORMERS_VERBOSITY"), ("huggingface_hub", "HF_HUB_VERBOSITY")):
        monkeypatch.delenv(variable, raising=False)
        monkeypatch.setattr(logging.getLogger(name), "handlers", [logging.StreamHandler(stream)])
    return stream


def warn(text, library="transformers"):
    logging.getLogger(library).handle(logging.makeLogRecord({"name": library, "levelno": logging.WARNING, "msg": text}))


def test_without_a_log_no_warning_is_lost_and_the_hubs_waits_show_at_once(library_output, capsys):
    with console.messages():
        warn("some advice")
        warn("some advice")
        warn("Rate limited. Waiting 300s", "huggingface_hub")
        assert library_output.getvalue() == "Rate limited. Waiting 300s\n"
    assert capsys.readouterr().err == "transformers: some advice\n"


def test_a_librarys_warnings_go_to_the_log_and_the_console_says_so(setup, library_output, capsys):
    class Noisy(Callback):
        def on_start(self, state):
            warn("some advice")

    config = setup(DOCUMENTS, train__length=1)
    jobs.fit(config, callbacks=[Noisy()])
    warn("afterwards")
    assert library_output.getvalue() == "afterwards\n" and "transformers: some advice" in jobs.said(config)
    shown = capsys.readouterr().err
    assert "some advice" not in shown and shown.count("Warnings from transformers are in train.log") == 1


@pytest.mark.slow
def test_a_script_prints_nothing_but_the_runs_own_lines(setup):
    config = setup(DOCUMENTS, "lfm2", train__length=1, model__lora={"rank": 2}, log__to="tensorboard")
    script = f"import samestep; samestep.Trainer({config}).fit()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    ours = [line for line in jobs.said(config).splitlines() if not line.startswith("transformers")]
    shown = [line for line in done.stderr.splitlines() if line != "Warnings from transformers are in train.log"]
    assert (done.stdout, shown) == ("", ours)
