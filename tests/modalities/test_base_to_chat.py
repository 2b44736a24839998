"""F35: a base model is taught to chat."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from samestep.checkpoint.run_folder import RunFolder
from samestep.export.convert import export_checkpoint
from samestep.inference import sample
from samestep.models.tokenizer import byte_tokenizer

import jobs
import plain

CHATS = [{"instruction": "Hi", "output": "Hello."}, {"instruction": "Bye", "output": "See you!"}]


@pytest.fixture(params=["llama", "phi"])  # tied; and untied, with a bias
def base(request, tmp_path, model_of):
    config = AutoConfig.from_pretrained(model_of(request.param), vocab_size=258, eos_token_id=257, bos_token_id=256)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_new_tokens_leave_the_old_logits_as_they_were(setup, base):
    config = setup(CHATS, model__name=base, optimizer__lr=0)
    jobs.fit(config, ranks=2)
    ids = torch.tensor([[256, *b"Some text"]])
    before, after = (plain.load(folder)(ids).logits for folder in (base, f"{config['output']}/model"))
    torch.testing.assert_close(after, torch.cat([before, before.mean(-1, keepdim=True).expand(1, 10, 2)], dim=-1))
    assert "2 tokens are added" in jobs.said(config)


def test_the_export_answers_and_stops(setup, base, tmp_path):
    config = setup(CHATS, model__name=base, train__length=120, schedule__kind="constant", optimizer__lr=5e-3)
    jobs.fit(config, stop_at=60)
    jobs.fit(config)
    shutil.rmtree(base)
    export = tmp_path / "run" / "model"
    tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(export)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Bye"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0])
    assert answer == "<|bos|><|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\nSee you!<|im_end|>"
    assert sample(config["output"], "Hi", 30, temperature=0, seed=0) == "Hello."


def test_an_adapter_learns_the_new_tokens_and_stops(setup, base, tmp_path):
    settings = {"train__length": 100, "schedule__kind": "constant", "optimizer__lr": 1e-2}
    config = setup(CHATS, model__name=base, model__lora={"rank": 8}, **settings)
    jobs.fit(config)
    adapter = tmp_path / "run" / "model"
    merged = export_checkpoint(RunFolder(config["output"]).checkpoints.newest(), tmp_path / "merged", merge=True)
    tokenizer, model = AutoTokenizer.from_pretrained(adapter), peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Bye"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**prompt, generation_config=GenerationConfig.from_pretrained(adapter), max_new_tokens=30)
    assert tokenizer.decode(output[0]).endswith("assistant\nSee you!<|im_end|>")
    logits = plain.load(merged)(output).logits
    torch.testing.assert_close(model(output).logits, logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.merge_and_unload()(output).logits, logits, rtol=1e-4, atol=1e-4)
    for folder in (config["output"], adapter, merged):
        assert sample(str(folder), "Hi", 30, temperature=0, seed=0) == "Hello."


def test_embeddings_that_stop_training_keep_what_they_learnt(setup, base, write):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|eos|>{% endfor %}"
    tokenizer.save_pretrained(base)
    template = write("other.jinja", tokenizer.chat_template.replace("eos", "bos"))
    config = setup(CHATS, model__name=base, model__lora={}, model__chat_template=template, train__length=2)
    jobs.fit(config, stop_at=1)
    learnt = jobs.stored(config, "model/")["model.embed_tokens.weight"]
    del config["model"]["chat_template"]
    jobs.fit(config, accept_changes=True)
    assert torch.equal(jobs.stored(config, "model/")["model.embed_tokens.weight"], learnt)


def test_plain_text_adds_no_token_and_no_template(setup, base, tmp_path):
    jobs.fit(setup([{"text": "Some text"}], model__name=base))
    assert json.loads((tmp_path / "run" / "model" / "config.json").read_text())["vocab_size"] == 258
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "model").chat_template is None
