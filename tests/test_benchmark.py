import json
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


def test_the_cpu_workload_is_the_documented_one(smollm, shared_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import workloads

    file = tmp_path / "data.jsonl"
    workloads.write_data(workloads.WORKLOADS["sft-cpu"], shared_data / "messages_multiturn.jsonl", file)
    documents = [json.loads(line) for line in file.read_text().splitlines()]
    assert (len(documents), sum(len(document["labels"]) for document in documents)) == (48, 13853)
