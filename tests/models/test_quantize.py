"""QLoRA, against peft on weights that bitsandbytes has dequantized."""

import logging
import re
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from samestep import InputError, Trainer
from samestep.checkpoint.run_folder import RunFolder
from samestep.config import load_config
from samestep.distributed import local_part
from samestep.export.convert import export_checkpoint
from samestep.trainer.verify import verify

import building
import jobs
import plain
import quantized

DOCUMENTS = plain.documents([41, 3, 17, 26, 9])
IDS = torch.tensor([DOCUMENTS[2]["input_ids"]])
QLORA = {"model__lora": {"rank": 3, "alpha": 5}, "model__quantize": "nf4"}
TWO_STEPS = jobs.KEEP_GRADIENTS | {"train__length": 2, "optimizer__lr": 1.0}


def base_of(config, **options):
    return quantized.round_to_nf4(plain.load(config["model"]["name"]), **options)


def merge(config, to, precision=None):
    return export_checkpoint(RunFolder(config["output"]).checkpoints.newest(), to, precision, merge=True)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 1, {}),
        ("llama", 2, {"shard": 2, "reshard": True, "recompute": "full"}),
        ("gpt2", 2, {"replicate": 2}),
        ("gpt_oss", 1, {"recompute": "operations"}),
        jobs.slow("qwen2_moe", 2, {"shard": 2}),
        jobs.slow("llama", 3, {"shard": 3}),
        jobs.slow("llama", 1, {"offload": True, "swap_activations": True}),
        jobs.slow("deep", 4, {"pipeline": 2, "context": 2, "pipeline_schedule": "zero_bubble"}),
        jobs.slow("llama", 1, {"compile": True}),
        jobs.slow("mixtral", 1, {"compile": True}),
        jobs.slow("mamba", 1, {}),  # its blocks read the weights of their linear layers directly
    ],
)
def test_gradients_match_peft_on_the_dequantized_base_after_an_evaluation(setup, tmp_path, family, ranks, layout):
    config = setup(DOCUMENTS, family, eval__every=1, **QLORA, **TWO_STEPS)
    config["data"]["eval"], config["layout"] = config["data"]["train"], config["layout"] | layout
    if family == "mamba":
        config["model"]["lora"] = {"rank": 3, "targets": "in_proj"}
    quantized.assert_trains_on(base_of(config), config, DOCUMENTS, ranks)
    assert "are held in NF4" in jobs.said(config) and not re.search("Not (using|compiling)", jobs.said(config))

    trained = peft.PeftModel.from_pretrained(base_of(config), Path(config["output"], "model"))
    merged = plain.load(merge(config, tmp_path / "merged"))
    torch.testing.assert_close(merged(IDS).logits, trained(IDS).logits, rtol=1e-4, atol=2e-5)
    assert jobs.column(config, "loss", "eval")[-1] == pytest.approx(plain.loss_of(merged, DOCUMENTS)[0].item(), 2e-5)


def test_a_resume_is_exact_and_keeps_the_base_quantized(setup):
    settings = QLORA | {"train__length": 4, "train__precision": "bf16"}
    whole, resumed = (setup(DOCUMENTS, output=name, **settings) for name in ("whole", "resumed"))
    jobs.fit(whole)
    jobs.fit(resumed, stop_at=2)
    with pytest.raises(InputError, match=r"was trained with model\.quantize = nf4"):
        jobs.fit(resumed | {"model": resumed["model"] | {"quantize": None}}, accept_changes=True)
    jobs.fit(resumed)
    jobs.assert_identical(jobs.stored(resumed), jobs.stored(whole))
    assert jobs.column(whole, "loss")[-1] < jobs.column(whole, "loss")[0]


def test_a_random_base_is_stored_in_4_bits_and_resumes_on_other_processes(setup, tmp_path):
    settings = QLORA | {"train__length": 3, "model__init": "random"}
    whole, moved = (setup(DOCUMENTS, output=name, **settings) for name in ("whole", "moved"))
    whole["data"]["eval"] = whole["data"]["train"]
    jobs.fit(whole)
    jobs.fit(moved, 2, stop_at=2)
    jobs.fit(moved)
    packed = jobs.stored(moved, "model/", "_packed")
    assert len(packed) == 14
    jobs.assert_identical(packed, jobs.stored(whole, "model/", "_packed"))
    assert jobs.column(moved, "loss") == pytest.approx(jobs.column(whole, "loss"), rel=1e-5)
    loss, _ = plain.loss_of(plain.load(tmp_path / "whole" / "model"), DOCUMENTS)
    assert jobs.column(whole, "loss", "eval") == pytest.approx([loss.item()], rel=2e-5)


