"""On CUDA, a preference pair's prompt runs once, and a steady step neither waits nor compiles."""

import json
from pathlib import Path

import numpy as np
import pytest

from samestep.parallel.prefixes import SharedPrefixes

import jobs
from nullgpu import launch, workloads

PAIRS_PER_STEP, PROMPT_TOKENS = 8, 100
# Of the two blocks of the "llama" shape: the weights of Q and O, of K and V, and of the MLP.
BLOCK_WEIGHTS = 2 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512)


def preferences(folder, settings):
    """Pairs whose answers differ in length, so that no two micro-batches have the same sizes."""
    common = {"objective.kind": "dpo", "train.batch_size": PAIRS_PER_STEP, "train.length": 5}
    config = workloads.config_for(folder, "llama", common | {"layout.micro_batch_tokens": 2048} | settings)
    draw = np.random.default_rng(0)

    def ids(count):
        return draw.integers(5, 250, count).tolist()

    pairs = [
        {"prompt": ids(PROMPT_TOKENS), "chosen": [3, *ids(chosen)], "rejected": [4, *ids(rejected)]}
        for chosen, rejected in draw.integers(1, 200, (5 * PAIRS_PER_STEP, 2))
    ]
    Path(config["data"]["train"]).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return config


def count_unshared_steps(config):
    SharedPrefixes.divide = lambda self, batch: batch
    workloads.count_steps(config)


@pytest.mark.parametrize(
    ("card", "compile", "kernels"),
    [
        ("H100", True, "flash attention, chunked loss, compiled blocks"),
        ("A100", False, "flash attention, chunked loss, lean layers"),
        ("T4", False, "chunked loss, lean layers"),  # in fp16
    ],
    ids=["H100-compiled", "A100", "T4"],
)
def test_each_prompt_runs_once_in_steps_that_neither_wait_nor_compile(tmp_path, card, compile, kernels):
    untimed = {"layout.kernels.attention": "flash"} if compile else {}  # timing them would compile FlexAttention
    config = preferences(tmp_path / "shared", {"layout.compile": compile} | untimed)
    (shared,) = launch.run(workloads.count_steps, config, card=card)
    (unshared,) = launch.run(count_unshared_steps, preferences(tmp_path, {"layout.compile": False}), card=card)
    assert kernels in jobs.said(config)
    assert "Not " not in jobs.said(config)
    for step, full in zip(shared[1:], unshared[1:], strict=True):
        assert (step.counts.waits, step.counts.pageable_copies, step.counts.compiled_graphs) == (0, 0, 0)
        saved_flops = full.counts.flops - step.counts.flops
        assert saved_flops == pytest.approx(6 * BLOCK_WEIGHTS * PAIRS_PER_STEP * PROMPT_TOKENS, rel=1e-3)
