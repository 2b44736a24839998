"""LoRA and freezing, against plain peft."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from samestep import InputError, Trainer
from samestep.checkpoint.run_folder import RunFolder
from samestep.config import load_config
from samestep.config.schema import Model
from samestep.export.convert import export_checkpoint
from samestep.inference import sample
from samestep.models.architecture import Architecture
from samestep.models.trainable import choose_trainable

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 26, 9])
LORA = {"rank": 3, "alpha": 5}
IDS = torch.tensor([DOCUMENTS[2]["input_ids"]])


def in_peft(config, folder=None):
    adapter = folder or Path(config["output"], "model")
    return peft.PeftModel.from_pretrained(plain.load(config["model"]["name"]), adapter, is_trainable=True)


def merge(config, to):
    return export_checkpoint(RunFolder(config["output"]).checkpoints.newest(), to, merge=True)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        *[("llama", 1), ("llama", 2), ("gpt2", 1), ("phi", 1), ("qwen2_moe", 1), ("llama4", 1)],
        *[("qwen3_5_text", 1), ("nemotron_h", 1), jobs.slow("qwen3_next", 2), jobs.slow("lfm2", 2)],
    ],
)
def test_gradients_and_both_exports_match_peft(setup, tmp_path, family, ranks):
    """The second step is compared, since in the first B is zero and so is A's gradient."""
    settings = jobs.KEEP_GRADIENTS | {"train__length": 2, "optimizer__lr": 1.0}
    config = setup(DOCUMENTS, family, model__lora=LORA, **settings)
    jobs.fit(config, ranks, stop_at=1)
    first, model = jobs.gradients(config), in_peft(config, Trainer(config).export(tmp_path / "first"))
    jobs.fit(config, ranks)
    loss, _ = plain.loss_of(model, DOCUMENTS)
    (loss + getattr(model.config, "router_aux_loss_coef", 0) * plain.imbalance(model, DOCUMENTS)[0]).backward()
    expected = {name: p.grad for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    assert all(gradient.any() for gradient in expected.values())
    plain.assert_close({name: both - 0.5 * first[name] for name, both in jobs.gradients(config).items()}, expected)
    assert jobs.column(config, "loss") == pytest.approx(
        [plain.step(config["model"]["name"], DOCUMENTS)[0], loss.item()]
    )
    buffers = dict(model.base_model.model.named_buffers())  # a checkpoint has those too
    assert jobs.stored(config, "model/").keys() - buffers.keys() == expected.keys()
    assert "chunked loss" in jobs.said(config) and "no padding" in jobs.said(config)

    merged = plain.load(merge(config, tmp_path / "merged"))
    torch.testing.assert_close(merged(IDS).logits, in_peft(config)(IDS).logits, rtol=1e-4, atol=2e-5)
    (record,) = jobs.evaluate(config | {"data": config["data"] | {"eval": config["data"]["train"]}})
    assert record["loss"] == pytest.approx(plain.loss_of(merged, DOCUMENTS)[0].item(), rel=2e-5)


def test_adapters_start_from_the_seed_and_their_name(setup):
    def start(output, ranks=1, seed=0, **lora):
        config = setup(DOCUMENTS, output=output, seed=seed, model__lora=LORA | lora, optimizer__lr=0)
        jobs.fit(config, ranks)
        return {name: t for name, t in jobs.stored(config, "model/").items() if "lora_A" in name}

    everywhere, few, other = start("all"), start("few", ranks=2, targets="v_proj"), start("other", seed=1)
    assert len(few) == 2
    jobs.assert_identical(few, {name: everywhere[name] for name in few})
    assert len({t[0, 0].item() for t in [*everywhere.values(), *other.values()]}) == 28
    assert all(0.8 < t.abs().max() * t.shape[1] ** 0.5 <= 1 for t in everywhere.values())


def test_a_resume_is_exact_and_notices_other_base_weights(setup, model_of, tmp_path):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    settings = {"model__name": str(base), "model__lora": LORA | {"dropout": 0.2}, "train__precision": "bf16"}
    whole, config = (setup(DOCUMENTS, output=name, train__length=4, **settings) for name in ("whole", "run"))
    jobs.fit(whole)
    jobs.fit(config, stop_at=2)

    model = plain.load(base)
    model.model.layers[1].mlp.up_proj.weight.data[5, 7] *= 1 + 2**-20
    model.save_pretrained(base)
    for use in (lambda: jobs.fit(config), lambda: merge(config, tmp_path / "merged")):
        with pytest.raises(InputError, match="are not those that the adapter"):
            use()
    assert not (tmp_path / "merged").exists()

    shutil.rmtree(base)
    plain.load(model_of("llama")).save_pretrained(base, max_shard_size="20KB")  # other files, the same weights
    for lora in (None, LORA | {"targets": "q_proj"}):
        with pytest.raises(InputError, match=r"was trained with model\.lora = "):
            jobs.fit(config | {"model": config["model"] | {"lora": lora}}, accept_changes=True)
    jobs.fit(config)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))


