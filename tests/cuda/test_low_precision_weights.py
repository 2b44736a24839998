"""The memory of 4-bit bases and of weights in bf16 alone, by CUDA's caching allocator. `-s` prints the figures."""

import ctypes
import re

import pytest
import torch

from samestep.config import load_config
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.report import Plan

import jobs
from nullgpu import launch, workloads

QLORA = {"model.lora.rank": 16, "model.quantize": "nf4"}
BF16_ALONE = {"train.weight_dtype": "bf16", "optimizer.kind": "adamw8bit"}
UNCOMPILED = {"layout.compile": False}
LONG = {"data.seq_len": 65536, "train.batch_size": 1, "layout.recompute": "full", "layout.swap_activations": True}


def config_of(folder, shape, settings):
    """Every row is full, and the run is long enough to be compiled."""
    common = {"data.seq_len": 2048, "data.packing": "concat", "train.batch_size": 2, "train.length": 1_000_000}
    settings = common | {"layout.kernels.attention": "flash"} | settings
    return workloads.config_for(folder, shape, settings, median=settings["data.seq_len"], documents=12)


def _steps_within(gib, config):
    """On a card whose other memory is taken. CUDA's context comes out of the `gib`."""
    if gib:  # outside the caching allocator, so that its statistics are the run's alone
        others = ctypes.c_size_t(torch.cuda.get_device_properties(0).total_memory - gib * GIB)
        assert ctypes.CDLL("libcuda.so.1").cudaMalloc(ctypes.byref(ctypes.c_void_p()), others) == 0
    return workloads.count_steps(config, 2)


def peak_gib(config, card, ranks=1, gib=None, waits=0):
    """Also checks that the second step is steady."""
    steps = [steps[-1] for steps in launch.run(_steps_within, gib, config, card=card, ranks=ranks)]
    step, said = max(steps, key=lambda step: step.peak_allocated), jobs.said(config)
    print("", *re.findall("(?:Layout|Memory|Base): .*", said), step, sep="\n")
    print(f"allocated {step.peak_allocated / GIB:.2f} GiB, reserved {step.peak_reserved / GIB:.2f} GiB")
    assert not re.search("not to fit|Out of memory|Not using|Not compiling", said)
    assert step.counts.compiled_graphs == 0
    assert step.counts.waits <= waits and step.counts.pageable_copies == 0
    return step.peak_allocated / GIB


def _planned_gib(config, card):
    return Plan.of(load_config(config), Cluster.named(card, 1)).candidates[0].memory.total / GIB


@pytest.mark.parametrize("compiled", [False, jobs.slow(True)])
def test_qlora_of_8b_fits_8_gib(tmp_path, compiled):
    assert peak_gib(config_of(tmp_path, "llama-8b", QLORA | {"layout.compile": compiled}), "4090", gib=8) < 7.4


@pytest.mark.parametrize("compiled", [False, jobs.slow(True)])
def test_qlora_of_8b_fits_24_gib_at_65536_tokens(tmp_path, compiled):
    assert peak_gib(config_of(tmp_path, "llama-8b", QLORA | LONG | {"layout.compile": compiled}), "4090") < 23


def test_without_settings_65536_tokens_fit_after_a_retry(tmp_path):
    config = config_of(tmp_path, "llama-8b", QLORA | UNCOMPILED | {"data.seq_len": 65536, "train.batch_size": 1})
    ((_, step),) = launch.run(workloads.count_steps, config, 2, card="4090")
    assert jobs.said(config).count("taking the step again with swap_activations true") == 1
    assert step.counts.waits == 0


@pytest.mark.parametrize(
    ("shape", "settings", "card", "name"),
    [jobs.slow("llama-8b", BF16_ALONE, "H100", "h100"), ("llama-8b", QLORA, "4090", "rtx-4090")],
)
def test_8b_fits_one_card_as_planned(tmp_path, shape, settings, card, name):
    config = config_of(tmp_path, shape, settings | UNCOMPILED | {"train.batch_size": 8})
    (planned,) = launch.run(_planned_gib, config, name, card=card)
    print(f"\nplanned {planned:.2f} GiB")
    assert peak_gib(config, card) == pytest.approx(planned, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "settings", "ranks"),
    [
        ("llama", QLORA | UNCOMPILED, 2),
        ("llama", BF16_ALONE | UNCOMPILED, 2),
        jobs.slow("moe", QLORA, 1),
        jobs.slow("llama", QLORA, 2),
    ],
)
def test_steady_steps_neither_wait_nor_recompile(tmp_path, shape, settings, ranks):
    peak_gib(config_of(tmp_path, shape, settings | {"data.packing": "none", "data.seq_len": 512}), "H100", ranks)


@pytest.mark.slow
def test_qlora_of_70b_fits_four_24_gib_cards(tmp_path):
    """The allocator has reserved nearly the entire card, and a step waits for the device 8 times."""
    config = config_of(tmp_path, "llama-70b", QLORA | UNCOMPILED | {"train.batch_size": 4})
    assert peak_gib(config, "4090", ranks=4, waits=8) < 20
