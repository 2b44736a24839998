"""`samestep plan`: its memory against real runs, the scale of its traces, and automatic layouts."""

import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._tools.mem_tracker import MemTracker

from samestep import Callback, Trainer
from samestep.config import load_config
from samestep.config.registry import REGISTERED
from samestep.engine import hardware
from samestep.engine.layout import Layout
from samestep.errors import InputError
from samestep.planner import automatic, search
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import Memory, estimate
from samestep.planner.report import Plan
from samestep.planner.timing import step_time
from samestep.planner.trace import trace, traced_memory, with_depth
from samestep.trainer import optimization
from samestep.types import Progress

import building
import families
import jobs
import plain

ROOT = Path(__file__).parents[2]
LARGE = ROOT / "examples" / "large"
SHAPE = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 256}
SHAPE |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
MOE = SHAPE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}


def large(name, gpus, *settings):
    return Job.of(load_config(LARGE / f"{name}.yaml", settings), Cluster.named("h100", gpus))


@pytest.fixture(autouse=True)
def no_group():
    if dist.is_initialized():  # left by an offloaded run in this process
        dist.destroy_process_group()


@pytest.fixture
def full_rows(setup, write):
    def config(shape, seq_len=256, rows=8, **settings):
        ids = np.random.default_rng(0).integers(0, shape["vocab_size"], (rows, seq_len))
        folder = os.path.dirname(write("shape/config.json", json.dumps(shape)))
        given = {"model__name": folder, "model__init": "random", "data__seq_len": seq_len, "train__length": 1}
        return setup([{"input_ids": row} for row in ids.tolist()], **(given | settings))

    return config


def _measured(config):
    """The peak of a real step's tensors, by torch's own tracker."""
    setup, sampler = building.setup_of(config)
    optimizer, world = optimization.optimizer_for(setup), setup.engine.world
    data = next(setup.steps(sampler, Progress()))
    tracker = MemTracker()
    tracker._mod_tracker = MagicMock()  # its per-module statistics allow only one micro-batch
    tracker.track_external(*setup.state_dict().values(), *optimizer.tensors().values())
    with tracker:
        setup.engine.train_step(data, setup.objective, optimizer, 1, 1e-3)
    return tracker.get_tracker_snapshot("peak")[world.device]["Total"]


def _predicted(config, ranks):
    return Plan.of(load_config(config), Cluster.named("cpu", ranks)).records()


@pytest.mark.parametrize(
    "layout",
    [
        {},
        jobs.slow({"replicate": 2}),
        {"shard": 2, "reshard": True, "recompute": "full"},
        jobs.slow({"tensor": 2}),
        jobs.slow({"context": 2}),
        jobs.slow({"pipeline": 2}),
        {"pipeline": 2, "pipeline_chunks": 2, "pipeline_schedule": "zero_bubble"},
        {"shard": 2, "expert": 2},
    ],
    ids=lambda layout: "-".join(layout) or "single",
)
def test_predicted_memory_is_within_a_tenth_of_a_real_run(full_rows, layout):
    ranks = 2 if layout else 1
    fixed = dict.fromkeys(search.AXES, 1) | {"micro_batch_tokens": 512, "recompute": "none", "reshard": False}
    fixed |= {"pipeline_chunks": 1} | layout if "pipeline" in layout else layout
    config = full_rows(MOE if "expert" in layout else SHAPE, **{f"layout__{k}": v for k, v in fixed.items()})
    (record,) = _predicted(config, ranks)
    measured = max(jobs.on_ranks(ranks, _measured, config))
    print(f"{layout}: predicted {record['memory_gib'] * GIB / measured:.3f} of the measured {measured:,} bytes")
    assert record["memory_from"] == "trace"
    assert record["memory_gib"] * GIB == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("family", ["qwen3_5_text", jobs.slow("nemotron_h"), jobs.slow("lfm2")])
def test_a_hybrid_models_predicted_memory_is_within_a_tenth_of_a_real_run(full_rows, family):
    shape = json.loads(families.config_of(family).to_json_string())
    config = full_rows(shape, layout__micro_batch_tokens=512, layout__recompute="none")
    (record,) = _predicted(config, 1)
    assert record["memory_from"] == "trace"
    assert record["memory_gib"] * GIB == pytest.approx(_measured(config), rel=0.1)