def test_weights_kept_trainable_travel_with_the_adapter(setup, tmp_path):
    parts = {"model__freeze": "layer 0", "model__keep_trainable": ["head", "*norm*", "*.1.mlp.up_proj.*"]}
    config = setup(DOCUMENTS, model__lora=LORA, train__length=2, **parts)
    jobs.fit(config)
    names = jobs.stored(config, "model/")
    assert (len(names), sum("lora" in name for name in names)) == (12 + 1 + 5 + 1, 12)
    adapter = tmp_path / "run" / "model"
    logits = in_peft(config)(IDS).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(adapter)(IDS).logits, logits)
    torch.testing.assert_close(plain.load(merge(config, adapter))(IDS).logits, logits)
    assert not list(adapter.glob("adapter_*"))


def test_a_run_at_a_url_samples_as_its_adapter_does(setup, tmp_path):
    settings = {"model__tokenizer": "bytes", "model__lora": LORA, "train__length": 2}
    base = AutoConfig.from_pretrained(setup([])["model"]["name"], vocab_size=258)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(base).save_pretrained(tmp_path / "base")
    config = setup([{"text": "abcabc"}], model__name=str(tmp_path / "base"), **settings)
    config["output"] = f"memory://{tmp_path.name}/run"
    jobs.fit(config)
    adapter = Trainer(config).export(tmp_path / "adapter")
    assert sample(config["output"], "ab", 8, 1.0, 0) == sample(str(adapter), "ab", 8, 1.0, 0) != "ab"
    with pytest.raises(InputError, match="is not a run folder"):
        sample(f"memory://{tmp_path.name}/nothing", "ab", 8, 1.0, 0)


def test_a_random_base_is_stored_and_exported_merged(setup, tmp_path):
    config = setup(DOCUMENTS, model__lora=LORA, model__init="random", train__length=2)
    config["data"]["eval"] = config["data"]["train"]
    jobs.fit(config, stop_at=1)
    jobs.fit(config)
    loss, _ = plain.loss_of(plain.load(tmp_path / "run" / "model"), DOCUMENTS)
    assert jobs.column(config, "loss", "eval") == pytest.approx([loss.item()], rel=2e-5)


def test_a_changed_adapter_setting_is_recorded(setup):
    config = setup(DOCUMENTS, model__lora=LORA, train__length=2)
    jobs.fit(config, stop_at=1)
    config["model"]["lora"] = LORA | {"dropout": 0.1}
    jobs.fit(config, accept_changes=True)
    ((before, after),) = jobs.records(config, "change")[0]["changes"].values()
    assert (before["dropout"], after["dropout"]) == (0, 0.1)
    written = json.loads(Path(config["output"], "model", "adapter_config.json").read_text())
    assert (written["r"], written["lora_alpha"], len(written["target_modules"])) == (3, 5, 7)


def trainable(folder, **settings):
    spec = Model(name=folder, **settings)
    model = Architecture.load(spec).meta_model()
    choose_trainable(model, spec, new_tokens=False)
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("family", "freeze", "keep", "frozen"),
    [
        ("gpt2", "embeddings", [], ["wte", "wpe"]),
        ("llama", "head", [], ["embed_tokens"]),  # tied
        ("phi", "head", [], ["lm_head"]),
        ("gpt2", "layers 0-1", "last 1 layer", [".h.0."]),
        ("qwen3", ["layers 1", "embeddings"], "*.self_attn.*", ["embed_tokens", ".1.mlp.", ".1.input_", ".1.post_"]),
    ],
)
def test_freezing_by_shorthand_respects_keep_trainable(model_of, family, freeze, keep, frozen):
    expected = {name for name in trainable(model_of(family)) if not any(part in name for part in frozen)}
    assert trainable(model_of(family), freeze=freeze, keep_trainable=keep) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "q_proj"}, r"matches no parameter; did you mean '\*q_proj\*'"),
        ({"freeze": "layers 1-2"}, "which has layers 0-1"),
        ({"freeze": "*"}, "leaves no parameter"),
        ({"freeze": "*", "keep_trainable": "embedings"}, "model.keep_trainable: .* did you mean embeddings"),
        ({"lora": {"targets": ["q_proj", "vproj"]}}, "'vproj' matches no layer .* did you mean v_proj"),
        ({"lora": {"targets": "lm_head"}}, "model.keep_trainable trains one in full"),
        ({"lora": {}, "freeze": "*"}, "no layer to adapt"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(model_of, settings, message):
    with pytest.raises(InputError, match=message):
        trainable(model_of("llama"), **settings)


def test_keep_trainable_needs_something_frozen():
    with pytest.raises(InputError, match="keep_trainable makes exceptions"):
        load_config(None, ["model.keep_trainable=head"])


def test_an_adapter_that_its_layer_bypasses_is_named(caplog):
    config = AutoConfig.for_model("mamba", vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=1)
    spec = load_config({"model": {"lora": {"rank": 2, "targets": ["dt_proj", "in_proj"]}}}).model
    choose_trainable(Architecture(config, None, "").meta_model(), spec, False)
    assert "backbone.layers.0.mixer.dt_proj" in caplog.text and "mixer.in_proj" not in caplog.text
