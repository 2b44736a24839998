"""Tokens that the base model has not learned: its embeddings grow and train, or the run warns."""

import json
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from samestep import InputError, Trainer
from samestep.models.tokenizer import byte_tokenizer

import jobs
import plain

TAGS = ["<tag_a>", "<tag_b>"]
TEXTS = [{"text": "<tag_a> one <tag_b> two"}, {"text": "<tag_b><tag_a>"}]
DOCUMENTS = [
    {"input_ids": ids, "weights": [1.0] * len(ids)}
    for ids in ([256, 258, *b" one ", 259, *b" two", 257], [256, 259, 258, 257])
]
TABLES = ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias")


@pytest.fixture
def base(tmp_path, model_of):
    """An untied model with `rows` embeddings. The tokenizer in its folder has bytes and `tokens`."""

    def write(rows=258, tokens=(), special=False):
        config = AutoConfig.from_pretrained(model_of("phi"), vocab_size=rows, eos_token_id=257, bos_token_id=256)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
        tokenizer_with(tokens, tmp_path / "base", special)
        return str(tmp_path / "base")

    return write


def tokenizer_with(tokens, folder, special=False):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=special)
    tokenizer.save_pretrained(folder)
    return str(folder)


def grown(folder):
    model = plain.load(folder)
    if model.config.vocab_size == 258:
        model.resize_token_embeddings(260, mean_resizing=False)
        for table in map(model.get_parameter, TABLES):
            table.data[258:] = table.data[:258].mean(dim=0)
    return model


@pytest.mark.parametrize(
    ("way", "rows", "lora", "ranks"),
    [
        ("add_tokens", 258, None, 1),
        ("add_tokens", 258, {}, 2),
        ("add_tokens", 264, {}, 1),
        ("another tokenizer", 258, {}, 1),
        ("another tokenizer", 264, {}, 1),
        ("its own tokenizer", 258, {}, 1),
    ],
)
def test_the_new_rows_get_the_gradients_of_plain_pytorch(setup, base, tmp_path, way, rows, lora, ranks):
    folder = base(rows, TAGS if way == "its own tokenizer" else ())
    config = setup(TEXTS, model__name=folder, model__lora=lora, **jobs.KEEP_GRADIENTS)
    if way == "add_tokens":
        config["model"]["add_tokens"] = TAGS
    elif way == "another tokenizer":
        config["model"]["tokenizer"] = tokenizer_with(TAGS, tmp_path / "tokenizer")
    jobs.fit(config, ranks)
    plain.loss_of(model := grown(folder), DOCUMENTS)[0].backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if lora is None or name in TABLES}
    plain.assert_close({name: t for name, t in jobs.gradients(config).items() if "lora_" not in name}, expected)
    assert all(expected[name][258:260].any() for name in TABLES)
    assert AutoTokenizer.from_pretrained(Path(config["output"], "model"))("<tag_b>").input_ids == [256, 259]


def test_an_adapter_with_new_tokens_resumes_exports_and_can_be_continued(setup, base, tmp_path):
    settings = {"model__name": base(), "model__lora": {}, "model__add_tokens": TAGS, "train__length": 4}
    whole, config = (setup(TEXTS, output=name, **settings) for name in ("whole", "run"))
    jobs.fit(whole)
    jobs.fit(config, stop_at=2)
    jobs.fit(config)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))

    adapter = Path(config["output"], "model")
    continued = setup(TEXTS, output="continued", model__name=str(adapter), train__length=1)
    jobs.fit(continued)
    (loss,) = jobs.column(continued, "loss")
    assert loss < jobs.column(config, "loss")[0] - 0.3
    merged = Trainer(config).export(tmp_path / "merged", merge=True)
    for model in (peft.AutoPeftModelForCausalLM.from_pretrained(adapter), plain.load(merged)):
        assert plain.loss_of(model, DOCUMENTS)[0].item() == pytest.approx(loss, rel=2e-5)


def test_a_named_special_token_without_a_row_adds_one_only_on_request(setup, base):
    folder, tokenizer = base(), byte_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.save_pretrained(folder)
    jobs.fit(config := setup([{"text": "No tag"}], model__name=folder))
    assert json.loads(Path(config["output"], "model", "config.json").read_text())["vocab_size"] == 258
    config = setup([{"text": "A <mask>"}], output="masks", model__name=folder)
    with pytest.raises(InputError, match=r"set model\.add_tokens=\['<mask>'\]"):
        jobs.fit(config)
    jobs.fit(config | {"model": config["model"] | {"add_tokens": ["<mask>"]}})
    assert json.loads(Path(config["output"], "model", "config.json").read_text())["vocab_size"] == 259


@pytest.mark.parametrize("rows", ["trained", "zero inputs", "equal outputs", "mean outputs"])
def test_frozen_rows_that_look_untrained_are_named(setup, base, rows):
    model = plain.load(folder := base(264, TAGS, special=True))
    inputs, outputs = (model.get_parameter(name).data for name in TABLES[:2])
    if rows == "zero inputs":
        inputs[259:] *= 1e-6
    elif rows == "equal outputs":
        outputs[259:] = outputs[263] + 0.01 * outputs[259:]
    elif rows == "mean outputs":
        outputs[259] = outputs.mean(dim=0)
    model.save_pretrained(folder)
    config = setup(TEXTS, model__name=folder, model__lora={}, train__length=1)
    jobs.fit(config)
    assert ("tokens '<tag_b>', whose embeddings look untrained" in jobs.said(config)) == (rows != "trained")
    if rows == "zero inputs":
        config["model"]["keep_trainable"], config["output"] = ["embeddings", "head"], config["output"] + "2"
        jobs.fit(config)
        assert "look untrained" not in jobs.said(config)