class _Peak(Callback):
    def on_step_end(self, state, requests):
        if state.step == 2:  # the compiler's trials are over
            torch.cuda.reset_peak_memory_stats()
        self.bytes = torch.cuda.max_memory_allocated()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", ["pretrain-135m", "pretrain-1b", "sft-1b", "lora-8b"])
def test_predicted_memory_on_a_gpu(full_rows, monkeypatch, name, compile):
    """The benchmark's workloads, with the full rows that a plan assumes."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from workloads import LORA_RANK, WORKLOADS

    work, peak = WORKLOADS[name], _Peak()
    shape = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": work.seq_len} | work.shape
    settings = {"layout__device": "cuda", "layout__compile": compile, "train__precision": "auto", "train__length": 4}
    settings |= {"model__lora": {"rank": LORA_RANK} if work.lora else None, "optimizer__lr": 2e-5}
    config = full_rows(shape, work.seq_len, work.batch_size, **settings)
    memory = torch.cuda.get_device_properties(0).total_memory
    records = Plan.of(load_config(config), Cluster.named("h100", 1, memory_gib=memory / GIB)).records()
    if not records:
        pytest.skip("this GPU is too small for the workload")
    config["layout"] = records[0]["layout"]
    before = torch.cuda.memory_allocated()
    Trainer(config, callbacks=[peak]).fit()
    assert records[0]["memory_gib"] * GIB == pytest.approx(peak.bytes - before, rel=0.1)


@pytest.mark.parametrize(
    ("name", "blocks", "axes"),
    [
        ("llama-8b", 2, {}),
        jobs.slow("llama-70b", 4, {"tensor": 4, "context": 2, "pipeline": 2}),
        ("moe-235b", 2, {"expert": 8}),
    ],
)
def test_a_rank_needs_no_more_in_a_larger_job(name, blocks, axes):
    """Each rank has the same rows. The blocks are full size, and fewer."""
    traces = []
    for gpus in (64, 1024):
        shard = gpus // math.prod(n for axis, n in axes.items() if axis != "expert")
        job = with_depth(large(name, gpus, f"train.batch_size={shard * axes.get('pipeline', 1)}"), blocks)
        traces.append(trace(job, Layout(1, shard, job.seq_len, "none", True, True, **axes)))
    few, many = traces
    assert 0 < many.start_bytes < few.start_bytes
    assert many.peak.optimizer == pytest.approx(few.peak.optimizer / 16, rel=0.05)
    assert many.peak.total < few.peak.total
    assert (many.start_collectives, many.step_collectives) == (few.start_collectives, few.step_collectives)
    assert few.step_collectives >= 3 * blocks / axes.get("pipeline", 1)
    assert not dist.is_initialized()


@pytest.mark.parametrize(("depth", "checkpointed"), [(10, None), jobs.slow(16, 1), jobs.slow(16, 9), jobs.slow(16, 15)])
def test_small_depths_give_the_peak_of_the_whole_model(depth, checkpointed):
    job = with_depth(large("llama-8b", 8, "train.batch_size=8"), depth)
    layout = Layout(1, 8, 8192, "selective" if checkpointed else "none", True, True, recompute_blocks=checkpointed)
    sizes = Sizes.of(job.meta_model(), job.config)
    memory = traced_memory(job, sizes, layout, 0)
    assert memory == pytest.approx(trace(job, layout).peak, rel=0.01)
    assert memory.optimizer == pytest.approx(8 * sizes.cost.parameters / 8, rel=1e-3)


def test_a_trace_counts_gathered_weights_and_accumulated_gradients_under_their_own_names():
    """Without resharding, a rank holds all weights in bf16 and, after one micro-batch, all gradients in fp32."""
    job = with_depth(large("llama-8b", 8, "train.batch_size=16"), 2)
    parameters = Sizes.of(job.meta_model(), job.config).cost.parameters
    before_loss = trace(job, Layout(1, 8, 8192, "none", False, True)).peaks["forward", 1, 1]
    assert before_loss.weights == pytest.approx((2 + 4 / 8) * parameters, rel=0.01)
    assert before_loss.gradients == pytest.approx(4 * parameters, rel=0.01)


def test_the_command_ranks_what_the_user_left_open(full_rows, write, capsys, monkeypatch):
    config = full_rows(SHAPE | {"num_hidden_layers": 2}, layout__context=1, layout__recompute="full")
    del config["output"], config["data"]["train"]
    file = write("plan.json", json.dumps(config))
    monkeypatch.setattr(sys, "argv", [])
    for flags in (["--json"], ["--top", 1]):
        with pytest.raises(SystemExit) as ended:
            jobs.command_line("plan", file, "--gpus", 4, "--gpu", "a100", *flags)
        assert not ended.value.code
        if "--json" in flags:
            records = json.loads(capsys.readouterr().out)
    text = capsys.readouterr().out
    assert "Predictions, not measurements" in text
    assert " ".join(records[0]["overrides"]) in text
    # Of 4 = replicate x shard x tensor x pipeline, 2 key heads and 2 blocks rule out two.
    degrees = {tuple(record["layout"][axis] for axis in search.AXES) for record in records}
    assert len(records) == len(degrees) == 8
    assert {(math.prod(item), item[3]) for item in degrees} == {(4, 1)}
    speeds = [record["tokens_per_s"] for record in records]
    assert speeds == sorted(speeds, reverse=True)
    assert records[0]["memory_from"] == "trace"
    for record in records:
        assert load_config(file, record["overrides"]).layout == load_config({"layout": record["layout"]}).layout
        assert record["layout"]["recompute"] == "full"
        assert record["tokens_per_s"] == pytest.approx(8 * 256 / sum(record["step_parts_s"].values()))
        assert record["hours"] == pytest.approx(record["step_s"] / 3600)


def test_remedies_are_listed_when_no_layout_fits():
    plan = Plan.of(load_config(LARGE / "llama-8b.yaml"), Cluster.named("h100", 1))
    assert not plan.candidates
    for remedy in ("more GPUs: --gpus", "model.lora.rank=16", "layout.offload=true"):
        assert remedy in plan.problem
    assert "seq_len" not in plan.problem  # 16 bytes for each of 8 billion weights are too many with any row
    long_rows = load_config(LARGE / "llama-8b.yaml", ["model.lora.rank=8", "data.seq_len=524288"])
    assert "a shorter row: data.seq_len=" in Plan.of(long_rows, Cluster.named("h100", 1)).problem


def test_bad_requests_get_one_message():
    with pytest.raises(InputError, match="h10 is not known"):
        Cluster.named("h10", 8)
    with pytest.raises(InputError, match="--link-gb-per-s should be"):
        Cluster.named("h100", 8, link_gb_per_s=0)
    with pytest.raises(InputError, match="key and value heads"):
        Plan.of(load_config(LARGE / "llama-8b.yaml", ["layout.tensor=16"]), Cluster.named("h100", 16))
    with pytest.raises(InputError, match="which the A100 lacks"):
        Plan.of(load_config(LARGE / "llama-8b.yaml", ["train.precision=fp8"]), Cluster.named("a100", 8))


@pytest.fixture
def small(write):
    """A config that has only what a plan needs."""

    def config(*settings, shape=SHAPE | {"num_hidden_layers": 2}):
        folder = os.path.dirname(write("shape/config.json", json.dumps(shape)))
        return load_config({"model": {"name": folder}, "data": {"seq_len": 64}}, settings)

    return config


@pytest.fixture
def fake_traces(monkeypatch):
    """Replaces the trace with the formula's result times a factor."""

    def install(factor):
        def traced(job, sizes, layout, stage):
            return Memory(*(part * factor for part in estimate(job, sizes, layout)[0]))

        monkeypatch.setattr("samestep.planner.trace.traced_memory", traced)

    return install


