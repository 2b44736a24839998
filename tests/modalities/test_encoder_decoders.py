"""T5 and BART on prompts and completions, against plain transformers with each record alone."""

import json
import random
from pathlib import Path

import peft
import pytest
import torch
from encoder_decoders import EOS, folder_of
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.utils import cached_file

from samestep import InputError, Trainer
from samestep.inference import sample

import jobs
import plain

RECORDS = [
    {"prompt": "Name a colour", "completion": "Red"},
    {"prompt": "Hi", "completion": "Hello there, you"},
    {"prompt": "What is two and two, then?", "completion": "4"},
    {"prompt": "Say nothing at all", "completion": "No."},
    {"prompt": "Count", "completion": "1 2 3"},
]


def load(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def loss_of(model, records):
    """transformers shifts the labels and puts the start token before them."""
    total = count = 0
    for record in records:
        prompt, labels = [256, *record["prompt"].encode()], [256, *record["completion"].encode(), EOS]
        total += model(input_ids=torch.tensor([prompt]), labels=torch.tensor([labels])).loss * len(labels)
        count += len(labels)
    return total / count


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("t5", 1, {}),
        ("t5", 2, {"shard": 2, "micro_batch_tokens": 48, "recompute": "full"}),
        ("flan", 2, {"replicate": 2}),
        ("bart", 1, {}),
    ],
)
def test_gradients_evaluation_and_the_export_match_plain_transformers(setup, tmp_path, family, ranks, layout):
    base = folder_of(family, tmp_path)
    config = setup(RECORDS, model__name=base, **jobs.KEEP_GRADIENTS)
    config["data"]["eval"], config["layout"] = config["data"]["train"], config["layout"] | layout
    jobs.fit(config, ranks)
    (loss := loss_of(model := load(base), RECORDS)).backward()
    assert jobs.column(config, "loss") == pytest.approx([loss.item()], rel=2e-5)
    plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})

    export = Path(config["output"], "model")
    assert jobs.column(config, "loss", "eval") == pytest.approx([loss_of(load(export), RECORDS).item()], rel=2e-5)
    before, after = (json.loads(Path(folder, "config.json").read_text()) for folder in (base, export))
    assert after == before
    assert load_file(export / "model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()


@pytest.mark.parametrize(("family", "ranks", "dora"), [("flan", 1, False), ("t5", 2, True)])
def test_an_adapter_matches_peft(setup, tmp_path, family, ranks, dora):
    """The second step is compared, since in the first B is zero and so is A's gradient."""
    settings = jobs.KEEP_GRADIENTS | {"train__length": 2, "optimizer__lr": 0.1}
    config = setup(RECORDS, model__name=folder_of(family, tmp_path), model__lora={"rank": 3, "dora": dora}, **settings)
    jobs.fit(config, ranks, stop_at=1)
    first, adapter = jobs.gradients(config), Trainer(config).export(tmp_path / "first")
    model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(adapter, is_trainable=True, attn_implementation="eager")
    merged = load(Trainer(config).export(tmp_path / "merged", merge=True))
    jobs.fit(config, ranks)
    (loss := loss_of(model, RECORDS)).backward()
    expected = {name: p.grad for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    plain.assert_close({name: both - 0.5 * first[name] for name, both in jobs.gradients(config).items()}, expected)
    assert loss_of(merged, RECORDS).item() == pytest.approx(loss.item(), rel=2e-5)
    assert sample(str(adapter), "Hi", 6, 0, 0) == sample(str(tmp_path / "merged"), "Hi", 6, 0, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_is_identical_with_dropout(setup, tmp_path, ranks):
    settings = {"model__name": folder_of("flan", tmp_path), "model__overrides": {"dropout_rate": 0.1}}
    settings |= {"train__length": 3, "train__batch_size": 3}
    whole, config = (setup(RECORDS, output=name, **settings) for name in ("whole", "run"))
    jobs.fit(whole, ranks)
    jobs.fit(config, ranks, stop_at=1)
    jobs.fit(config, ranks)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))


@pytest.mark.parametrize("family", ["flan", "bart"])
def test_the_run_and_its_export_answer_as_transformers_does(setup, tmp_path, family):
    records = [{"prompt": "a", "completion": "<one>"}, {"prompt": "bb b", "completion": "two"}]
    prompts = [record["prompt"] for record in records]
    settings = {"train__length": 40, "eval__prompts": prompts, "model__add_tokens": ["<one>"], "optimizer__lr": 5e-3}
    config = setup(records, model__name=folder_of(family, tmp_path), schedule__kind="constant", **settings)
    jobs.fit(config)
    export = Path(config["output"], "model")
    tokenizer, model = AutoTokenizer.from_pretrained(export), load(export)
    for record, folder in zip(records, (config["output"], export), strict=True):
        (ids,) = model.generate(**tokenizer(record["prompt"], return_tensors="pt"), max_new_tokens=8)
        assert tokenizer.decode(ids[1:], skip_special_tokens=True) == record["completion"]
        assert sample(str(folder), record["prompt"], 8, 0, 0) == record["completion"]
    logged = Path(config["output"], "metrics.jsonl").read_text()
    assert '"<one>"' in logged and '"two"' in logged


@pytest.mark.parametrize("kind", ["lm", "dpo"])
def test_verify_agrees(setup, tmp_path, kind):
    pairs = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "Hello"} for r in RECORDS]
    settings = {"model__name": folder_of("flan", tmp_path), "objective__kind": kind}
    verdict = Trainer(setup(pairs if kind == "dpo" else RECORDS, **settings)).verify()
    assert verdict.agrees and "encoder.block.0.layer.0.SelfAttention.q.weight" in verdict.differences


