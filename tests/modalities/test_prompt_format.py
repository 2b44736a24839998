"""A run generates as it was trained."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from samestep.inference import sample

import jobs
import templates

PAIRS = {"Hi": "Hello.", "Bye": "See you!"}
CHATS = [{"instruction": question, "output": answer} for question, answer in PAIRS.items()]


@pytest.fixture
def tuned(setup, tmp_path, model_of):
    """Learns the records by heart, from a model whose own template is `template`."""

    def tuned(records, template, **settings):
        config = AutoConfig.from_pretrained(model_of("llama"), vocab_size=270, eos_token_id=257, bos_token_id=256)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
        templates.tokenizer_with(template).save_pretrained(tmp_path / "base")
        settings |= {"train__length": 80, "schedule__kind": "constant", "optimizer__lr": 5e-3, "data__seq_len": 64}
        settings |= {"eval__prompts": list(PAIRS), "eval__temperature": 0, "eval__sample_tokens": 12}
        config = setup(records, model__name=str(tmp_path / "base"), **settings)
        jobs.fit(config)
        assert [record["text"] for record in jobs.records(config, "sample")[-2:]] == list(PAIRS.values())
        return config, f"{config['output']}/model"

    return tuned


def test_the_export_stops_at_the_token_that_hands_over(tuned):
    _, export = tuned(CHATS, templates.GLM)
    tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(export)
    question = [{"role": "user", "content": "Bye"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0]) == "<|head|>Bye<turn>See you!<|head|>"


def test_a_run_on_plain_text_generates_without_the_models_template(tuned, write):
    records = [{"prompt": question, "completion": answer} for question, answer in PAIRS.items()]
    config, export = tuned(records, templates.CHATML)
    assert "trained on as plain text, without the model's chat template" in jobs.said(config)
    assert [sample(name, "Bye", 30, temperature=0, seed=0) for name in (config["output"], export)] == [
        "ByeSee you!"
    ] * 2
    Path(config["data"]["train"]).rename(held_out := Path(export).with_name("eval.jsonl"))
    config["data"]["eval"] = str(held_out)
    assert [record["text"] for record in jobs.evaluate(config) if record["kind"] == "sample"] == list(PAIRS.values())


def test_generation_gets_the_templates_variables_and_a_stop_of_several_tokens(tuned):
    template = "{{ persona }}" + templates.HANDMADE
    config, export = tuned(CHATS, template, data__chat_template_kwargs={"persona": "Pirate. "})
    assert json.loads(Path(export, "samestep_prompt.json").read_text())["chat_template_kwargs"] == {
        "persona": "Pirate. "
    }
    assert sample(export, "Bye", 30, temperature=0, seed=0) == "See you!"
    assert "ends an answer with ' END', which is not one token" in jobs.said(config)
