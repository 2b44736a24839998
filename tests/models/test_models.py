"""Loading, initializing and exporting models."""

import json
import logging
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from samestep import InputError, Trainer
from samestep.config.schema import Model
from samestep.models.architecture import Architecture
from samestep.models.pretrained import pretrained_weights
from samestep.models.random_weights import random_weights

import families
import jobs
import plain

DOCUMENTS = plain.documents([21, 9, 14])
EVERY_FAMILY = [jobs.slow(family) if family in families.SLOW else family for family in families.FAMILIES]
UNTRAINED = {"optimizer__lr": 0, "train__length": 1}


def logits(folder):
    with torch.no_grad():
        return plain.load(folder)(torch.tensor([DOCUMENTS[0]["input_ids"]]), use_cache=False).logits


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_loading_and_exporting_leaves_the_weights_unchanged(setup, family):
    config = setup(DOCUMENTS, family, **UNTRAINED)
    jobs.fit(config, ranks=3 if family in ("gemma2", "mixtral") else 1)
    source, export = config["model"]["name"], f"{config['output']}/model"
    jobs.assert_identical(load_file(f"{export}/model.safetensors"), load_file(f"{source}/model.safetensors"))
    assert torch.equal(logits(export), logits(source))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_random_weights_are_distributed_as_transformers_own(family):
    torch.manual_seed(0)
    theirs = dict(AutoModelForCausalLM.from_config(families.config_of(family)).named_parameters())
    ours = dict(random_weights(Architecture(families.config_of(family), None, "").meta_model(), seed=0))
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        if weight.min() == weight.max():
            assert torch.equal(ours[name], weight), name
        elif weight.numel() >= 500:
            assert ours[name].std().item() == pytest.approx(weight.std().item(), rel=0.15), name


@pytest.mark.parametrize("family", [jobs.slow("llama"), jobs.slow("gpt2"), "mixtral"])
def test_random_weights_depend_on_the_seed_and_not_on_the_layout(setup, tmp_path, family):
    families.config_of(family).save_pretrained(tmp_path / "config_only")

    def start(output, ranks=1, **settings):
        model = {"model__name": str(tmp_path / "config_only"), "model__init": "random"}
        config = setup(DOCUMENTS, output=output, **model, **settings, **UNTRAINED)
        jobs.fit(config, ranks)
        return jobs.stored(config, "model/")

    one = start("one")
    jobs.assert_identical(start("three", 3), one)
    jobs.assert_identical(start("both", 4, layout__replicate=2), one)
    drawn = [name for name in one if one[name].ndim > 1]
    assert len({one[name].flatten()[-1].item() for name in drawn}) == len(drawn)
    other = start("other", seed=1)
    assert not any(torch.equal(other[name], one[name]) for name in drawn)


@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16"), (2, "fp32"), (3, "bf16")])
def test_tied_weights_stay_tied(setup, ranks, precision):
    config = setup(DOCUMENTS, train__length=3, train__precision=precision, data__eval=0.3)
    jobs.fit(config, ranks)
    assert "model/lm_head.weight" not in jobs.stored(config)
    export = plain.load(f"{config['output']}/model")
    assert export.lm_head.weight is export.model.embed_tokens.weight
    # Had the two drifted apart in the run, the one stored copy could not give the run's own loss.
    (again,) = jobs.evaluate(config, ranks)
    assert again["loss"] == pytest.approx(jobs.column(config, "loss", "eval")[-1], rel=2e-5)


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_only_one_full_block_is_in_memory_at_a_time(model_of, init):
    meta_model = Architecture.load(Model(name=model_of("mixtral"))).meta_model()
    assert all(parameter.is_meta for parameter in meta_model.parameters())
    weights = random_weights(meta_model, 0) if init == "random" else pretrained_weights(meta_model, model_of("mixtral"))
    for _ in weights:
        held = {name.split(".")[2] for name, p in meta_model.named_parameters() if not p.is_meta and "layers" in name}
        assert len(held) <= 1
    assert all(parameter.is_meta for parameter in meta_model.parameters())


def test_a_half_precision_export_keeps_what_the_model_wants_in_fp32(setup, monkeypatch):
    monkeypatch.setattr("transformers.LlamaForCausalLM._keep_in_fp32_modules_strict", ["model.norm"])
    config = setup(DOCUMENTS, train__precision="bf16")
    jobs.fit(config)
    exported = load_file(f"{config['output']}/model/model.safetensors")
    assert [name for name, tensor in exported.items() if tensor.dtype == torch.float32] == ["model.norm.weight"]


def test_sharded_weights_files_load_and_export(setup, model_of, tmp_path, monkeypatch):
    plain.load(model_of("qwen2_moe")).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    monkeypatch.setattr("samestep.export.weights.SHARD_BYTES", 20_000)
    config = setup(DOCUMENTS, model__name=str(tmp_path / "shards"), **UNTRAINED)
    jobs.fit(config)
    assert len(list(Path(config["output"], "model").glob("model-*.safetensors"))) > 1
    assert torch.equal(logits(f"{config['output']}/model"), logits(model_of("qwen2_moe")))


def test_an_old_gpt2_file_without_its_prefix(setup, model_of, tmp_path):
    model = plain.load(model_of("gpt2"))
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.transformer.state_dict(), tmp_path / "old" / "pytorch_model.bin")
    config = setup(DOCUMENTS, model__name=str(tmp_path / "old"), **UNTRAINED)
    jobs.fit(config)
    assert torch.equal(logits(f"{config['output']}/model"), logits(model_of("gpt2")))


