"""Predicted memory against CUDA's caching allocator, and what `auto` chooses with it. `-s` prints the numbers."""

import json
import os
import re

import pytest
import torch

from samestep.config import load_config, schema
from samestep.engine import hardware
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.report import Plan

import jobs
import media_models
from nullgpu import launch, workloads

FULL_ROWS = {"data.seq_len": 4096, "data.packing": "concat", "train.batch_size": 16}
CHATS = {"data.seq_len": 4096, "data.packing": "none", "train.batch_size": 64}
LORA, UNCOMPILED = {"model.lora.rank": 16}, {"layout.compile": False}
# A compiled run times the attention kernels, which on the null GPU is a toss-up. FlexAttention needs more memory.
FLASH = {"layout.kernels.attention": "flash"}
#: The model's shape, and the settings. The first four are the benchmark's.
WORKLOADS = {
    "pretrain-1b": ("llama-1b", FULL_ROWS | FLASH),
    "pretrain-135m": ("smollm-135m", FULL_ROWS | FLASH),
    "sft-1b": ("llama-1b", CHATS | FLASH),
    "lora-8b": ("llama-8b", CHATS | LORA | FLASH),
    "pretrain-0.5b": ("qwen-0.5b", FULL_ROWS | {"data.seq_len": 2048, "layout.kernels.attention": "efficient"}),
    "pretrain-8b": ("llama-8b", FULL_ROWS | FLASH),
}
IN_THE_PLAN = {"H100": "h100", "4090": "rtx-4090", "T4": "t4"}


def config_of(folder, workload, settings=None):
    """The config of a run that is long enough to be compiled."""
    shape, own = WORKLOADS[workload]
    chats = own["data.packing"] == "none"
    settings = own | {"train.length": 100_000} | (settings or {})
    return workloads.config_for(folder, shape, settings, median=300 if chats else 600, chats=chats)


def _planned_gib(config, card, ranks):
    if ranks > 1:  # a run does not search over the axes unless it is asked to
        config = config | {"layout": config.get("layout", {}) | {"shard": ranks}}
    best = Plan.of(load_config(config), Cluster.named(IN_THE_PLAN[card], ranks)).candidates[0]
    assert best.traced
    return best.memory.total / GIB


class Run:
    """A few steps, on the rank that allocated the most, with the run's start-up log."""

    def __init__(self, config, card="H100", ranks=1):
        steps = 4 if config["data"]["packing"] == "none" else 2  # chats do not fill every micro-batch
        by_rank = launch.run(workloads.count_steps, config, steps, card=card, ranks=ranks)
        self.step = max((each[-1] for each in by_rank), key=lambda step: step.peak_allocated)
        self.allocated, self.reserved = self.step.peak_allocated / GIB, self.step.peak_reserved / GIB
        self.said = jobs.said(config)
        self.layout = re.search(r"Layout: (.*)", self.said)[1]
        figures = re.search(r"predicted peak of ([\d.]+) GiB, of ([\d.]+) GiB", self.said).groups()
        self.predicted, self.usable = map(float, figures)
        print(
            f"\n{ranks} x {card}: {self.layout}\n  predicted {self.predicted:.2f}, allocated {self.allocated:.2f}, "
            f"reserved {self.reserved:.2f} GiB; a step sends {self.step.counts.nccl_bytes / 1e9:.1f} GB "
            f"and has {self.step.counts.flops / 1e12:.0f} TFLOP"
        )


def run_as_predicted(config, card, ranks=1):
    run = Run(config, card, ranks)
    (planned,) = launch.run(_planned_gib, config, card, ranks, card=card)
    print(f"  planned {planned:.2f} GiB")
    assert run.predicted == pytest.approx(run.allocated, rel=0.05)
    assert planned == pytest.approx(run.allocated, rel=0.05)
    assert run.allocated <= run.usable
    assert not re.search("not to fit|Out of memory", run.said)
    return run


@pytest.mark.parametrize(
    ("workload", "card", "compiled", "tokens"),
    [
        ("pretrain-1b", "H100", True, 16384),
        ("sft-1b", "H100", True, 16384),
        jobs.slow("pretrain-135m", "H100", True, 16384),
        jobs.slow("lora-8b", "H100", True, 8192),
        ("lora-8b", "H100", False, 8192),
        jobs.slow("pretrain-0.5b", "T4", True, 2048),
        ("pretrain-0.5b", "T4", False, 2048),
    ],
)
def test_a_run_that_fits_is_predicted_and_not_checkpointed(tmp_path, workload, card, compiled, tokens):
    run = run_as_predicted(config_of(tmp_path, workload, {} if compiled else UNCOMPILED), card)
    assert f"micro_batch_tokens {tokens}, recompute none, reshard false, compile {str(compiled).lower()}" in run.layout
    assert run.reserved < 1.1 * run.allocated