def test_a_run_takes_what_the_plan_prints(small, fake_traces):
    fake_traces(1)
    given = "layout.recompute_every=3"
    for record in Plan.of(small(given), Cluster.named("h100", 2)).records():
        pasted = small(given, *record["overrides"]).layout
        assert pasted.recompute == "none"
        assert pasted == load_config({"layout": record["layout"]}).layout
    with pytest.raises(InputError, match="does not work in fp8"):
        Plan.of(small("train.precision=fp8", "layout.pipeline_schedule=zero_bubble"), Cluster.named("h100", 2))
    with pytest.raises(InputError, match="reduces gradients once a step"):
        Plan.of(small("layout.compiled_autograd=true", "layout.reshard=true"), Cluster.named("h100", 2))


@pytest.mark.parametrize(("length", "compiled"), [("10", False), ("1000000", True), ("1 epoch", True)])
def test_a_short_run_is_planned_without_the_compiler(small, fake_traces, length, compiled):
    fake_traces(1)
    plan = Plan.of(small(f"train.length={length}"), Cluster.named("h100", 2))
    assert {option.layout.compile for option in plan.candidates} == {compiled}
    assert ("long enough to compile" in plan.text(1)) == (length == "1 epoch")


@pytest.mark.parametrize("rows", [1, 5, 10, 21])
def test_no_micro_batch_has_room_for_more_than_was_planned(small, rows):
    """Five rows are split into three and two. With room for four, five shorter rows would share a micro-batch."""
    config = small(f"train.batch_size={rows}", "data.seq_len=4096", "layout.pipeline=auto")
    job = Job.of(config, Cluster.named("h100", 2))
    layouts = [option.layout for option in search.ranked_candidates(job, Sizes.of(job.meta_model(), config))]
    assert {layout.pipeline for layout in layouts} == {1, 2}
    assert [item.micro_batch_tokens for item in layouts] == [job.micro_batches(item).rows * 4096 for item in layouts]


