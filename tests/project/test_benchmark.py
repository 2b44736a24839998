import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from accelerate.state import AcceleratorState
from torch.utils._python_dispatch import TorchDispatchMode

from preferences import text_model

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.slow
def test_the_benchmark_runs_and_trainer_gets_our_losses(tmp_path):
    words = [sys.executable, BENCHMARKS / "run.py", "--workloads", "pretrain-tiny", "--in-turns", "--out", tmp_path]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    row = r"^\| trainer \| [\d,]+ \| [\d.]+x \|.* (\S+) \| (\S+) \|$"
    gaps = re.search(row, (tmp_path / "table.md").read_text(), re.MULTILINE)
    assert float(gaps[1]) < 2e-5 and float(gaps[2]) < 2e-5
    assert "trainer" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_ratios_are_of_median_steps_and_count_only_if_the_results_agree():
    from report import Result, Standings

    def standings(**theirs):
        ours = Result(1, [30, 1, 1, 9], [3.0] * 4, [2.0] * 4)
        peer = Result(8, [20, 2, 3, 4], **{"losses": [3.0] * 4, "grad_norms": [2.0] * 4, **theirs})
        results = {"samestep": ours, "trainer": peer, "trl": Result(1, failure="needs trl")}
        return Standings("sft-cpu", results, [600, 600, 300, 600])

    assert standings().speeds == {"samestep": 300, "trainer": 150} and standings().sound
    assert "- met: samestep at 2.0x trainer: 2.00x\n- MISSED: a first step" in standings().markdown()
    for other in ({"losses": [3, 3, 3.01, 3]}, {"losses": [3, float("nan"), 3, 3]}, {"grad_norms": [2.1] * 4}):
        assert not standings(**other).sound
    assert not standings(failure="out of memory").sound


def test_an_unfinished_table_has_no_verdicts_and_says_why_a_contestant_failed():
    from report import NOT_RUN, CountTable, Result, Standings

    results = {"samestep": Result(1, failure=NOT_RUN), "trl": Result(1, failure="failed", error="KeyError: 'a'")}
    for table in (Standings("lora-8b-32k", results, [600, 600]), CountTable("lora-8b-32k", results, [600, 600])):
        text = table.markdown()
        assert "| samestep | not run |" in text and "- trl failed: KeyError: 'a'" in text
        assert "MISSED" not in text and not table.sound


def test_each_peer_counts_at_its_fastest_setting():
    from report import Result, Standings

    seconds = {"samestep-compiled": 1, "samestep": 2, "trainer": 5, "trainer-unpadded": 2.5, "trl": 4}
    results = {name: Result(1, [9, each], [3.0] * 2, [2.0] * 2) for name, each in seconds.items()}
    text = Standings("sft-cpu-bf16", results, [600, 600]).markdown()
    assert "- samestep-compiled against each peer's best setting: 2.50x trainer-unpadded, 4.00x trl\n" in text
    assert "- samestep against each peer's best setting: 1.25x trainer-unpadded, 2.00x trl\n" in text
    assert "- MISSED: samestep-compiled at 3.0x trainer-unpadded: 2.50x\n" in text


@pytest.mark.parametrize("name", ["trainer", "trl"])
def test_in_bf16_the_peers_multiply_in_bf16_and_update_fp32_weights(name, tmp_path, monkeypatch):
    import contestants
    import workloads

    workload = workloads.WORKLOADS["sft-tiny-bf16"]
    workloads.write_data(workload, None, tmp_path / "data.jsonl")
    entry = contestants.Entry(workload, workloads.write_model(workload, tmp_path), tmp_path, tmp_path / "run", rows=1)
    products, updated = set(), set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                products.add(arguments[1].dtype)
            if function.overloadpacket is torch.ops.aten._fused_adamw_:
                updated.update(weight.dtype for weight in arguments[0])
            return function(*arguments, **options or {})

    watch = SimpleNamespace(step_ended=lambda: None, logged=lambda *values: sys.exit())
    monkeypatch.setattr(os, "environ", os.environ.copy())  # accelerate keeps its precision there
    with Dtypes(), pytest.raises(SystemExit):
        contestants.CONTESTANTS[name].run(entry, watch)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert (products, updated) == ({torch.bfloat16}, {torch.float32})


def test_a_step_is_split_into_parts_that_add_up(capsys):
    import breakdown

    breakdown.main(["--workload", "lora-tiny", "--limit-seconds", "0.01"])
    said = capsys.readouterr().out
    parts = {name: float(ms.replace(",", "")) for name, ms in re.findall(r"^\| ([a-z ]+) \| ([\d.,]+) ", said, re.M)}
    assert tuple(parts) == breakdown.PARTS and all(parts.values())
    assert sum(parts.values()) == pytest.approx(1000 * float(re.search(r"step 3: (\S+) s", said)[1]), abs=1)


@pytest.mark.slow
def test_the_bitwise_benchmark_gives_a_verdict():
    script = Path(__file__).parents[2] / "benchmarks" / "bitwise.py"
    command = [sys.executable, script, "--workload", "sft-tiny", "--processes", "1"]
    *_, row, _, verdict = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert row.startswith("| 1 |") and "a cost of at most 10%" in verdict


def test_the_cpu_workload_is_the_documented_one(smollm, shared_data, tmp_path):
    import workloads

    file = tmp_path / "data.jsonl"
    workloads.write_data(workloads.WORKLOADS["sft-cpu"], shared_data / "messages_multiturn.jsonl", file)
    documents = [json.loads(line) for line in file.read_text().splitlines()]
    assert (len(documents), sum(len(document["labels"]) for document in documents)) == (48, 13853)


@pytest.mark.slow
def test_the_generation_benchmark_gives_a_verdict(tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"question": "What is 2 + 2?"}\n{"question": "Why?"}\n')
    script = Path(__file__).parents[2] / "benchmarks" / "generation.py"
    sizes = ["--samples", "2", "--max-new-tokens", "3", "--batch-sizes", "4"]
    command = [sys.executable, script, tmp_path / "questions.jsonl", *sizes]
    *rows, _, verdict = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[2:]
    assert [row.split("|")[4].strip() for row in rows] == ["12", "12"] and "x the best speed" in verdict


@pytest.mark.slow
def test_a_step_of_dpo_is_timed_with_its_reference_on_both_sides(tmp_path, shared_data):
    words = [shared_data, "--model", text_model(tmp_path)[0], "--workloads", "dpo", "--steps", "2"]
    command = [sys.executable, BENCHMARKS / "post_training.py", *words, "--contestants", "samestep", "trl-2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^\| \S+ \| ([\d.]+) \| ([\d.]+) \|.* (\S+) \| \S+ \|$", done.stdout, re.MULTILINE)
    assert [(float(step) > float(ahead) > 0, loss) for step, ahead, loss in rows] == [(True, "0.6931")] * 2
    assert "x the speed of trl-2" in done.stdout