def test_a_layer_that_trains_in_full_is_not_quantized(setup, tmp_path):
    config = setup(DOCUMENTS, model__keep_trainable="*.1.mlp.up_proj.*", **QLORA, **TWO_STEPS)
    jobs.fit(config)
    base = base_of(config, leave_out=["1.mlp.up_proj"])
    assert jobs.column(config, "loss")[0] == pytest.approx(plain.loss_of(base, DOCUMENTS)[0].item(), rel=2e-6)
    trained, merged = (
        peft.PeftModel.from_pretrained(base, tmp_path / "run" / "model"),
        merge(config, tmp_path / "merged"),
    )
    torch.testing.assert_close(plain.load(merged)(IDS).logits, trained(IDS).logits, rtol=1e-4, atol=2e-5)


def _held_bytes(config):
    weights = building.setup_of(config)[0].engine.model.tensors()
    return sum(local_part(weight).nbytes for name, weight in weights.items() if "base_layer" in name)


def test_each_rank_holds_its_shard_of_the_4_bit_weights(setup, model_of, tmp_path):
    plain.load(model_of("llama")).bfloat16().save_pretrained(tmp_path / "half")
    config = setup(DOCUMENTS, model__name=str(tmp_path / "half"), **QLORA)
    weights = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 48)
    assert jobs.on_ranks(2, _held_bytes, config) == [weights * 4.25 / 8 / 2] * 2


def test_the_adapter_gives_the_trained_model_on_the_4_bit_layers_of_transformers(setup, tmp_path):
    config = setup(DOCUMENTS, **QLORA, **TWO_STEPS)
    jobs.fit(config)
    in_nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(config["model"]["name"], quantization_config=in_nf4, device_map="cpu")
    # In eval mode, bitsandbytes changes to a less exact kernel on some CPUs.
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "model").train()
    merged = plain.load(merge(config, tmp_path / "merged"))
    torch.testing.assert_close(theirs(IDS).logits, merged(IDS).logits, rtol=1e-4, atol=2e-5)


def test_merging_says_how_far_the_export_is_from_the_trained_model(setup, tmp_path, caplog):
    config = setup(DOCUMENTS, **QLORA, **TWO_STEPS)
    jobs.fit(config)
    exact = plain.load(merge(config, tmp_path / "exact"))
    with caplog.at_level(logging.INFO, "samestep"):
        rounded = plain.load(merge(config, tmp_path / "rounded", "bf16"))
    models = exact, rounded, base_of(config), plain.load(config["model"]["name"])
    exact, rounded, base, original = (
        torch.cat([weight.flatten() for name, weight in model.named_parameters() if "proj" in name]) for model in models
    )
    error = (rounded - exact).norm()
    expected = error / exact.norm(), error / (exact - base).norm(), (base - original).norm() / original.norm()
    (message,) = (message for message in caplog.messages if message.startswith("Merged"))
    assert re.findall(r"[\d.]+%", message) == [f"{expected[0]:.3%}", f"{expected[1]:.1%}", f"{expected[2]:.1%}"]


def test_dpo_compares_with_the_quantized_base(setup, tmp_path):
    pairs = [
        {"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(DOCUMENTS[1:3], DOCUMENTS[3:], strict=True)
    ]
    settings = QLORA | {"objective__kind": "dpo", "train__length": 2}
    jobs.fit(setup(pairs, output="unquantized", **settings | {"model__quantize": None}))  # this fills the cache
    jobs.fit(config := setup(pairs, **settings))
    first, second = jobs.column(config, "loss")
    assert first == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5) and second < first
    assert verify(load_config(config), steps=2).agrees


def _verify(config):
    return verify(load_config(config), steps=2)


def test_verify_agrees_on_two_processes(setup):
    verdict = jobs.on_ranks(2, _verify, setup(DOCUMENTS, **QLORA))[0]
    assert verdict.agrees and len(verdict.differences) == 28


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__lora": None}, "needs model.lora"),
        ({"layout__tensor": 2}, "model.quantize does not work with layout.tensor = 2"),
        ({"layout__expert": 2}, "model.quantize does not work with layout.expert = 2"),
        ({"layout__blocks": ["model.layers.*"]}, "model.quantize does not work with layout.blocks"),
        ({"train__precision": "fp8"}, "model.quantize does not work with train.precision = fp8"),
    ],
)
def test_settings_that_cannot_take_4_bit_weights_are_refused(setup, settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(setup(DOCUMENTS, **QLORA | settings))