def test_what_a_trace_rules_out_is_not_offered(small, fake_traces):
    config = small()
    job = Job.of(config, Cluster.named("cpu", 1))
    least = min(option.memory.total for option in search.ranked_candidates(job, Sizes.of(job.meta_model(), config)))
    fake_traces(1.1)
    plan = Plan.of(config, Cluster.detected("cpu", 1.05 * least, 1, 1))
    assert not plan.candidates
    assert "another layout" not in plan.problem  # no layout key is set


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_trace_corrects_the_formula_for_the_other_variants(small, fake_traces, factor):
    """The formula is on the wrong side of the limit for the largest micro-batch."""
    job = Job.of(small("train.batch_size=64"), Cluster.named("cpu", 1))
    sizes = Sizes.of(job.meta_model(), job.config)
    largest = search.ranked_candidates(job, sizes)[0]
    fake_traces(factor)
    job = replace(job, cluster=Cluster.detected("cpu", (1 + factor) / 2 * largest.memory.total, 1, 1))
    ranked = search.ranked_candidates(job, sizes)
    traced = search.trace_best(job, sizes, ranked)
    assert [item.memory.total for item in traced] == pytest.approx([factor * item.memory.total for item in ranked])
    (best,) = search.best_fitting(traced, job.cluster.usable_bytes)
    assert (best.traced, best.layout.recompute) == (True, "none")
    assert (best.layout == largest.layout) == (factor < 1)


def test_a_registered_optimizer_is_planned(small, monkeypatch):
    monkeypatch.setitem(REGISTERED["optimizer"], "rms", torch.optim.RMSprop)
    plan = Plan.of(small("optimizer.kind=rms"), Cluster.named("cpu", 1))
    assert plan.candidates[0].traced
    assert plan.candidates[0].memory.optimizer == pytest.approx(4 * plan.sizes.cost.parameters, rel=0.01)


