"""A real model on real files."""

import json

import peft
import pytest
import torch
from transformers import AutoTokenizer

from samestep.config import load_config
from samestep.inference import sample
from samestep.modalities.datasets import Datasets

import jobs
import plain


def test_smollm_fine_tunes_and_transformers_gets_the_same_loss(smollm, shared_data, write, tmp_path):
    file = shared_data / "sharegpt_identity.json"
    held_out = json.loads(file.read_text())[::125]
    config = {
        "output": str(tmp_path / "run"),
        "model": {"name": smollm},
        "data": {"train": str(file), "eval": write("held.jsonl", held_out)},
        "train": {"length": 3, "batch_size": 3},
        "optimizer": {"lr": 1e-4},
        "layout": {"device": "cpu"},
    }
    (before,) = jobs.evaluate(config)
    jobs.fit(config)
    (after,) = jobs.records(config, "eval")
    assert after["loss"] < 0.7 * before["loss"]
    assert "warning" not in jobs.said(config)

    # The masks are made here the simple way, which works on this template.
    tokenizer, documents = AutoTokenizer.from_pretrained(tmp_path / "run" / "model"), []
    for record in held_out:
        roles = {"human": "user", "gpt": "assistant"}
        messages = [{"role": roles[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]

        def ids(count, prompt=False, messages=messages):
            return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=prompt, return_dict=True)[
                "input_ids"
            ]

        answers = [range(len(ids(turn, True)), len(ids(turn + 1)) - 1) for turn in range(1, len(messages), 2)]
        tokens = ids(len(messages))
        documents.append(
            {"input_ids": tokens, "weights": [float(any(i in a for a in answers)) for i in range(len(tokens))]}
        )
    with torch.no_grad():
        loss, accuracy = plain.loss_of(plain.load(tmp_path / "run" / "model"), documents)
    assert (after["loss"], after["accuracy"]) == pytest.approx((loss.item(), accuracy), rel=2e-5)

    answer = sample(config["output"], "Who are you?", max_new_tokens=8, temperature=0, seed=0)
    assert answer.strip() and "Who are you" not in answer


@pytest.mark.slow
def test_smollm_lora_tunes_and_plain_peft_gets_the_same_loss(smollm, shared_data, write, tmp_path):
    file = shared_data / "alpaca_instructions.json"
    held_out = [record for record in json.loads(file.read_text()) if not record["input"]][:1]
    config = {
        "output": str(tmp_path / "run"),
        "model": {"name": smollm, "lora": {"rank": 8}},
        "data": {"train": str(file), "eval": write("held.jsonl", held_out), "seq_len": 96},
        "train": {"length": 2, "batch_size": 2},
        "optimizer": {"lr": 1e-3},
        "layout": {"device": "cpu"},
    }
    jobs.fit(config)
    (after,) = jobs.records(config, "eval")
    assert sum(tensor.numel() for tensor in jobs.stored(config, "model/").values()) == 2_442_240

    adapter = tmp_path / "run" / "model"
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    question = [{"role": "user", "content": held_out[0]["instruction"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)["input_ids"]
    answer = tokenizer(held_out[0]["output"] + "<|im_end|>")["input_ids"]
    document = {"input_ids": (prompt + answer)[:96], "weights": ([0.0] * len(prompt) + [1.0] * len(answer))[:96]}
    with torch.no_grad():
        tuned, _ = plain.loss_of(model, [document])
        with model.disable_adapter():
            untuned, _ = plain.loss_of(model, [document])
    assert after["loss"] == pytest.approx(tuned.item(), rel=2e-5)
    assert tuned < untuned * (1 - 100 * 2e-5)  # or the line above would also hold for an adapter that does nothing


@pytest.mark.parametrize(
    ("name", "columns", "records"),
    [
        ("messages_multiturn.jsonl", {}, 128),
        ("messages_weight.jsonl", {}, 3),
        ("sharegpt_identity.json", {}, 500),
        ("sharegpt_tools_zh.json", {}, 300),
        ("alpaca_instructions.json", {}, 1100),
        jobs.slow("preference_chosen_rejected.json", {}, 1100),  # as the Alpaca file that it also is
        ("qa_gsm8k_test.jsonl", {"prompt": "question", "completion": "answer"}, 1319),
        jobs.slow("banking77_train.csv", {"prompt": "text", "completion": "category"}, 10003),
        ("banking77_train.csv", {}, 10003),
        ("text_tinyshakespeare.txt", {}, 1),
    ],
)
def test_real_files_train_and_lose_nothing(setup, smollm, shared_data, name, columns, records):
    model = {"model__init": "random", "model__tokenizer": smollm, "model__overrides": {"vocab_size": 49152}}
    if "tools" in name:
        model["model__chat_template"] = "chatml"
    data = {
        "data__train": shared_data / name,
        "data__columns": columns,
        "data__seq_len": 8192 if "tools" in name else 1024,
    }
    config = setup([], **model, **data, data__packing="auto", train__length=2, train__batch_size=1)
    counts = Datasets(load_config(config)).train.sources[0].rows.counts
    assert (counts.examples, counts.lost_tokens) == (records, 0)
    jobs.fit(config)
    assert all(loss > 0 for loss in jobs.column(config, "loss"))
