"""A short rehearsal of `make gpu-check`. benchmarks/README.md describes the full check."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_rehearsal_says_that_it_is_one_and_shows_counts_in_place_of_speed(tmp_path):
    """Of the contestants, it takes the two with Liger, which compile no blocks."""
    words = ["smoke", "pretrain-135m", "--contestants", "samestep-liger", "trainer-liger", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu_check.py", *words],
        env=os.environ | {"NULLGPU": "H100", "NULLGPU_COUNT": "1"}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert "This is a rehearsal" in report and "tokens/s" not in report
    assert "| smoke | passed |" in report and "1 passed" in report and "| tests | not run |" in report
    assert re.search(r"samestep-liger ran with: .*liger layers", report)

    # Three products for each weight, in the one layer and in the output layer, for 16 rows of 4,096 tokens.
    tflop = 6 * 16 * 4096 * 576 * (2 * 576 + 2 * 192 + 3 * 1536 + 49152) / 1e12
    for name in ("samestep-liger", "trainer-liger"):
        cells = re.search(rf"^\| {name} \|(.*)\|$", report, re.MULTILINE)[1].split("|")
        assert abs(float(cells[3]) - tflop) < 0.1