def test_fewer_layers_are_reported_and_more_are_refused(setup, model_of, caplog):
    def load(family, **overrides):
        meta_model = Architecture.load(Model(name=model_of(family), overrides=overrides)).meta_model()
        return dict(pretrained_weights(meta_model, model_of(family)))

    with caplog.at_level(logging.WARNING):
        assert not any("layers.1" in name for name in load("gemma2", num_hidden_layers=1))
    assert "no place for: model.layers.1" in caplog.text
    with pytest.raises(InputError, match=r"no weights for model\.layers\.2"):
        load("llama", num_hidden_layers=3)
    with pytest.raises(InputError, match=r"has the shape \(101, 32\)"):
        load("llama", vocab_size=200)
    with pytest.raises(InputError, match="did you mean num_hidden_layers"):
        load("llama", num_hiden_layers=1)


def test_a_tie_that_the_file_contradicts_is_refused(setup, model_of, tmp_path):
    families.config_of("llama").save_pretrained(tmp_path / "odd")
    weights = load_file(f"{model_of('llama')}/model.safetensors")
    save_file(weights | {"lm_head.weight": torch.zeros(101, 32)}, tmp_path / "odd" / "model.safetensors")
    with pytest.raises(InputError, match="tie_word_embeddings=false"):
        jobs.fit(setup(DOCUMENTS, model__name=str(tmp_path / "odd")))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (None, "has no config.json"),
        ("{", "not valid JSON"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "set model.trust_remote_code=true"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "is quantized with"),
        (families.config_of("llama").to_dict(), "has no weights; set model.init=random"),
    ],
)
def test_folders_that_are_not_models_are_refused(setup, write, written, message):
    content = written if isinstance(written, str) else json.dumps(written)
    folder = os.path.dirname(write(f"model/{'config.json' if written else 'notes.txt'}", content))
    with pytest.raises(InputError, match=message):
        jobs.fit(setup(DOCUMENTS, model__name=folder))


def test_documents_past_the_learned_positions_are_refused(setup):
    with pytest.raises(InputError, match=r"data\.seq_len=64"):
        jobs.fit(setup(plain.documents([70]), "gpt2", data__seq_len=80))
    assert jobs.fit(setup(plain.documents([70], masked=False), "gpt2", data__seq_len="auto")).tokens == 64


def test_a_model_that_reads_ahead_is_refused(setup, tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    AutoConfig.for_model("bert", vocab_size=101, **shape).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="depend on later tokens"):
        jobs.fit(setup(DOCUMENTS, model__name=str(tmp_path / "bert"), model__init="random"))


def test_exporting_keeps_the_users_files_and_refuses_foreign_folders(setup, write, tmp_path):
    trainer = Trainer(setup(DOCUMENTS))
    assert torch.equal(logits(trainer.export(tmp_path / "out")), logits(trainer.config.model.name))
    notes = Path(write("out/notes.md", "mine"))
    trainer.fit()
    assert torch.equal(logits(trainer.export(tmp_path / "out")), logits(tmp_path / "run" / "model"))
    assert notes.read_text() == "mine"
    with pytest.raises(InputError, match="is not an export"):
        trainer.export(trainer.config.model.name)


SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SHAPE, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 101, "sliding_window": 7}
VISION = {**SHAPE, "image_size": 16, "patch_size": 4}
KINDS = ["sliding_attention", "full_attention"] * 2
GEMMA4 = {"num_hidden_layers": 4, "layer_types": KINDS, "num_kv_shared_layers": 2, "global_head_dim": 16}
GEMMA4 |= {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8}


@pytest.mark.parametrize(
    ("kind", "fields", "ranks"),
    [
        (
            "gemma3",
            {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
            2,
        ),  # layers that never run
        ("gemma4_text", TEXT | GEMMA4, 1),  # settings that vary by layer
        (
            "xglm",
            {"d_model": 32, "ffn_dim": 48, "num_layers": 2, "attention_heads": 4, "vocab_size": 101},
            1,
        ),  # a table
        ("apertus", {**SHAPE, "vocab_size": 101}, 1),  # weights that only the constructor sets
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusual_models_learn_in_bf16(setup, tmp_path, kind, fields, ranks):
    AutoConfig.for_model(kind, **fields).save_pretrained(tmp_path / kind)
    settings = {"train__precision": "bf16", "train__length": 10, "layout__micro_batch_tokens": 48}
    config = setup(plain.documents([40] * 4), model__name=str(tmp_path / kind), model__init="random", **settings)
    jobs.fit(config, ranks)
    losses = jobs.column(config, "loss")
    assert losses[-1] < 0.9 * losses[0]
    assert kind == "xglm" or "no padding" in jobs.said(config)


def test_configs_that_cannot_run_are_refused(setup):
    with pytest.raises(InputError, match="cannot run this model"):
        jobs.fit(setup(DOCUMENTS, model__init="random", model__overrides={"num_key_value_heads": 3}))
    with pytest.raises(InputError, match="decoder_layerdrop=0"):
        jobs.fit(setup(DOCUMENTS, "bart", model__overrides={"decoder_layerdrop": 0.3}), ranks=2)
