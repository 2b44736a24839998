"""What the tests of the preference objectives share."""

import random

import pytest
import torch
import torch.nn.functional as F

import families
import jobs
import plain
import templates

#: With next to no momentum, each checkpoint holds its own step's gradient.
TWO_STEPS = {"train__length": 2, "checkpoint__every": 1, "optimizer__momentum": 1e-30}


def pairs(count, seed=0):
    draw = random.Random(seed)

    def ids(most):
        return [draw.randrange(3, families.VOCABULARY) for _ in range(draw.randint(1, most))]

    return [{"prompt": ids(20), "chosen": ids(25), "rejected": ids(25)} for _ in range(count)]


def answer_logprob(model, prompt, answer):
    ids = torch.tensor(prompt + answer)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, ids[len(prompt) :], reduction="none").double().sum()


def assert_figures(record, expected):
    assert {name: record[name] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=2e-5, abs=2e-6
    )


def trained(config, step=None, folder=None):
    model = plain.load(folder or config["model"]["name"])
    assert not model.load_state_dict(jobs.stored(config, "model/", step=step), strict=False).unexpected_keys
    return model


def text_model(tmp_path):
    """The folder of a tiny Llama with a tokenizer that TRL takes, and that tokenizer."""
    tokenizer, folder = templates.tokenizer_with(templates.CHATML), str(tmp_path / "model")
    tokenizer.pad_token = tokenizer.eos_token
    model = families.make("llama")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder, tokenizer


def assert_trl_steps(config, model, loss_of):
    """Runs `config`. Each step has the loss and the gradients of `loss_of(model)` at the same weights."""
    jobs.fit(config)
    for step, record in enumerate(jobs.records(config), start=1):
        model.zero_grad()
        loss = loss_of(model.train())
        loss.backward()
        assert record["loss"] == pytest.approx(loss.item(), rel=2e-5)
        found = jobs.stored(config, "optimizer/", "/momentum_buffer", step)
        plain.assert_close(found, {name: weight.grad for name, weight in model.named_parameters()})
        model.load_state_dict(trained(config, step).state_dict())


def assert_adapter_step(config, loss_of):
    """The second step of a run with LoRA has the gradients of `loss_of(model, initial)` under peft."""
    import peft

    import quantized

    adapter, gradients = quantized.second_step(config, 1)
    base, initial = (plain.load(config["model"]["name"]) for _ in range(2))
    if config["model"].get("quantize"):
        base, initial = quantized.round_to_nf4(base), quantized.round_to_nf4(initial)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    (loss := loss_of(model, initial)).backward()
    plain.assert_close(gradients, {n: p.grad for n, p in model.base_model.model.named_parameters() if p.requires_grad})
    assert jobs.column(config, "loss")[1] == pytest.approx(loss.item(), rel=2e-5)