def test_a_small_card_checkpoints_only_the_blocks_that_it_must(tmp_path):
    run = run_as_predicted(config_of(tmp_path, "lora-8b"), "4090")
    assert "recompute selective, reshard false, compile true" in run.layout
    assert run.allocated > 0.95 * run.usable


def test_slow_links_trade_traffic_for_recomputation(tmp_path):
    """Without checkpointing this run needs two micro-batches, and sends its weights and gradients for each."""
    settings = UNCOMPILED | {"train.batch_size": 4}
    chosen = run_as_predicted(config_of(tmp_path / "auto", "pretrain-1b", settings), "4090", ranks=2)
    without = Run(config_of(tmp_path / "none", "pretrain-1b", settings | {"layout.recompute": "none"}), "4090", 2)
    assert "recompute selective" in chosen.layout
    card = Cluster.named("rtx-4090", 2).device
    saved_s = (without.step.counts.nccl_bytes - chosen.step.counts.nccl_bytes) / (card.link_gb_per_s * 1e9)
    added_s = (chosen.step.counts.flops - without.step.counts.flops) / (card.half_tflops * 1e12)
    assert saved_s > added_s > 0


@pytest.mark.slow
def test_8b_on_eight_cards_takes_a_step_in_one_micro_batch(tmp_path):
    """Uncompiled, because each of the eight processes would compile the block."""
    chosen = run_as_predicted(config_of(tmp_path / "auto", "pretrain-8b", UNCOMPILED), "H100", ranks=8)
    smaller = UNCOMPILED | {"layout.micro_batch_tokens": 4096}
    halved = Run(config_of(tmp_path / "halved", "pretrain-8b", smaller), "H100", 8)
    assert (chosen.step.micro_batches, halved.step.micro_batches) == (1, 2)
    assert chosen.step.counts.flops == pytest.approx(halved.step.counts.flops, rel=0.01)
    assert chosen.step.counts.nccl_bytes < 0.55 * halved.step.counts.nccl_bytes


def _expandable(layout, variables, settings):
    """Whether a new segment is expandable within a run, after it, and within a second one."""
    os.environ.update(variables)
    if settings:
        torch._C._accelerator_setAllocatorSettings(settings)

    def is_expandable():
        torch.cuda.empty_cache()
        tensor = torch.empty(1 << 26, device="cuda")
        (segment,) = (each for each in torch.cuda.memory_snapshot() if each["allocated_size"] >= tensor.nbytes)
        return segment["is_expandable"]

    def within_a_run():
        with hardware.process_settings(torch.device("cuda", 0), schema.Layout.model_validate(layout)):
            return is_expandable()

    return within_a_run(), is_expandable(), within_a_run()


@pytest.mark.parametrize(
    ("layout", "variables", "settings", "expected"),
    [
        ({}, {}, "", (True, False, True)),
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}, "", (False, False, False)),
        ({}, {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "", (False, False, False)),
        ({}, {}, "garbage_collection_threshold:0.9", (False, False, False)),
        ({}, {}, "expandable_segments:True", (True, True, True)),
        ({}, {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}, "", (False, False, False)),
        ({"kernels": {"cuda_graphs": True}}, {}, "", (False, False, False)),
    ],
)
def test_segments_are_expandable_unless_a_setting_conflicts(layout, variables, settings, expected):
    assert launch.run(_expandable, layout, variables, settings) == [expected]


@pytest.mark.slow
def test_an_8b_vision_language_model_trains_in_full_on_8_cards(tmp_path):
    """Half of the records have an image of 784 tokens, so that some micro-batches run the tower and others do not."""
    media_models.picture(0, 896, 896).save(tmp_path / "noise.png")
    record = {"prompt": "What is this?", "completion": "Noise. " * 150}
    lines = (json.dumps(record | {"images": ["noise.png"] * (number % 2)}) for number in range(42))
    (tmp_path / "records.jsonl").write_text("\n".join(lines))
    settings = {"model.name": media_models.qwen3_vl_8b(tmp_path / "model"), "model.init": "random", "log.to": []}
    settings |= {"data.train": str(tmp_path / "records.jsonl"), "data.packing": "auto", "output": str(tmp_path / "run")}
    config = workloads.nested(settings | UNCOMPILED | {"train.batch_size": 42, "train.length": 1000, "log.every": 100})
    run = Run(config, "H100", ranks=8)
    assert "8,767,123,696 parameters, bf16" in run.said and "shard 8" in run.layout
    assert run.allocated <= run.predicted <= run.usable
    assert (run.step.counts.waits, run.step.counts.pageable_copies) == (0, 0)
