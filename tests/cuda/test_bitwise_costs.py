"""What `train.bitwise` adds on CUDA: no wait, no traffic beyond FSDP's, and less than one gradient of memory."""

import re

import pytest

import jobs
from nullgpu import launch, workloads

# Every row is full, so that both runs have the same micro-batches: 8 of 2,048 tokens.
COMMON = {"data.seq_len": 2048, "data.packing": "concat", "train.batch_size": 8, "train.length": 100}
COMMON |= {"layout.micro_batch_tokens": 2048, "layout.compile": False, "layout.recompute": "none"}


def steady_step(folder, shape, ranks, settings):
    """Rank 0's second step, and the number of the model's parameters."""
    config = workloads.config_for(folder, shape, COMMON | settings, median=2048, documents=24)
    step = launch.run(workloads.count_steps, config, 2, ranks=ranks)[0][-1]
    said = jobs.said(config)
    assert "Not using" not in said
    return step, int(re.search(r"([\d,]+) parameters", said)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("shape", "ranks", "layout"),
    [
        ("deep", 1, {}),
        ("deep", 2, {"layout.reshard": True}),
        jobs.slow("deep", 4, {"layout.reshard": True, "layout.replicate": 2}),
        jobs.slow("llama-1b", 2, {"layout.reshard": True}),
    ],
)
def test_a_bitwise_step_costs_no_wait_no_traffic_and_less_than_a_gradient(tmp_path, shape, ranks, layout):
    plain, parameters = steady_step(tmp_path / "plain", shape, ranks, layout)
    bitwise, _ = steady_step(tmp_path / "bitwise", shape, ranks, layout | {"train.bitwise": True})
    print("", plain, bitwise, sep="\n")
    assert bitwise.micro_batches == plain.micro_batches == 8 // ranks
    assert (bitwise.counts.waits, bitwise.counts.pageable_copies, bitwise.counts.compiled_graphs) == (0, 0, 0)
    assert bitwise.counts.nccl_bytes <= plain.counts.nccl_bytes
    assert bitwise.peak_allocated - plain.peak_allocated < 4 * parameters


@pytest.mark.parametrize(
    ("shape", "ranks", "settings"),
    [
        jobs.slow("moe", 2, {"optimizer.kind": "adafactor", "train.cross_check_every": 50}),
        jobs.slow("gemma2", 1, {"optimizer.kind": "muon", "train.weight_dtype": "bf16"}),
        jobs.slow("deep", 4, {"layout.tensor": 2, "model.lora.dropout": 0.1, "optimizer.kind": "adamw8bit"}),
    ],
)
def test_other_bitwise_steps_do_not_wait(tmp_path, shape, ranks, settings):
    step, _ = steady_step(tmp_path, shape, ranks, settings | {"train.bitwise": True})
    assert (step.counts.waits, step.counts.pageable_copies) == (0, 0)


@pytest.mark.slow
def test_a_context_exchange_that_would_compile_is_refused(tmp_path):
    settings = {"train.bitwise": True, "layout.context": 2, "layout.context_exchange": "ring"}
    with pytest.raises(AssertionError, match=r"train\.bitwise does not work with layout\.context_exchange = ring"):
        steady_step(tmp_path, "llama", 2, settings)