@pytest.mark.parametrize("training", [True, False])
def test_auto_takes_no_pipeline_that_the_run_would_refuse(small, monkeypatch, training):
    shape = SHAPE | {"model_type": "gemma4_text", "num_hidden_layers": 2, "head_dim": 16, "global_head_dim": 16}
    shape |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 256}  # every block takes this input
    config = small("layout.pipeline=auto", shape=shape)
    job = Job.of(config, Cluster.named("cpu", 2, link_gb_per_s=1e-4))
    sizes = Sizes.of(model := job.meta_model(), config)
    assert search.ranked_candidates(job, sizes)[0].layout.pipeline == 2
    with pytest.raises(InputError, match="cannot run as a pipeline"):
        trace(job, search.ranked_candidates(job, sizes)[0].layout)
    monkeypatch.setattr(automatic, "_trace_in_subprocess", lambda job, ranked: search.trace_best(job, sizes, ranked, 1))
    assert automatic.best_layout(job, model, training).pipeline == 1


def test_a_card_on_pcie_has_no_nvlink():
    names = "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "NVIDIA A100-PCIE-40GB", "NVIDIA H100 PCIe"
    assert [Cluster.detected(name, GIB, 8, 8).device.link_gb_per_s for name in names] == [300, 32, 32, 64]


def test_every_way_to_divide_the_devices_is_tried():
    asked = search.with_auto_axes(load_config({"layout": {"expert": 1}}).layout)
    # 720 is 2^4 x 3^2 x 5, and the powers of each prime are shared out among five axes.
    assert len(set(search._all_degrees(asked, 720))) == math.comb(8, 4) * math.comb(6, 4) * 5


def test_step_time_depends_on_bandwidth_and_micro_batches():
    job = large("llama-8b", 16, "train.batch_size=32")
    sizes, piped = Sizes.of(job.meta_model(), job.config), Layout(4, 1, 8192, "none", False, True, pipeline=4)
    free = replace(job, cluster=Cluster.named("h100", 16, link_gb_per_s=1e9, network_gb_per_s=1e9))
    time = step_time(free, sizes, piped)
    assert time.bubble / time.compute == pytest.approx((4 - 1) / 8, rel=0.03)  # 8 micro-batches through 4 stages
    # 3/4 of 7 GB, at 70% of 450 GB/s within a node, and of one port's 50 GB/s from node to node
    assert Cluster.named("h100", 32).ring_s(7e9, 4, 1) == pytest.approx(0.75 * 7 / 315, rel=0.01)
    assert Cluster.named("h100", 32).ring_s(7e9, 4, 8) == pytest.approx(0.75 * 7 / 35, rel=0.01)
    slow = replace(job, cluster=Cluster.named("h100", 16, network_gb_per_s=0.1))
    assert search.ranked_candidates(slow, sizes)[0].layout.pipeline > 1  # which sends the least between nodes


def test_auto_axes_are_planned_again_on_other_hardware(setup):
    documents = plain.documents([41, 3, 17, 48, 2, 26])
    axes = {f"layout__{axis}": "auto" for axis in search.AXES}
    config, alone = (setup(documents, output=n, train__length=3, **more) for n, more in (("auto", axes), ("one", {})))
    for ranks, stop in ((2, 1), (2, 2), (4, 3)):
        jobs.fit(config, ranks, stop_at=stop)
    jobs.fit(alone)
    assert jobs.column(config, "loss") == pytest.approx(jobs.column(alone, "loss"), rel=2e-5)
    log = jobs.said(config)
    assert [line[:19] for line in log.splitlines() if "Planned" in line] == [f"Planned for {n} x cpu" for n in (2, 4)]
    assert "Planned" not in jobs.said(alone)


def _fit_within(config, usable_bytes):
    hardware.memory_bytes = lambda world: usable_bytes
    Trainer(config).fit()


@pytest.mark.slow
def test_a_tight_run_takes_the_layout_that_the_command_shows(full_rows):
    """One long row: only an axis that splits the model or the row makes it smaller."""
    axes = {f"layout__{axis}": "auto" for axis in search.AXES}
    config = full_rows(SHAPE, 1024, 1, layout__recompute="none", **axes)
    cluster = Cluster.named("cpu", 2, memory_gib=0.025)
    best = Plan.of(load_config(config), cluster).candidates[0]
    assert best.layout.degrees.splits_the_model
    jobs.on_ranks(2, _fit_within, config, cluster.usable_bytes)
    assert f"Layout: {best.layout}" in jobs.said(config)
    assert "per device (from a trace)" in jobs.said(config)
