"""DoRA, and going on from a stored adapter, against plain peft."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F

from samestep import InputError, Trainer
from samestep.config.schema.model import Lora
from samestep.models import lora

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 26, 9])
IDS = torch.tensor([DOCUMENTS[2]["input_ids"]])


def peft_adapter(base, folder, **options):
    """An adapter that peft has written, with every tensor away from its initial value."""
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(plain.load(base), peft.LoraConfig(**settings | options))
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(folder)
    return model


def gradients_of(model, loss):
    loss.backward()
    trained = {name: weight for name, weight in model.base_model.model.named_parameters() if weight.requires_grad}
    return {name.replace(".modules_to_save.default", ""): weight.grad for name, weight in trained.items()}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "ranks", "layout", "options"),
    [
        ("phi", 1, {}, {"target_modules": r".*1\..*[qv]_proj", "modules_to_save": ["lm_head"], "use_rslora": True}),
        ("llama", 2, {"tensor": 2}, {}),
        ("gpt2", 1, {}, {"use_dora": True}),  # its weights are transposed, and its layers have biases
        ("llama", 2, {}, {"use_dora": True}),
        jobs.slow("llama", 2, {"context": 2}, {"use_dora": True}),
        jobs.slow("llama", 2, {"pipeline": 2, "pipeline_schedule": "zero_bubble"}, {"use_dora": True}),
        jobs.slow("llama", 1, {"recompute": "operations"}, {"use_dora": True}),
    ],
)  # fmt: skip
def test_gradients_from_a_stored_adapter_and_both_exports_match_peft(
    setup, model_of, tmp_path, family, ranks, layout, options
):
    model = peft_adapter(model_of(family), tmp_path / "adapter", **options)
    config = setup(DOCUMENTS, model__name=str(tmp_path / "adapter"), optimizer__lr=0.1, **jobs.KEEP_GRADIENTS)
    config["layout"] |= layout
    jobs.fit(config, ranks)
    plain.assert_close(jobs.gradients(config), gradients_of(model, plain.loss_of(model, DOCUMENTS)[0]))

    torch.optim.SGD(model.parameters(), lr=jobs.column(config, "lr")[0]).step()
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(Path(config["output"], "model"))
    merged = plain.load(Trainer(config).export(tmp_path / "merged", merge=True))
    for result in (exported, merged):
        torch.testing.assert_close(result(IDS).logits, model(IDS).logits, rtol=1e-4, atol=2e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "ranks"), [("gpt2", 1), ("llama", 2)])
def test_dora_starts_as_its_base_model_and_resumes_exactly(setup, model_of, family, ranks):
    settings = {"model__lora": {"rank": 3, "dora": True}, "train__length": 3}
    whole, config = (setup(DOCUMENTS, family, output=name, **settings) for name in ("whole", "run"))
    jobs.fit(whole, ranks)
    jobs.fit(config, ranks, stop_at=1)
    jobs.fit(config, ranks)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))
    losses = jobs.column(config, "loss")
    assert losses[0] == pytest.approx(plain.step(model_of(family), DOCUMENTS)[0], rel=2e-5) and losses[2] < losses[0]


@pytest.mark.parametrize("settings", [{"init": "random"}, {"quantize": "nf4"}])
def test_dora_takes_its_magnitudes_from_the_weights_that_the_run_has(setup, settings):
    losses = []
    for dora in (False, True):
        config = setup(DOCUMENTS, output=f"dora-{dora}", model__lora={"dora": dora}, train__length=1)
        jobs.fit(config | {"model": config["model"] | settings})
        losses += jobs.column(config, "loss")
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


def test_dora_with_dropout_matches_peft(model_of):
    model = plain.load(model_of("phi"))
    lora.inject(model, Lora(rank=3, dropout=0.3, dora=True), ["model.layers.0.mlp.fc1"])
    layer, inputs = model.model.layers[0].mlp.fc1.to_empty(device="cpu").train(), torch.randn(5, 32)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    outputs = []
    for forward in (type(layer).forward, peft.tuners.lora.Linear.forward):
        torch.manual_seed(0)
        outputs.append(forward(layer, inputs))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


def test_dora_refuses_tensor_parallelism(setup):
    with pytest.raises(InputError, match=r"(?s)layout\.tensor = 2.*model\.lora\.dora"):
        jobs.fit(setup(DOCUMENTS, model__lora={"dora": True}, layout__tensor=2), ranks=2)


def test_the_reference_is_the_base_model_with_the_stored_adapter(setup, model_of, tmp_path):
    """The second adapter replaces the first in its folder, so cached reference scores would be stale."""
    chosen, rejected = plain.documents([12, 7], masked=False), plain.documents([9, 11], seed=1, masked=False)
    pairs = [{"chosen": good, "rejected": bad} for good, bad in zip(chosen, rejected, strict=True)]
    for number, rank in enumerate((3, 2)):
        model = peft_adapter(model_of("llama"), tmp_path / "adapter", r=rank)
        settings = jobs.KEEP_GRADIENTS | {"objective__kind": "dpo", "objective__beta": 0.5}
        config = setup(pairs, output=f"run{number}", model__name=str(tmp_path / "adapter"), **settings)
        jobs.fit(config)

        def logprob(record, model=model):
            return -plain.loss_of(model, [record | {"weights": [1.0] * len(record["weights"])}])[0] * sum(
                record["weights"]
            )

        margins = torch.stack([logprob(pair["chosen"]) - logprob(pair["rejected"]) for pair in pairs])
        loss = -F.logsigmoid(0.5 * (margins - margins.detach())).mean()
        assert jobs.column(config, "loss") == pytest.approx([loss.item()], rel=2e-5)
        plain.assert_close(jobs.gradients(config), gradients_of(model, loss))


def test_a_run_from_an_adapter_resumes_exactly_and_exports_without_it(setup, model_of, tmp_path):
    peft_adapter(model_of("llama"), tmp_path / "adapter", lora_dropout=0.1)
    settings = {"model__name": str(tmp_path / "adapter"), "train__length": 3}
    whole, config = (setup(DOCUMENTS, output=name, **settings) for name in ("whole", "run"))
    jobs.fit(whole)
    jobs.fit(config, stop_at=1)
    Trainer(Path(config["output"], "config.yaml")).fit()
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))
    shutil.rmtree(tmp_path / "adapter")
    written = json.loads((Trainer(config).export(tmp_path / "export") / "adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["r"], written["lora_dropout"]) == (model_of("llama"), 3, 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"lora": {"rank": 8}}, r"model\.lora\.rank is 8, and the adapter .* has 3"),
        ({}, {"lora": {"targets": "q_proj"}}, "selects other layers"),
        ({}, {"freeze": "layer 0"}, r"model\.freeze or model\.keep_trainable names"),
        ({}, {"init": "random"}, r"leave out model\.init"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "it has rank_pattern"),
        ({"init_lora_weights": "pissa"}, {}, "it has init_lora_weights"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "no place for .*lora_embedding_A"),
        ({"modules_to_save": ["lm_head"]}, {}, "it unties"),
    ],
)
def test_an_adapter_that_would_change_on_loading_is_refused(setup, model_of, tmp_path, options, settings, message):
    peft_adapter(model_of("llama"), tmp_path / "adapter", **options)
    with pytest.raises(InputError, match=message):
        jobs.fit(setup(DOCUMENTS) | {"model": {"name": str(tmp_path / "adapter"), **settings}})
