"""Parts that are registered from outside the package."""

from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import samestep
from samestep.config.registry import REGISTERED
from samestep.models.tokenizer import byte_tokenizer

import jobs
import plain

DOCUMENTS = plain.documents([9, 3, 14])


@pytest.fixture(autouse=True)
def forget():
    yield
    REGISTERED.clear()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plugins_optimizer_schedule_and_callback_run_and_resume(setup, write, ranks):
    plugin = """
import samestep, torch
class Labels(samestep.Callback):
    def __init__(self, value): self.value = value
    def add_metrics(self, state, record): return {"label": self.value}
samestep.register.optimizer("nadam", lambda params, **given: torch.optim.NAdam(params, eps=1e-3, **given))
samestep.register.schedule("square", lambda done: (1 - done) ** 2)
samestep.register.callback("labels", Labels)
"""
    optimizer = {"kind": "nadam", "lr": 0.01, "clip": None, "weight_decay": 0}
    config = setup(DOCUMENTS, optimizer=optimizer, schedule__kind="square", train__length=3)
    config |= {"plugins": write("mine.py", plugin), "callbacks": {"labels": {"value": 7}}}
    jobs.fit(config, ranks, stop_at=2)
    jobs.fit(config)
    model = plain.load(config["model"]["name"])
    nadam = torch.optim.NAdam(model.parameters(), eps=1e-3)
    for done in range(3):
        nadam.param_groups[0]["lr"] = 0.01 * (1 - done / 3) ** 2
        plain.loss_of(model, DOCUMENTS)[0].backward()
        nadam.step()
        nadam.zero_grad()
    plain.assert_close(jobs.stored(config, "model/"), dict(model.named_parameters()))
    assert jobs.column(config, "label") == [7] * 3


class Doubled:
    def count(self, batch):
        return batch.target_weights.sum()

    def __call__(self, batch, head):
        loss, losses, _ = head.cross_entropy(2 * batch.target_weights)
        return loss, {"per_target": (losses.sum(), torch.tensor(len(losses)))}

    def derive(self, values):
        return {"half": values["loss"] / 2}


class TinyConfig(LlamaConfig):
    model_type = "tiny_of_ours"


class TinyModel(LlamaForCausalLM):
    config_class = TinyConfig


def test_a_family_with_a_replacement_a_tokenizer_a_shape_and_an_objective(setup, write, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = TinyModel(TinyConfig(vocab_size=258, **sizes))
    model.save_pretrained(tmp_path / "tiny")
    activation = type(model.model.layers[0].mlp.act_fn)
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    replace = {activation: lambda old: torch.nn.Tanh()}
    samestep.register.family("tiny_of_ours", config=TinyConfig, model=TinyModel, replace=replace)
    samestep.register.tokenizer("octets", byte_tokenizer)
    samestep.register.objective("doubled", Doubled)
    samestep.register.shape("sums", ["a", "b"], lambda record: {"text": f"{record['a']}+{record['b']}"})

    config = setup([{"a": 1, "b": 23}], **jobs.KEEP_GRADIENTS, objective__kind="doubled", eval__at_start=True)
    config["model"] = {"name": str(tmp_path / "tiny"), "tokenizer": "octets"}
    config["data"]["eval"] = write("held.jsonl", Path(config["data"]["train"]).read_text())
    jobs.fit(config)
    loss, _ = plain.loss_of(model, [{"input_ids": [256, *b"1+23", 257], "weights": [0, 1, 1, 1, 1, 1]}])
    (2 * loss).backward()
    plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})
    first = jobs.records(config, "eval")[0]
    assert [first["half"], first["per_target"]] == pytest.approx([loss.item()] * 2, rel=1e-5)


def test_registering_cannot_shadow_a_part_or_change_the_weights(setup):
    with pytest.raises(samestep.InputError, match="adamw is a built-in optimizer"):
        samestep.register.optimizer("adamw", torch.optim.SGD)
    with pytest.raises(samestep.InputError, match="nothing has registered that name"):
        samestep.Trainer(setup(DOCUMENTS, callbacks={"absent": None}))
    samestep.register.family("llama", replace={"LlamaRMSNorm": lambda old: torch.nn.Identity()})
    with pytest.raises(samestep.InputError, match="has to keep the weights as they are"):
        jobs.fit(setup(DOCUMENTS))
