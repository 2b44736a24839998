"""What the memory formula says of 4-bit bases and of weights in bf16 alone. `-s` prints the figures."""

from pathlib import Path

import pytest

from samestep.config import load_config
from samestep.planner import search
from samestep.planner.advice import explain_no_fit
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.job import Job, Sizes

LARGE = Path(__file__).parents[2] / "examples" / "large"
QLORA = "model.lora.rank=16", "model.quantize=nf4"


def candidates_of(model, gpu, gpus, *overrides):
    common = f"model.name={LARGE / model}", "model.init=random", "data.seq_len=2048", "train.batch_size=8"
    config = load_config(None, [*common, *overrides])
    job = Job.of(config.model_copy(update={"layout": search.with_auto_axes(config.layout)}), Cluster.named(gpu, gpus))
    sizes = Sizes.of(job.meta_model(), config)
    return job, sizes, search.ranked_candidates(job, sizes)


@pytest.mark.parametrize(
    ("gpus", "overrides", "fits"),
    [(2, [], False), (2, ["layout.offload=true"], True), (4, [], True)],
)
def test_qlora_of_70b_needs_four_cards_of_24_gib_or_offloading(gpus, overrides, fits):
    job, _, candidates = candidates_of("llama-70b", "rtx-4090", gpus, *QLORA, *overrides)
    smallest = min(candidates, key=lambda candidate: candidate.memory.total)
    print(f"\n{gpus} {overrides}: {smallest.memory.total / GIB:.1f} GiB with {smallest.layout}")
    assert (smallest.memory.total <= job.cluster.usable_bytes) == fits
    assert {(candidate.layout.tensor, candidate.layout.expert) for candidate in candidates} == {(1, 1)}


@pytest.mark.parametrize(
    ("gpu", "overrides", "remedy"),
    [
        ("t4", [], "QLoRA: model.lora.rank=16 model.quantize=nf4"),
        ("h100", [], "train.weight_dtype=bf16 optimizer.kind=adamw8bit"),
        ("rtx-4090", [*QLORA, "data.seq_len=65536"], "layout.recompute=full layout.swap_activations=true"),
    ],
)
def test_a_plan_that_does_not_fit_names_the_setting_that_would(gpu, overrides, remedy):
    assert remedy in explain_no_fit(*candidates_of("llama-8b", gpu, 1, *overrides))
