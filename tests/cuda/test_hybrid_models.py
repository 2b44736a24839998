"""On CUDA, a hybrid model runs packed, and a steady step neither waits nor compiles."""

import pytest

import jobs
from nullgpu import launch, workloads

COMPILED = {"layout.compile": True, "layout.kernels.attention": "flash", "layout.kernels.cuda_graphs": True}


@pytest.mark.parametrize(
    ("shape", "card", "ranks", "settings", "packages"),
    [
        ("qwen3.5", "4090", 1, {"model.lora": {"rank": 8}}, "causal-conv1d flash-linear-attention"),
        ("nemotron_h", "A100", 2, {}, "causal-conv1d mamba-ssm"),
        ("lfm2", "T4", 1, {}, "causal-conv1d"),
        ("qwen3.5", "H100", 1, COMPILED, "causal-conv1d flash-linear-attention"),
    ],
    ids=["qwen3.5-lora", "nemotron_h-sharded", "lfm2-fp16", "qwen3.5-compiled"],
)
def test_steady_steps_neither_wait_nor_compile(tmp_path, shape, card, ranks, settings, packages):
    common = {"train.length": 5, "train.batch_size": 4, "layout.compile": False, "layout.micro_batch_tokens": 2048}
    config = workloads.config_for(tmp_path, shape, common | settings, documents=100)
    of_ranks = launch.run(workloads.count_steps, config, card=card, ranks=ranks)
    log, is_compiled = jobs.said(config), settings == COMPILED
    assert "Kernels: no padding" in log and f"pip install {packages}\n" in log
    assert ("compiled blocks" in log) == ("Not using layout.kernels.cuda_graphs" in log) == is_compiled
    assert log.count("Not ") == is_compiled
    for step in (step for steps in of_ranks for step in steps[1:]):
        assert step.counts.flops > 0
        assert (step.counts.waits, step.counts.pageable_copies, step.counts.compiled_graphs) == (0, 0, 0)
