"""`layout.kernels`: what gets chosen, that it takes the same step, and that the process is left as it was."""

import os
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import LlamaConfig

from samestep import InputError
from samestep.config import schema
from samestep.engine import attention_ranking, hardware
from samestep.engine.kernel_selection import worth_compiling
from samestep.kernels import attention, flex, norm_rope
from samestep.models import layers, packed
from samestep.models.architecture import Architecture
from samestep.models.cost import Cost

import families
import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 26])


def same_step(setup, family, **kernels):
    config = setup(DOCUMENTS, family, layout__kernels=kernels, **jobs.KEEP_GRADIENTS)
    jobs.fit(config)
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], DOCUMENTS)[2])
    return jobs.said(config)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "llama4"])
def test_caps_sinks_and_chunks_get_flex_attention_without_a_warning(setup, family, monkeypatch):
    monkeypatch.setattr(attention, "is_available", lambda name, device, dtype: name in ("flash", "flex"))
    said = same_step(setup, family)
    assert "Kernels: no padding, FlexAttention" in said and "Not using" not in said


def test_a_kernel_that_fails_is_reported_and_the_next_is_used(setup):
    said = same_step(setup, "mistral", attention=["flash3", "cudnn", "flex"])
    assert "flash3 failed, cudnn failed, flex " in said and "Kernels: no padding, FlexAttention" in said
    said = same_step(lambda *a, **k: setup(*a, output="named", **k), "llama", attention="flash4")
    assert "warning: Not using FlashAttention 4" in said and "attention per document" in said


def fit_timed(config, cache, flex_s, per_document_s):
    """`flex_s` and `per_document_s` have one time per rank. Each rank has its own cache, as on several machines."""
    rank = dist.get_rank() if len(flex_s) > 1 else 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_ranking, "cache_root", lambda: cache / str(rank))
        patch.setattr(
            attention_ranking,
            "_time_kernel",
            lambda kernel, *_: (flex_s if kernel is flex.flex else per_document_s)[rank],
        )
        jobs.fit(config)


@pytest.mark.parametrize(
    ("flex_s", "per_document_s", "winner"),
    [([1, 3], [2, 2], "attention per document"), ([1.03], [1], "FlexAttention")],  # the slowest rank; a near tie
)
def test_ranks_agree_on_the_fastest_and_a_later_start_chooses_the_same(setup, tmp_path, flex_s, per_document_s, winner):
    for output, times in (("first", flex_s), ("later", [100 if winner == "FlexAttention" else 0.1] * len(flex_s))):
        config = setup(DOCUMENTS, output=output, layout__kernels={"attention": ["flex", "per_document"]})
        jobs.on_ranks(len(flex_s), fit_timed, config, tmp_path / "timings", times, per_document_s)
        assert f"Kernels: no padding, {winner}" in jobs.said(config)


def test_a_resumed_run_keeps_its_kernel_where_the_timings_are_lost(setup, tmp_path, monkeypatch):
    config = setup(DOCUMENTS, train__length=2, layout__kernels={"attention": ["flex", "per_document"]})
    for step, slow in ((1, flex.flex), (2, attention.per_document)):
        monkeypatch.setattr(attention_ranking, "cache_root", lambda step=step: tmp_path / str(step))
        monkeypatch.setattr(attention_ranking, "_time_kernel", lambda kernel, *_, slow=slow: 2 if kernel is slow else 1)
        jobs.fit(config, stop_at=step)
    assert jobs.said(config).count("Kernels: no padding, attention per document") == 2


def test_deterministic_mode_takes_the_first_kernel_untimed_and_ends_with_the_run(setup, monkeypatch):
    from torch._inductor import config as inductor

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    said = same_step(setup, "llama", attention=["flex", "per_document"], deterministic=True)
    assert "FlexAttention" in said and " ms" not in said

    def settings():
        variables = [os.environ.get(name) for name in ("CUBLAS_WORKSPACE_CONFIG", "TORCHINDUCTOR_CACHE_DIR")]
        return torch.get_deterministic_debug_mode(), inductor.deterministic, *variables

    before = settings()
    with hardware.process_settings(torch.device("cpu"), schema.Layout(kernels={"deterministic": True})):
        assert settings() == (2, True, ":4096:8", os.path.join(os.environ["SAMESTEP_CACHE"], "compiled"))
    assert settings() == before and before[:2] == (0, False)


