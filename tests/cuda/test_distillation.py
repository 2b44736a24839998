"""Distillation on CUDA: steady steps never wait, full logits never exist, and the memory is as predicted."""

import json
import re

import pytest

from samestep.config import load_config
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.report import Plan

import jobs
from nullgpu import launch, workloads

VOCABULARY, TOKENS = 128256, 16384


def distillation(folder, student, teacher, settings):
    """`teacher` has the fields of a config. Each micro-batch is full, and all its tokens are targets."""
    (folder / "teacher").mkdir()
    (folder / "teacher" / "config.json").write_text(json.dumps(teacher))
    common = {"objective.kind": "distill", "objective.teacher": str(folder / "teacher"), "data.packing": "concat"}
    common |= {"model.overrides.vocab_size": VOCABULARY, "train.length": 100, "layout.compile": False}
    return workloads.config_for(folder, student, common | {"train.batch_size": 32} | settings)


def count_steps(config):
    TeacherSpec.fingerprints = lambda self: {}  # the teacher has no weights files
    workloads.count_steps(config, 2)


def planned_bytes(config, ranks):
    return Plan.of(load_config(config), Cluster.named("h100", ranks)).candidates[0].memory.total


def steady_step(config, ranks=1):
    steps = [each[-1] for each in launch.run(count_steps, config, ranks=ranks, one_machine=False)]
    assert "Not " not in jobs.said(config)
    for step in steps:
        assert (step.counts.waits, step.counts.pageable_copies, step.counts.compiled_graphs) == (0, 0, 0)
    step = max(steps, key=lambda step: step.peak_allocated)
    predicted = float(re.search(r"predicted peak of ([\d.]+) GiB", jobs.said(config))[1]) * GIB
    print(f"\npredicted {predicted / GIB:.2f} GiB, allocated {step.peak_allocated / GIB:.2f} GiB")
    assert predicted == pytest.approx(step.peak_allocated, rel=0.05)
    return step


@pytest.mark.parametrize(("compile", "ranks"), [(False, 1), jobs.slow(True, 2)])
def test_the_whole_job_takes_less_memory_than_one_micro_batchs_logits(tmp_path, compile, ranks):
    teacher = workloads.SHAPES["gemma3"] | {"vocab_size": VOCABULARY + 128, "hidden_size": 512}
    settings = {"objective.divergence": "jsd", "objective.temperature": 2, "objective.lm_share": 0.1}
    settings |= {"layout.compile": compile, "layout.kernels.attention": "flash", "layout.tensor": ranks}
    step = steady_step(distillation(tmp_path, "llama", teacher, settings), ranks)
    assert step.tokens == step.micro_batches * TOKENS
    assert step.peak_allocated < 2 * TOKENS * VOCABULARY  # in bf16, of one model
    # Three products with the student's output layer, and one with the teacher's.
    assert step.counts.flops > 0.99 * 2 * step.tokens * VOCABULARY * (3 * 256 + 512) / ranks


@pytest.mark.parametrize("layout", [{"pipeline": 2}, jobs.slow({"context": 2})], ids=str)
def test_a_4_bit_teacher_beside_a_student_on_model_axes(tmp_path, layout):
    settings = {f"layout.{axis}": degree for axis, degree in layout.items()} | {"objective.teacher_quantize": "nf4"}
    teacher = workloads.SHAPES["deep"] | {"vocab_size": VOCABULARY, "hidden_size": 512}
    steady_step(distillation(tmp_path, "llama", teacher, settings | {"train.batch_size": 8}), ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "quantize"), [(1, "nf4"), (2, None)])
def test_the_plan_predicts_the_memory_with_a_teacher_of_8b(tmp_path, ranks, quantize):
    settings = {"layout.shard": ranks, "objective.teacher_quantize": quantize, "train.batch_size": 32 * ranks}
    config = distillation(tmp_path, "llama-1b", workloads.SHAPES["llama-8b"] | {"dtype": "bfloat16"}, settings)
    step, (planned,) = steady_step(config, ranks), launch.run(planned_bytes, config, ranks)
    print(f"planned {planned / GIB:.2f} GiB")
    assert planned == pytest.approx(step.peak_allocated, rel=0.05)
