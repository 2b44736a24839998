"""A run generates as it was trained, and a stored run says when its targets have been corrected."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from samestep import InputError, Trainer
from samestep.checkpoint import manifest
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


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Version 0.1.0 paused two runs at step 2. One has a template with no end-of-turn token, so it trained no stop."""
    shutil.copytree(Path(__file__).parent / "chat_runs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for folder in tmp_path.glob("*/checkpoints/*"):  # so that the model has not moved
        state = (folder / "state.json").read_text().replace("/tmp/samestep-chats", str(tmp_path))
        (folder / "state.json").unlink()
        manifest.write(folder, manifest.read(folder) | manifest.write_bytes(folder, "state.json", state.encode()))
    return lambda name: yaml.safe_load(Path(f"{name}.yaml").read_text())


def test_a_stored_run_whose_mask_is_corrected_says_so_and_goes_on_if_told_to(stored):
    config = stored("corrected")
    with pytest.raises(InputError, match=r"(?s)its tokens.*earlier samestep.*corrected mask.*--accept-changes"):
        Trainer(config).fit()
    assert not jobs.fit(config, accept_changes=True, stop_at=3).finished
    assert "the corrected mask is the change" in jobs.said(config)
    assert jobs.fit(config).finished


def test_a_stored_run_whose_tokens_are_the_same_goes_on_as_before(stored):
    assert jobs.fit(config := stored("same")).finished
    assert jobs.column(config, "loss") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=2e-5)
