"""What is committed, installed afresh and used far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOADS = "from transformers import pipeline; pipeline('text-generation', 'runs/first/model')('Hello', max_new_tokens=2)"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_new_environment_fine_tunes(way, smollm, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    clone, programs, work = tmp_path / "clone", tmp_path / "venv" / "bin", tmp_path / "work"
    work.mkdir()

    def run(*words, status=0):
        done = subprocess.run([*map(str, words)], cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    run("git", "clone", ROOT, clone)
    run(sys.executable, "-m", "venv", programs.parent)
    wanted = f"samestep[report] @ git+file://localhost{clone}"  # older pips want a host
    if way == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (wanted,) = tmp_path.glob("samestep-*.whl")
        packed = set(zipfile.ZipFile(wanted).namelist())
        assert set(run("git", "-C", clone / "src", "ls-files").split()) <= packed
        assert any(name.endswith("/LICENSE") for name in packed)
    run(programs / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wanted)
    shutil.copy(clone / "examples" / "chats.jsonl", work)
    shutil.rmtree(clone)

    samestep = programs / "samestep"
    assert "unknown" not in run(samestep, "--version")
    run(samestep, "init")
    run(samestep, "train", "config.yaml", "train.length=3", "train.batch_size=2", "eval.at_start=true")
    records = map(json.loads, (work / "runs" / "first" / "metrics.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if record["kind"] == "eval"]
    assert losses[-1] < losses[0]
    assert f"base_model: {smollm}" in (work / "runs" / "first" / "model" / "README.md").read_text()
    run(programs / "python", "-c", LOADS)
    if way == "wheel":  # which came without the extra
        assert "pip install plotly" in run(samestep, "report", "runs/first", status=2)
    else:
        run(samestep, "report", "runs/first")
        assert "Plotly.newPlot" in (work / "report.html").read_text()
    for large in (programs.parent, work):
        shutil.rmtree(large)
