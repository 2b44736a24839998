"""`samestep generate` follows a model's generation config, and answers with any peft adapter."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from samestep.answer_file import Options, answer_file
from samestep.config import load_config
from samestep.errors import InputError
from samestep.inference import sample
from samestep.modalities import generation_config
from samestep.models.tokenizer import byte_tokenizer

import media_models as tiny
import plain

PROMPT, TOKENS = "one two three four", 24


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=258, initializer_range=0.3, **sizes))
    model.save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    configure(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def warnings():
    with mock.patch.object(generation_config.log, "warning") as warn:
        yield lambda: [call.args[0] for call in warn.call_args_list]


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 257} | settings))


def greedy(model):
    tokenizer = byte_tokenizer()
    (ids,) = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=TOKENS, do_sample=False)
    return tokenizer.decode(ids, skip_special_tokens=True)


def answer(folder, temperature=0.0):
    return sample(str(folder), PROMPT, TOKENS, temperature, 0)


def without_room():
    return mock.patch.object(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.8}, {"suppress_tokens": list(range(40, 256))}])
def test_greedy_answers_follow_the_generation_config_as_transformers_does(base, warnings, settings):
    before = greedy(plain.load(base))
    configure(base, min_p=0.2, num_beams=1, do_sample=True, **settings)
    assert answer(base) == greedy(plain.load(base)) != before
    assert not warnings()


def test_an_older_model_has_its_settings_in_config_json(base):
    before = greedy(plain.load(base))
    (base / "generation_config.json").unlink()
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"repetition_penalty": 1.8, "eos_token_id": 257}))
    assert answer(base) == greedy(plain.load(base)) != before


def test_top_k_is_the_models_or_else_50(base):
    default, answers = answer(base, 5.0), {}
    for top_k in (0, 1, 50):
        configure(base, top_k=top_k, do_sample=True)
        answers[top_k] = answer(base, 5.0)
    assert default == answers[50] != answers[0] and answers[1] == greedy(plain.load(base))


def test_one_warning_names_the_keys_that_are_not_applied_and_a_bad_value_is_refused(base, warnings):
    configure(base, no_repeat_ngram_size=3, min_p=0.1, bad_words_ids=[[5]], typical_p=1.0, do_sample=True)
    answer(base, 0.7)
    (warning,) = warnings()
    assert all(key in warning for key in ("no_repeat_ngram_size", "min_p", "bad_words_ids"))
    assert "typical_p" not in warning
    configure(base, repetition_penalty=0)
    with pytest.raises(InputError, match="repetition_penalty = 0"):
        answer(base)


def adapt(model, config, folder):
    adapted = peft.get_peft_model(model, config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_an_adapter_that_cannot_be_merged_gives_the_answer_of_peft(base, tmp_path, kind):
    configure(base, repetition_penalty=1.8)
    adapted = adapt(plain.load(base), kind(task_type="CAUSAL_LM", num_virtual_tokens=4), tmp_path / "adapter")
    assert answer(tmp_path / "adapter") == greedy(adapted) != greedy(plain.load(base))
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(f'{{"prompt": "{PROMPT}"}}\n' * 2)
    answer_file(str(tmp_path / "adapter"), str(source), output, load_config({}), Options(TOKENS, 0.0))
    answers = [PROMPT + json.loads(line)["generated"] for line in output.read_bytes().splitlines()]
    assert answers == [greedy(adapted)] * 2


def test_without_room_to_merge_an_adapter_gives_the_same_sample(base, tmp_path):
    configure(base, repetition_penalty=1.3)
    adapt(plain.load(base), peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=1), tmp_path / "adapter")
    merged = answer(tmp_path / "adapter", 0.7)
    with without_room(), mock.patch.object(peft.LoraModel, "merge_and_unload", side_effect=AssertionError):
        assert answer(tmp_path / "adapter", 0.7) == merged != answer(base, 0.7)


def test_without_room_to_merge_an_adapter_still_sees_images(tmp_path):
    model, _ = tiny.load(Path(tiny.folder_of("idefics3", tmp_path)))
    adapt(model, peft.LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj"]), tmp_path / "adapter")
    tiny.picture(0).save(tmp_path / "0.png")
    question = str(tmp_path / "adapter"), "What?", 12, 1.0, 0, [str(tmp_path / "0.png")]
    merged = sample(*question)
    with without_room():
        assert sample(*question) == merged != ""
