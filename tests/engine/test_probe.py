"""The start-up check: a kernel that is wrong or fails is replaced, and the step is still right."""

import pytest
import torch
from transformers import AttentionInterface

from samestep.config.schema import Model
from samestep.data.collate import collate
from samestep.kernels import attention, cross_entropy
from samestep.models import packed
from samestep.models.architecture import Architecture
from samestep.models.hybrid import HybridLayers
from samestep.models.network import Kernels, Network

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 26])


def sabotaged_fit(config, sabotage):
    with pytest.MonkeyPatch.context() as patch:
        sabotage(patch)
        jobs.fit(config)


def run(setup, family, sabotage, ranks=1, **settings):
    config = setup(DOCUMENTS, family, **settings, **jobs.KEEP_GRADIENTS)
    jobs.on_ranks(ranks, sabotaged_fit, config, sabotage)
    plain.assert_close(jobs.gradients(config), plain.step(config["model"]["name"], DOCUMENTS)[2])
    return jobs.said(config)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe"])
def test_changing_one_document_does_not_change_its_neighbours_logits(model_of, family):
    network = Network(plain.load(model_of(family)), longest_document=48)
    network.use(Kernels("packed"))

    def logits_of_second(first):
        pair = [
            (torch.tensor(d["input_ids"]).numpy(), torch.tensor(d["weights"]).numpy()) for d in (first, DOCUMENTS[2])
        ]
        return network(collate(pair, "packed"), lambda head: head.logits)[0, -17:]

    torch.testing.assert_close(logits_of_second(DOCUMENTS[0]), logits_of_second(DOCUMENTS[4]), rtol=0, atol=2e-6)


def trust_every_config(patch):
    patch.setattr("samestep.engine.kernel_selection.known_obstacle", lambda model: None)
    patch.setattr(HybridLayers, "of", lambda model: None)  # so that LFM2's convolutions cross the boundaries


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_leak_that_no_config_shows_is_found(setup, ranks):
    assert "cannot be packed (its documents see each other)" in run(setup, "lfm2", trust_every_config, ranks)


def test_even_a_faint_leak_in_bf16_is_found(setup, monkeypatch):
    trust_every_config(monkeypatch)
    config = setup(DOCUMENTS, "lfm2", model__init="random", train__precision="bf16")
    jobs.fit(config)
    assert "its documents see each other" in jobs.said(config)


def test_a_query_scale_by_position_that_the_probe_would_miss_rules_out_packing(model_of):
    spec = Model(name=model_of("llama4"), overrides={"attn_temperature_tuning": True})
    assert "place in the row" in packed.known_obstacle(Architecture.load(spec).meta_model())


def flash_that(kernel):
    def sabotage(patch):
        patch.setattr(attention, "is_available", lambda name, device, dtype: name == "flash")
        patch.setitem(AttentionInterface._global_mapping, packed.registered_as("flash"), packed._adapted(kernel))

    return sabotage


def wrong_gradient(patch):
    def kernel(query, *rest):
        return attention.per_document(query * 1.5 - query.detach() * 0.5, *rest)

    flash_that(kernel)(patch)


def no_such_kernel(patch):
    flash_that(attention.flash)(patch)  # the real one, which has no CPU build


def fails_without_gradients(patch):
    flash_that(lambda *arguments: attention.per_document(*arguments) if torch.is_grad_enabled() else 1 / 0)(patch)


def wrong_without_gradients(patch):
    flash_that(lambda *arguments: attention.per_document(*arguments) * (1 if torch.is_grad_enabled() else -3))(patch)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("sabotage", [wrong_gradient, no_such_kernel, fails_without_gradients, wrong_without_gradients])
def test_bad_flash_attention_is_replaced(setup, sabotage, ranks):
    said = run(setup, "llama", sabotage, ranks, layout__micro_batch_tokens=48, layout__reshard=True)
    assert "warning: Not using variable-length flash attention" in said
    assert "Kernels: no padding, attention per document, chunked loss" in said


def test_a_wrong_loss_kernel_is_replaced(setup):
    score = cross_entropy._score

    def wrong(*arguments):
        losses, hits, gradient = score(*arguments)
        return losses, hits, gradient * 1.02

    said = run(setup, "llama", lambda patch: patch.setattr(cross_entropy, "_score", wrong))
    assert "warning: Not using the chunked loss: the result differs" in said
    assert "no padding, attention per document, full logits" in said


def test_a_run_continues_uncompiled_when_the_compiler_fails(setup):
    def no_compiler(*arguments, **options):
        raise RuntimeError("no C++ compiler")

    said = run(setup, "llama", lambda patch: patch.setattr(torch, "compile", no_compiler), layout__compile=True)
    assert "warning: Not compiling: no C++ compiler" in said


def test_logits_with_an_unknown_transformation_are_computed_in_full(setup, monkeypatch):
    from transformers import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def bent(self, input_ids, attention_mask=None, position_ids=None, use_cache=None):
        output = forward(self, input_ids, attention_mask, position_ids, use_cache=use_cache)
        output.logits = output.logits.clamp(max=30)  # which small weights never reach
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", bent)
    assert "warning: Computing full logits" in run(setup, "llama", lambda patch: None)
