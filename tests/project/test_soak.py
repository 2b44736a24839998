"""A short run of benchmarks/soak.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.slow
def test_runs_that_are_killed_and_damaged_at_random_match_unbroken_ones():
    done = subprocess.run([sys.executable, SOAK, "--faults", "40"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"^(\d+) faults in", done.stdout, re.MULTILINE)[1]) >= 40
    assert all(kind in done.stdout for kind in ("SIGKILL", "damaged checkpoint", "damaged cache", "damaged logs"))
