"""How `make gpu-check` runs its parts and reports them, with small programs in their place."""

import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

CARD = {"description": "A card", "gpu": True, "rehearsal": False}
HANGS = """
import subprocess, sys, time
ignore = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
print("child", subprocess.Popen([sys.executable, "-S", "-c", ignore]).pid)
time.sleep(600)
"""
WRITES_A_TABLE = (
    "import os; print('A card\\n\\n## sft-1b\\n\\n| a | b |', file=open(os.environ['TMPDIR'] + '/table.md', 'w'))"
)


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command, and returns its exit status and its report."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu_check

    programs = {"fails": "print('the cause'); exit(3)", "hangs": HANGS, "table": WRITES_A_TABLE}
    parts = {name: SimpleNamespace(words=lambda _, code=code: ["-S", "-c", code]) for name, code in programs.items()}
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check, "_GRACE_S", 1)

    def run(*words, machine=CARD, **patches):
        for name, value in {"describe_machine": lambda: machine, **patches}.items():
            monkeypatch.setattr(gpu_check, name, value)
        try:
            gpu_check.main([*words, "--out", str(tmp_path)])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, (tmp_path / "report.md").read_text() if (tmp_path / "report.md").exists() else None

    return run


def test_the_parts_go_on_after_a_failure_and_share_one_report(check):
    status, report = check("fails", "table")
    assert status == 1 and "| hangs | not run |" in report
    assert "## fails: FAILED\n\nA card\n\n    the cause\n" in report
    assert report.endswith("## table: passed\n\nA card\n\n| a | b |\n")
    status, report = check("table")
    assert status == 0 and "## fails: FAILED" in report and report.count("## table") == 1


def test_a_part_that_outlasts_its_limit_is_ended_with_its_children(check):
    status, report = check("hangs", "table", PART_LIMIT_S=3)
    assert status == 1 and "## hangs: OUT OF TIME" in report and "## table: passed" in report
    child = int(report.partition("child ")[2].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_no_part_starts_once_the_time_is_spent(check, capsys):
    status, report = check("table", "fails", "--minutes", "0.5")
    assert status == 1 and report.count("not run") == 3
    assert "No time is left for: table fails" in capsys.readouterr().out


def test_a_rehearsal_has_no_times_and_does_not_mix_with_results_from_a_card(check, tmp_path):
    _, report = check("table", machine=CARD | {"rehearsal": True})
    assert "This is a rehearsal" in report and "| table | passed |" in report
    assert json.loads((tmp_path / "results.json").read_text())["parts"]["table"]["seconds"] is None
    assert check("table") == (f"{tmp_path} has the results of a rehearsal; choose another folder.", report)


def test_it_does_not_start_without_a_gpu_or_a_package(check):
    assert check(machine={"description": "A CPU", "gpu": False}) == ("torch finds no CUDA device (A CPU).", None)
    from gpu_check import distributions

    message, _ = check(distributions=lambda: [each for each in distributions() if each.name != "pydantic"])
    assert message.endswith("lacks packages that the check needs: pydantic>=2.9,<3")
