"""On the model-parallel axes, a step's loss and gradients are plain PyTorch's. Each case is a line in a table."""

import itertools

import pytest

import jobs
import plain
from layouts import AXES, UNEVEN, configure, named, processes

GPT2_PLAN = {
    "attn.c_attn": "colwise_gather_output",
    "attn.c_proj": "rowwise_split_input",
    "mlp.c_fc": "colwise",
    "mlp.c_proj": "rowwise",
}

HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "lfm2_moe", "nemotron_h"]
HYBRID_MOES = ["qwen3_5_moe_text", "qwen3_next", "lfm2_moe", "nemotron_h"]

# CI runs the first four of each.
ALONE = {
    "tensor": ["llama", "qwen3", "phi3", "qwen2_moe", "gemma2", "phi", "granite", "deepseek_v3", *HYBRIDS],
    "context": ["llama", "mistral", "gemma2", "gpt2", "gpt_oss", "llama4"],
    "pipeline": ["mixtral", "gemma2", "gpt2", "bloom", "llama", "granite", *HYBRIDS, "qwen3_5_moe_text"],
    "expert": ["mixtral", "qwen2_moe", "gpt_oss", "granitemoe", "deepseek_v3", *HYBRID_MOES],
}
THREE = [
    ("deep", {"tensor": 2, "context": 2, "pipeline": 2}),
    jobs.slow("deep_moe", {"tensor": 2, "pipeline": 2, "shard": 2, "expert": 2, "pipeline_schedule": "zero_bubble"}),
    (
        "deep_moe",
        {"replicate": 2, "shard": 2, "context": 2, "expert": 4, "context_exchange": "ring", "recompute": "full"},
    ),
]
OPTIONS = [
    ("gpt2", {"tensor": 2, "tensor_plan": GPT2_PLAN}),
    jobs.slow("gpt_oss", {"tensor": 2, "tensor_plan": {f"self_attn.{x}_proj": "colwise_gather_output" for x in "qkv"}}),
    jobs.slow("llama", {"tensor": 2, "tensor_plan": {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}}),
    ("deep_moe", {"tensor": 2, "sequence_parallel": False}),
    ("mistral", {"context": 3, "context_exchange": "ring"}),  # 4 heads
    ("gpt_oss", {"context": 2, "context_exchange": "ring"}),
    jobs.slow("gemma2", {"context": 3}),
    ("llama4", {"context": 2, "context_exchange": "gather"}),
    jobs.slow("deepseek_v3", {"context": 2, "context_exchange": "gather"}),
    ("llama", {"context": 4, "context_exchange": "heads"}),  # 2 key heads
    jobs.slow("deep", {"pipeline": 3}),
    ("deep", {"pipeline": 3, "pipeline_schedule": "interleaved"}),
    ("deep", {"pipeline": 3, "pipeline_schedule": "zero_bubble"}),
    jobs.slow("deep", {"pipeline": 2, "shard": 2, "pipeline_chunks": 3, "reshard": True, "recompute": "selective", "recompute_every": 3}),
    jobs.slow("deep", {"pipeline": 2, "replicate": 2, "pipeline_chunks": 2, "pipeline_schedule": "zero_bubble", "recompute": "operations"}),
    ("deep_moe", {"shard": 2, "expert": 2, "reshard": True, "recompute": "operations"}),
    ("deep_moe", {"tensor": 2, "pipeline": 2, "offload": True, "swap_activations": True}),
    ("llama", {"context": 2, "context_exchange": "gather", "swap_activations": True, "recompute": "selective"}),
    ("qwen3_next", {"shard": 2, "expert": 2, "reshard": True, "recompute": "full"}),
    ("nemotron_h", {"tensor": 2, "pipeline": 2, "pipeline_schedule": "zero_bubble"}),
]  # fmt: skip


def check(setup, family, layout, documents=UNEVEN, average="token"):
    config = configure(setup, family, layout, documents, objective__average=average)
    jobs.fit(config, processes(layout))
    folder = config["model"]["name"]
    loss, norm, gradients = plain.step(folder, documents, average)
    plain.assert_close(jobs.gradients(config), gradients)
    (record,) = jobs.records(config)
    assert record["loss"] == pytest.approx(loss, rel=2e-5)
    assert record["grad_norm"] == pytest.approx(norm, rel=2e-5)
    assert record["accuracy"] == pytest.approx(plain.loss_of(plain.load(folder), documents)[1])
    assert record["target_tokens"] == sum(weight > 0 for d in documents for weight in d["weights"])
    # A fallback would pass too, so check that each case took the expected path.
    said = jobs.said(config)
    assert "chunked loss" in said
    assert "Not using" not in said
    assert ("cannot be packed" in said) == (family == "bloom")
    return record


@pytest.mark.parametrize(
    ("axis", "family"),
    [
        pytest.param(axis, family, marks=[pytest.mark.slow] * (at >= 4))
        for axis, families in ALONE.items()
        for at, family in enumerate(families)
    ],
)
def test_each_axis_alone_keeps_the_gradients(setup, axis, family):
    check(setup, family, {axis: 2} | ({"shard": 2} if axis == "expert" else {}))


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, marks=[pytest.mark.slow] * ("replicate" in pair))  # which takes the same code as shard
        for pair in itertools.combinations(AXES, 2)
        if pair != ("replicate", "shard")
    ],
    ids="-".join,
)
def test_every_pair_of_axes_keeps_the_gradients(setup, pair):
    layout = dict.fromkeys(pair, 2)
    if "expert" in pair and "context" not in pair:
        layout["shard"] = 4 if "shard" in pair else 2
    check(setup, "deep_moe" if "expert" in pair else "llama", layout, average="document")


@pytest.mark.parametrize(("family", "layout"), THREE, ids=named)
def test_three_axes_on_eight_processes(setup, family, layout):
    check(setup, family, layout)


@pytest.mark.parametrize(("family", "layout"), OPTIONS, ids=named)
def test_layout_options_keep_the_gradients(setup, family, layout):
    check(setup, family, layout)


@pytest.mark.parametrize(
    "layout",
    [{"pipeline": 2, "shard": 2, "expert": 2}, {"tensor": 2, "context": 2, "context_exchange": "ring"}],
    ids=named,
)
def test_one_row_of_three_tokens(setup, layout):
    check(setup, "deep_moe", layout, UNEVEN[1:2])


def test_context_ranks_choose_one_rope_table_for_a_long_document(setup):
    check(setup, "longrope", {"context": 2}, UNEVEN[3:4])


@pytest.mark.parametrize(
    "layout",
    [
        {"micro_batch_tokens": 512},
        {},
        {"shard": 2, "micro_batch_tokens": 512},
        {"context": 2, "expert": 2},
    ],
    ids=named,
)
def test_the_balancing_loss_is_the_same_on_any_layout(setup, model_of, layout):
    record = check(setup, "deep_moe", layout)
    loss, loads = plain.imbalance(plain.load(model_of("deep_moe")), UNEVEN)
    shares = (loads / loads.float().mean(dim=1, keepdim=True)).flatten().tolist()
    assert record["balance_loss"] == pytest.approx(loss.item(), rel=2e-5)
    assert [record["expert_load_min"], record["expert_load_max"]] == pytest.approx([min(shares), max(shares)])
