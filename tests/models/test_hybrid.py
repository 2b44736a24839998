"""Hybrid models run packed: their recurrent and convolution layers keep documents apart."""

import random
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
import transformers

from samestep import InputError
from samestep.kernels import sequence_mixing
from samestep.models import hybrid

import families
import jobs
import mixing_kernels
import plain

# The lengths are on both sides of the recurrences' chunk sizes, 16 and 64, and below the convolutions' width.
DOCUMENTS = plain.documents([65, 3, 17, 130, 2, 64, 9, 70])
SETTINGS = {"data__seq_len": 130, "layout__micro_batch_tokens": 256, **jobs.KEEP_GRADIENTS}


def assert_plain_gradients(config, documents=DOCUMENTS):
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], documents)[2])


def packed(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return sequence_mixing.PackedDocuments(positions, torch.tensor([0, *accumulate(lengths)]), tuple(lengths))


@pytest.mark.parametrize("seed", range(10))
def test_packed_mixing_equals_each_document_alone(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths, width = [draw.randint(1, 20) for _ in range(draw.randint(1, 9))], draw.randint(2, 5)
    shapes = (1, sum(lengths), 3), (3, width), (3,)
    hidden, weight, bias = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    documents, parts = packed(lengths), hidden.split(lengths, dim=1)

    alone = [F.conv1d(F.pad(part.mT, (width - 1, 0)), weight[:, None], bias, groups=3) for part in parts]
    convolved = sequence_mixing.masked_convolution(hidden.mT, weight, bias, documents.positions)
    torch.testing.assert_close(convolved, torch.cat(alone, dim=-1))

    chunks_run = []

    def running_sum(rows):
        chunks_run.append(len(rows) * -(-rows.shape[1] // 4))
        return rows.cumsum(1)

    summed = sequence_mixing.per_document(running_sum, [hidden], documents, chunk_size=4)
    torch.testing.assert_close(summed, torch.cat([part.cumsum(1) for part in parts], dim=1))
    assert sum(chunks_run) == sum(-(-length // 4) for length in lengths)
    assert documents.seq_idx[0].tolist() == [index for index, length in enumerate(lengths) for _ in range(length)]


def test_a_gpu_groups_documents_by_powers_of_two():
    groups = sequence_mixing.similar_lengths([64, 65, 1, 128, 129, 256, 257], chunk_size=64, coarse=True)
    assert groups == [[0, 2], [1, 3], [4, 5], [6]]


@pytest.mark.parametrize(
    ("family", "recompute"),
    [
        ("qwen3_5_text", "operations"),
        ("nemotron_h", "full"),
        jobs.slow("qwen3_next", "full"),
        jobs.slow("lfm2", "full"),
    ],
)
def test_documents_of_several_chunks_under_activation_checkpointing(setup, family, recompute):
    config = setup(DOCUMENTS, family, layout__recompute=recompute, **SETTINGS)
    jobs.fit(config)
    assert_plain_gradients(config)
    assert "Kernels: no padding" in jobs.said(config) and "Not using" not in jobs.said(config)


@pytest.mark.parametrize(
    ("family", "kernels", "packages"),
    [
        ("qwen3_5_text", {"causal_conv1d_fn", "chunk_gated_delta_rule"}, "causal-conv1d and flash-linear-attention"),
        ("nemotron_h", {"causal_conv1d_fn", "mamba_chunk_scan_combined"}, "causal-conv1d and mamba-ssm"),
        ("lfm2", {"causal_conv1d_fn"}, "causal-conv1d"),
    ],
    ids=["qwen3_5_text", "nemotron_h", "lfm2"],
)
def test_fused_kernels_get_the_boundaries(setup, monkeypatch, family, kernels, packages):
    called = mixing_kernels.install(monkeypatch)
    for replaced in ("per_document", "masked_convolution"):
        monkeypatch.delattr(sequence_mixing, replaced)
    config = setup(DOCUMENTS, family, layout__recompute="operations", **SETTINGS)
    jobs.fit(config)
    assert_plain_gradients(config)
    assert called == kernels
    assert f"Kernels: no padding, attention per document, {packages}, chunked loss" in jobs.said(config)


def ignoring_boundaries(kernel):
    if kernel is mixing_kernels.causal_conv1d_fn:
        return kernel
    return lambda *args, seq_idx=None, cu_seqlens=None, **options: kernel(*args, **options)


def failing_convolution(kernel):
    if kernel is mixing_kernels.causal_conv1d_fn:
        raise ImportError("undefined symbol")
    return kernel


@pytest.mark.parametrize(
    ("family", "change", "warning", "kept"),
    [
        ("qwen3_5_text", ignoring_boundaries, "flash-linear-attention: its documents see each other", "causal-conv1d"),
        jobs.slow("nemotron_h", ignoring_boundaries, "mamba-ssm: its documents see each other", "causal-conv1d"),
        jobs.slow("nemotron_h", failing_convolution, "causal-conv1d: undefined symbol", "mamba-ssm"),
    ],
    ids=["delta_rule", "scan", "convolution"],
)
def test_the_probe_replaces_only_the_fused_kernel_that_is_wrong(setup, monkeypatch, family, change, warning, kept):
    mixing_kernels.install(monkeypatch, change)
    config = setup(DOCUMENTS, family, **SETTINGS)
    jobs.fit(config)
    assert_plain_gradients(config)
    assert f"warning: Not using {warning}" in jobs.said(config)
    assert f"Kernels: no padding, attention per document, {kept}, chunked loss" in jobs.said(config)


def test_the_kernel_that_would_skip_an_adapter_is_never_called(setup, monkeypatch):
    """mamba-ssm's kernel for a whole layer takes `out_proj.weight`, and peft lets Bamba have an adapter there."""
    hybrid.HybridLayers.of(families.make("bamba"))
    wrapper = transformers.models.bamba.modeling_bamba.mamba2_split_conv1d_scan_combined
    (transformers_function,) = wrapper.__closure__
    monkeypatch.setattr(transformers_function, "cell_contents", lambda *_, **__: pytest.fail("it was called"))
    config = setup(DOCUMENTS, "bamba", model__lora={"rank": 2}, **SETTINGS)
    jobs.fit(config)
    assert jobs.gradients(config)["model.layers.0.mamba.out_proj.lora_B.default.weight"].any()


def test_all_linear_says_that_it_leaves_out_the_layer_that_peft_refuses(setup):
    config = setup(DOCUMENTS[:3], "nemotron_h", model__lora={"rank": 2}, **SETTINGS)
    jobs.fit(config)
    adapted = {name.split(".")[-4] for name in jobs.gradients(config)}
    assert adapted == {"in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"}
    assert "out_proj gets no adapter" in jobs.said(config)
    with pytest.raises(InputError, match="out_proj"):
        jobs.fit(setup(DOCUMENTS, "nemotron_h", output="named", model__lora={"targets": "out_proj"}, **SETTINGS))


@pytest.mark.parametrize("family", ["lfm2", jobs.slow("qwen3_5_text")])
def test_documents_that_share_a_prefix_are_each_computed_in_full(setup, family):
    first, *others = plain.documents([30, 25, 28, 40])
    documents = [first, *(d | {"input_ids": first["input_ids"][:20] + d["input_ids"][20:]} for d in others)]
    config = setup(documents, family, **SETTINGS)
    jobs.fit(config)
    assert_plain_gradients(config, documents)
    assert "Kernels: no padding" in jobs.said(config)


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_next", 1), jobs.slow("nemotron_h", 2), jobs.slow("lfm2", 2)])
def test_a_resumed_run_is_bit_identical_and_learns(setup, family, ranks):
    straight, paused = (setup(DOCUMENTS[:3], family, name, data__seq_len=65, train__length=3) for name in "ab")
    jobs.fit(straight, ranks)
    jobs.fit(paused, ranks, stop_at=1)
    jobs.fit(paused, ranks)
    jobs.assert_identical(jobs.stored(paused), jobs.stored(straight))
    assert jobs.column(paused, "loss")[-1] < 0.9 * jobs.column(paused, "loss")[0]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h"])
def test_compiled_steps_are_the_same_and_compile_nothing(setup, family):
    common = SETTINGS | {"train__length": 3, "train__batch_size": 3}
    compiled = setup(DOCUMENTS, family, layout__compile=True, layout__recompute="selective", **common)
    eager = setup(DOCUMENTS, family, output="eager", **common)
    jobs.fit(compiled, callbacks=[jobs.NoRecompiles()])
    jobs.fit(eager)
    assert "no padding" in jobs.said(compiled) and "compiled blocks" in jobs.said(compiled)
    plain.assert_close(jobs.gradients(compiled), jobs.gradients(eager))


def test_every_family_that_is_packed_this_way_is_tested():
    assert {families.model_type(family).removesuffix("_text") for family in families.HYBRID} == set(hybrid.FAMILIES)
