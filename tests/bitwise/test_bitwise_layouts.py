"""With `train.bitwise`, every layout gives the same bits."""

from pathlib import Path
from unittest import mock

import pytest
import same_bits
import torch
from same_bits import assert_same_on, configure
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from samestep import Callback, RunError

import jobs
import layouts
import plain
from jobs import slow

DROPOUT = {"model__overrides": {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}}
LORA = {"rank": 4, "dropout": 0.1}
WIDE = {"model__init": "random", "model__overrides": {"intermediate_size": 130}}  # enough for 8-bit state
BF16 = {"train__precision": "bf16"}
THREE = {"shard": 3, "recompute": "full", "micro_batch_tokens": 48}


def test_one_to_four_processes_export_the_same_bytes(setup):
    config = configure(setup, family="gpt2", data__eval=0.3, **DROPOUT)
    others = {"shard": 2, "micro_batch_tokens": 4096}, THREE, {"replicate": 2, "shard": 2, "reshard": True}
    assert_same_on(config, *others)
    assert same_bits.weights_hash(config) in Path(config["output"], "model", "README.md").read_text()
    assert "depend on the layout" not in jobs.said(config)


def test_the_gradient_is_that_of_plain_pytorch(setup, model_of):
    config = configure(setup, train__batch_size=22, layout__shard=3, **jobs.KEEP_GRADIENTS)
    same_bits.fit(config)
    loss, norm, gradients = plain.step(model_of("llama"), same_bits.DOCUMENTS)
    plain.assert_close(jobs.gradients(config), gradients)
    (record,) = jobs.records(config)
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss, norm), rel=2e-6)


RECIPES = {
    "lora_in_bf16": ("llama", {"model__lora": LORA, **BF16}, {"recompute": "operations", "shard": 3}),
    "adafactor": ("mixtral", {"optimizer__kind": "adafactor"}, THREE),
}
SLOW_RECIPES = {
    "bf16": ("llama", BF16, THREE),
    "fp16": ("qwen3", {"train__precision": "fp16", "optimizer__lr_at_targets": 100}, {"replicate": 3}),
    "bf16_weights": ("llama", {"train__weight_dtype": "bf16", **BF16}, THREE),
    "sgd": ("phi", {"optimizer__kind": "sgd", "optimizer__momentum": 0.9}, THREE),
    "muon": ("deep_moe", {"optimizer__kind": "muon"}, {"shard": 2}),
    "adamw8bit": ("llama", {"optimizer__kind": "adamw8bit", **WIDE}, THREE),
    "adam": ("gemma2", {"optimizer__kind": "adam"}, THREE),
    "spikes": ("llama", {"optimizer__skip_spikes": 1.01, "train__length": 14}, {"shard": 2}),
    "fp8": ("llama", {"train__precision": "fp8"}, THREE),
    "lora": ("llama", {"model__lora": LORA}, {"shard": 3, "recompute": "selective"}),
    "dora": ("llama", {"model__lora": {"rank": 4, "dora": True}}, THREE),
    "qlora": ("llama", {"model__lora": LORA, "model__quantize": "nf4", **BF16}, THREE),
    "muon_in_bf16": ("mixtral", {"optimizer__kind": "muon", **BF16}, THREE),
    "adafactor_on_experts": ("mixtral", {"optimizer__kind": "adafactor"}, {"replicate": 2, "shard": 2}),
    "packed_rows": ("mistral", {"data__packing": "whole", "train__batch_size": 5}, THREE),
    "by_document": ("llama", {"objective__average": "document"}, THREE),
    "padded": ("bloom", {}, THREE),
    "recurrent": ("qwen3_5_text", {}, THREE),
    "mamba": ("mamba", {}, {"shard": 2}),
    "longrope": ("longrope", {}, THREE),
}


@pytest.mark.parametrize("name", [*RECIPES, *map(slow, SLOW_RECIPES)])
def test_a_recipe_gives_the_same_bits_on_another_layout(setup, name):
    family, settings, layout = (RECIPES | SLOW_RECIPES)[name]
    assert_same_on(configure(setup, family=family, **settings), layout)


@pytest.mark.parametrize(
    ("family", "axes", "settings"),
    [
        slow("llama", {"tensor": 2}, {"optimizer__kind": "adafactor"}),
        slow("gpt2", {"pipeline": 2}, DROPOUT),
        slow("deep", {"pipeline": 3}, {}),
        slow("llama", {"context": 2}, {"model__lora": LORA}),
        slow("qwen3", {"tensor": 4}, {"model__init": "random", "model__overrides": {"num_key_value_heads": 4}}),
        slow("deep_moe", {"tensor": 2}, {"optimizer__kind": "muon"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_the_model_axes_are_fixed_and_the_data_axes_are_free(setup, family, axes, settings):
    fixed = {f"layout__{axis}": degree for axis, degree in axes.items()}
    assert_same_on(configure(setup, family=family, **fixed, **settings), {"shard": 2})


def test_recomputing_by_operation_which_rounds_experts_differently_is_replaced(setup):
    assert_same_on(config := configure(setup, family="gpt_oss", **BF16), layout := {"recompute": "operations"})
    assert "takes layout.recompute=full in place of operations" in jobs.said(same_bits.on_layout(config, layout))


@pytest.mark.slow
def test_ranks_beyond_the_micro_batches_idle_with_a_warning(setup):
    assert_same_on(config := configure(setup, train__micro_batch_tokens="auto"), {"shard": 3})
    assert jobs.said(same_bits.on_layout(config, {"shard": 3})).count("micro-batches for only 2 of 3 ranks") == 1


def test_running_out_of_memory_keeps_the_micro_batches(setup):
    same_bits.fit(reference := configure(setup, "reference", "gpt2", **DROPOUT))
    real, armed = GPT2MLP.forward, []

    def forward(self, hidden):
        if armed and armed.pop():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")
        return real(self, hidden)

    class FailInStepTwo(Callback):
        def on_step_start(self, state):
            armed.extend([True, False, False, False] * (state.step == 1))

    with mock.patch.object(GPT2MLP, "forward", forward):
        jobs.fit(config := configure(setup, "run", "gpt2", **DROPOUT), callbacks=[FailInStepTwo()])
    assert "taking the step again with recompute full, which gives the same result" in jobs.said(config)
    same_bits.assert_same(config, reference)


def test_memory_that_the_micro_batches_cannot_fit_in_names_the_recipes_key(setup):
    with layouts.memory_for(30) as callbacks, pytest.raises(RunError, match=r"lower train\.micro_batch_tokens"):
        jobs.fit(configure(setup), callbacks=callbacks)


def test_the_number_of_threads_changes_no_bit(setup):
    """The model is wide enough for torch to divide its sums and activations, and for its products to be cut."""
    shape = {"hidden_size": 136, "intermediate_size": 523, "num_hidden_layers": 1, "vocab_size": 1003}
    settings = {"model__init": "random", "model__overrides": shape, "train__micro_batch_tokens": 256}
    config = configure(setup, train__batch_size=22, train__length=2, **settings)
    assert_same_on(config, {"shard": 1}, threads=3)