def test_an_overlong_record_keeps_its_prompt_or_is_dropped(setup, tmp_path):
    records = [{"prompt": "Hi", "completion": "Hello there"}, {"prompt": "Far too long", "completion": "Yes"}]
    config = setup(records, model__name=(base := folder_of("t5", tmp_path)), data__seq_len=8, train__length=1)
    config["train"]["batch_size"] = 1
    jobs.fit(config)
    loss = load(base)(input_ids=torch.tensor([[256, *b"Hi"]]), labels=torch.tensor([[256, *b"Hel"]])).loss
    assert jobs.column(config, "loss") == pytest.approx([loss.item()], rel=2e-5)
    assert "1 cut" in jobs.said(config) and "1 dropped" in jobs.said(config)


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([{"text": "Hi"}], {}, "a prompt and a completion in plain text"),
        ([{"instruction": "Hi", "output": "Hello"}], {}, "a prompt and a completion in plain text"),
        (RECORDS, {"data__packing": "whole"}, r"data\.packing = whole is not possible with an encoder-decoder"),
        (RECORDS, {"data__train_on": "all"}, r"data\.train_on = all is not possible"),
        (RECORDS, {"layout__tensor": 2}, r"layout\.tensor = 2 is not possible with an encoder-decoder"),
    ],
)
def test_what_an_encoder_decoder_cannot_do_is_refused(setup, tmp_path, records, settings, message):
    with pytest.raises(InputError, match=message):
        jobs.fit(setup(records, model__name=folder_of("t5", tmp_path), **settings))


def test_a_run_of_barts_decoder_from_the_first_release_goes_on_without_its_encoder(setup, tmp_path, monkeypatch):
    settings = {"model__name": folder_of("bart", tmp_path), "train__length": 3}
    whole, config = (setup(RECORDS, output=name, **settings) for name in ("whole", "run"))
    with monkeypatch.context() as release:  # which knew no encoders, and did not record the model's source
        release.setattr("samestep.modalities.detect.encoder_decoder_of", lambda name: None)
        release.setattr("samestep.trainer.resume.SOURCE", "unknown")
        jobs.fit(whole)
        jobs.fit(config, stop_at=1)
    jobs.fit(config, stop_at=2)
    jobs.fit(config)
    jobs.assert_identical(jobs.stored(config), jobs.stored(whole))
    assert not any(".encoder." in name for name in jobs.stored(config))


def downloaded(name):
    try:
        cached_file(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return name


@pytest.mark.slow
def test_flan_t5_keeps_its_own_output_layer(setup):
    config = setup(RECORDS[:1], model__name=(name := downloaded("google/flan-t5-small")))
    (record,) = jobs.evaluate(config | {"data": {"eval": config["data"]["train"]}})
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(RECORDS[0]["prompt"], text_target=RECORDS[0]["completion"], return_tensors="pt")
    assert record["loss"] == pytest.approx(load(name)(**inputs).loss.item(), rel=2e-5)


@pytest.mark.slow
def test_t5_small_learns_to_swap_two_words(setup, write):
    name = downloaded("google-t5/t5-small")
    words = ["cat", "dog", "house", "tree", "river", "stone", "bird", "fish", "cloud", "road", "book", "chair", "door"]
    pairs = [(a, b) for a in words for b in words if a != b]
    random.Random(0).shuffle(pairs)
    records = [{"prompt": f"swap: {a} {b}", "completion": f"{b} and {a}"} for a, b in pairs]
    held_out, settings = records[:12], {"train__length": 20, "train__batch_size": 8, "optimizer__lr": 1e-3}
    config = setup(records[12:], model__name=name, data__eval=write("eval.jsonl", held_out), **settings)
    jobs.fit(config | {"eval": {"at_start": True}})
    before, after = jobs.column(config, "loss", "eval")
    export = Path(config["output"], "model")
    tokenizer, model = AutoTokenizer.from_pretrained(export), load(export)
    prompts = tokenizer([record["prompt"] for record in held_out], padding=True, return_tensors="pt")
    answers = tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=6), skip_special_tokens=True)
    assert after < before / 10
    assert sum(answer == record["completion"] for answer, record in zip(answers, held_out, strict=True)) >= 10
    assert sample(config["output"], held_out[0]["prompt"], 6, 0, 0) == answers[0]
    assert f"The export matches {name}" in jobs.said(config)