def _check_freed_memory():
    import psutil

    def resident_mib():
        return psutil.Process().memory_info().rss >> 20

    with hardware.process_settings(torch.device("cpu"), schema.Layout()):
        block = torch.ones(1 << 26)  # 256 MiB
        holding = resident_mib()
        del block
        assert resident_mib() > holding - 32
    assert resident_mib() < holding - 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_freed_memory_is_kept_during_a_run_and_given_back_after_it():
    """It needs a fresh process, because the state of this one's heap depends on the tests that ran before."""
    with jobs.Job(1, _check_freed_memory, variables=[{}]) as job:
        assert job.statuses() == [0], job.said()


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3", {"Qwen3RMSNorm", "Qwen3Attention"}),
        ("gemma2", {"Gemma2Attention"}),  # its norms multiply by 1 + weight
        ("gpt2", set()),
    ],
)
def test_fusable_layers_are_recognized_by_what_they_compute(family, expected):
    model = Architecture(families.config_of(family), None, "").meta_model()
    assert {type(module).__name__ for module, _ in layers.fused(model, "lean")} == expected


def test_an_interleaved_rope_is_not_replaced():
    from transformers.models.cohere.modeling_cohere import CohereAttention

    assert layers._with_rope(CohereAttention.forward, norm_rope.rope) is None


@pytest.mark.parametrize("trains", [True, False])
def test_lean_layers_equal_the_plain_ones(trains):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    torch.manual_seed(0)
    hidden, weight = (torch.randn(2, 7, 3, 8) + 2).requires_grad_(), torch.randn(8, requires_grad=trains)
    cos, sin = torch.randn(2, 2, 7, 8)
    results = []
    for norm, rope in (
        (norm_rope.rms_norm, norm_rope.rope),
        (lambda x, w, e: F.rms_norm(x, (8,), w, e), apply_rotary_pos_emb),
    ):
        heads = norm(hidden.transpose(1, 2), weight, 0.1)
        output = torch.cat(rope(heads, heads[:, :1], cos, sin), dim=1)
        results.append(
            dict(enumerate([output, *torch.autograd.grad(output.sin().sum(), [hidden, weight][: 1 + trains])]))
        )
    plain.assert_close(*results)


def test_a_missing_package_is_named(setup, monkeypatch):
    monkeypatch.setattr("samestep.engine.kernel_selection.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"samestep\[liger\]"):
        jobs.fit(setup(DOCUMENTS, layout__kernels={"layers": "liger"}))


def test_unavailable_options_warn_with_their_requirements(setup):
    said = same_step(setup, "llama", cuda_graphs=True, merge_products=True)
    assert "warning: Not using layout.kernels.merge_products, which needs layout.compile=true" in said
    assert "cuda_graphs, which needs layout.compile=true and a single GPU and half precision" in said


def test_boundaries_are_filled_with_empty_documents_for_cuda_graphs():
    bounds = torch.tensor([0, 3, 9], dtype=torch.int32)
    token = packed.document_multiple.set(8)
    with packed.packed_documents(attention.AttentionMask(bounds, bounds, 6)):
        sees = packed._visibility(config=None)
    packed.document_multiple.reset(token)
    assert sees.boundaries.tolist() == [0, 3, 9, 9, 9, 9, 9, 9]
    assert flex.earliest_seen(torch.arange(9), sees).tolist() == [0] * 3 + [3] * 6


def test_only_a_long_run_on_a_gpu_is_compiled():
    cost = Cost.of(Architecture(LlamaConfig(), None, "").meta_model())  # 7B: some 9 s a step

    def compiles(device, processes, steps):
        load = types.SimpleNamespace(cost=cost, device=device, processes=processes, longest_row=4096, rows_per_step=16)
        return worth_compiling(load, steps)

    assert compiles("cuda", 1, 100) and compiles("cuda", 16, 10_000)
    assert not (compiles("cuda", 1, 10) or compiles("cuda", 16, 100) or compiles("cpu", 1, 10_000))
