"""The lowest versions that pyproject.toml allows are installed, and a test of each package's use passes with them."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Liger runs on a GPU only, and `dev` has no floors.
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys() - {
    "dev",
    "liger",
}
FILES = [
    *("config/test_config.py", "config/test_config_limits.py", "data/test_containers.py", "data/test_record_limits.py"),
    *("models/test_hub.py", "storage/test_remote_files.py", "modalities/test_audio_clips.py"),
]
# Words in the names of single tests, by file.
SELECTED = {
    "cli/test_commands.py": "help_and_bad_configs or train_pause_resume",
    "models/test_lora.py": "kept_trainable or at_a_url_samples",
    "callbacks/test_trackers.py": "tensorboard_has_each_step or resumes_the_same_run",
    "report/test_report.py": "reads_a_released_run",
    "modalities/test_images.py": "frozen_tower or turned_upright",
    "modalities/test_speech.py": "error_rates_go_as_far",
    "optim/test_update_rules.py": "8_bit_adamw_is_torchaos",
}


@pytest.mark.slow
def test_the_lowest_allowed_versions_work(tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}

    def run(*command):
        done = subprocess.run(
            [*map(str, command)],
            cwd=ROOT,
            env=environment | {"PYTHONPATH": str(ROOT / "src")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    uv = sys.executable, "-m", "uv"
    install = *uv, "pip", "install", "--python", python, "--only-binary", ":all:"
    run(*uv, "venv", "--python", sys.executable, python.parents[1])
    run(*install, "--resolution", "lowest-direct", "-r", "pyproject.toml", *(f"--extra={name}" for name in EXTRAS))
    run(*install, "pytest")
    wanted = " or ".join([*(Path(file).name for file in FILES), *SELECTED.values()])
    run(python, "-m", "pytest", "--tb=short", "-k", wanted, *(f"tests/{file}" for file in (*FILES, *SELECTED)))
