import re
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_and_trainer_gets_our_losses():
    script = Path(__file__).parents[1] / "benchmarks" / "run.py"
    words = [sys.executable, script, "--workloads", "pretrain-tiny", "--peers", "trainer"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gap = re.search(r"^\| trainer \| [\d,]+ \| [\d.]+x \|.* (\S+) \|$", done.stdout, re.MULTILINE)
    assert float(gap[1]) < 2e-5
