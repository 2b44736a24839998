"""What can be counted of the GPU's kernels: launches, loads, memory and compilations."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import fresh_cache, run_and_get_code

import samestep
from samestep.kernels.cross_entropy import LogitRule, chunked_cross_entropy

from nullgpu import counters, launch, workloads

EAGER = {"train.length": 100, "layout.compile": False}
COMPILED = EAGER | {"layout.compile": True, "layout.kernels.attention": "flash"}


def test_triton_kernels_give_the_right_values_in_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("interpreted.py"),
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def _loss_kernels():
    hidden, weight = (torch.empty(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (2048, 128256))
    targets, weights = torch.zeros(2048, device="cuda", dtype=torch.int64), torch.ones(2048, device="cuda")
    with fresh_cache():
        arguments = hidden.requires_grad_(), weight, None, targets, weights, LogitRule()
        _, (code,) = run_and_get_code(chunked_cross_entropy, *arguments, compiled=True)
        return code, [file.read_text() for file in Path(os.environ["TRITON_CACHE_DIR"]).rglob("triton_red*.ptx")]


def test_the_compiled_loss_reads_the_logits_twice_with_vector_loads():
    ((code, assemblies),) = launch.run(_loss_kernels)
    assert "online_softmax" in code
    assert len(re.findall(r"tl\.load\(.*(r0_\d+|x\d+).*\)\.to\(tl\.float32\)", code)) <= 3  # and once for the target
    assert code.count("for r0_offset in") == 2
    assert assemblies and all(re.search(r"ld\.global\S*\.v[24]\.b32", ptx) for ptx in assemblies)


def test_attention_on_a_t4_does_not_launch_for_each_document(tmp_path):
    launches = []
    for median in (16, 256):
        config = workloads.config_for(
            tmp_path / str(median), "llama", EAGER, median=median, documents=200_000 // median
        )
        launches.append(launch.run(workloads.count_steps, config, card="T4")[0][-1].counts.launches)
    assert launches[0] < 1.5 * launches[1]


@pytest.mark.parametrize("exchange", ["ring", "gather"])
def test_context_parallel_attention_over_32k_tokens_holds_no_scores(tmp_path, exchange):
    settings = {"data.seq_len": 32768, "train.batch_size": 1, "layout.context": 2, "layout.context_exchange": exchange}
    config = workloads.config_for(tmp_path, "llama", EAGER | settings, median=10**7, documents=8)
    for steps in launch.run(workloads.count_steps, config, ranks=2):
        assert steps[-1].peak_allocated < 16384 * 16384 * 4 * 2  # one rank's scores against one rank's keys, in bf16


def test_a_compiled_mixture_of_experts_takes_any_number_of_tokens(tmp_path):
    """Inductor's sort has another kernel from 32,767 values on, which is 16,384 tokens with two experts each."""
    settings = {
        "train.batch_size": 16,
        "layout.micro_batch_tokens": 32768,
        "data.packing": "none",
        "data.seq_len": 8192,
    }
    config = workloads.config_for(tmp_path, "moe", COMPILED | settings, median=600)
    (steps,) = launch.run(workloads.count_steps, config, 12, card="A100")
    assert {step.counts.compiled_graphs for step in steps} == {0}
    assert {step.tokens < 16384 for step in steps if step.micro_batches == 1} == {True, False}


class _Tracing(samestep.Callback):
    def __init__(self, path):
        self._tracing = counters.traced(path)

    def on_step_start(self, state):
        if state.step == 2:
            self._tracing.__enter__()
        if state.step == 3:
            self._tracing.__exit__(None, None, None)
            launch.finish(None)


def _trace_a_step(config, path):
    samestep.Trainer(config, callbacks=[_Tracing(path)]).fit()


def test_compiled_lora_has_one_a_product_for_q_k_and_v(tmp_path):
    config = workloads.config_for(tmp_path, "llama", COMPILED | {"model.lora": {"rank": 8}})
    launch.run(_trace_a_step, config, tmp_path / "trace")
    products = re.findall(r"^matmul (\d+) 16384 256 ", (tmp_path / "trace").read_text(), re.MULTILINE)
    widths = Counter(map(int, products))
    assert (widths[3 * 8], widths[2 * 8]) == (2, 2)  # Q, K and V, and gate and up, in each of the two blocks


def test_cuda_graphs_replay_without_a_wait_when_every_micro_batch_has_one_size(tmp_path):
    config = workloads.config_for(tmp_path, "llama", COMPILED | {"layout.kernels.cuda_graphs": True})
    (steps,) = launch.run(workloads.count_steps, config, 8)
    log = Path(config["output"], "train.log").read_text()
    assert "CUDA graphs" in log and "Not using" not in log
    assert [(step.counts.waits, step.counts.compiled_graphs) for step in steps[3:]] == [(0, 0)] * 5
