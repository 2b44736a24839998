"""`model.bos_token`, `model.eos_token` and `model.pad_token`."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from samestep import InputError
from samestep.models.special_tokens import set_special_tokens
from samestep.models.tokenizer import byte_tokenizer

import building
import jobs


@pytest.fixture
def base(tmp_path, model_of):
    config = AutoConfig.from_pretrained(model_of("llama"), vocab_size=260, bos_token_id=256, eos_token_id=257)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<begin>", "<end>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def first_document(config):
    (source,) = building.modality_of(config).datasets.train.sources
    return source.rows.documents(0)[0].read()[0].tolist(), source.fingerprint


@pytest.mark.parametrize("lora", [None, {}])
def test_they_reach_the_data_its_cache_generation_and_the_export(setup, base, lora):
    config = setup([{"text": "ab"}], model__name=base, model__lora=lora, train__length=1)
    ids, fingerprint = first_document(config)
    config["model"] |= {"bos_token": "<begin>", "eos_token": "<end>", "pad_token": "<pad>", "add_tokens": "<pad>"}
    new_ids, new_fingerprint = first_document(config)
    assert (ids, new_ids) == ([256, 97, 98, 257], [258, 97, 98, 259]) and new_fingerprint != fingerprint

    modality = building.modality_of(config)
    assert modality.sampling(modality.prompt_format(None)).stop_tokens == {257, 259}
    assert modality.model.unplaced().get_input_embeddings().padding_idx != 260

    jobs.fit(config)
    assert "warning" not in jobs.said(config)
    export = Path(config["output"], "model")
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert (tokenizer("ab").input_ids, tokenizer.eos_token_id, tokenizer.pad_token_id) == ([258, 97, 98], 259, 260)
    for file, eos in [("generation_config.json", [259, 257]), *[("config.json", 259)] * (lora is None)]:
        stored = json.loads((export / file).read_text())
        assert [stored[f"{name}_token_id"] for name in ("bos", "eos", "pad")] == [258, eos, 260]


def test_a_token_that_the_tokenizer_lacks_is_refused(setup, base):
    with pytest.raises(InputError, match=r"model\.eos_token = '<stop>' is not a token of the tokenizer; list it in"):
        jobs.fit(setup([{"text": "ab"}], model__name=base, model__eos_token="<stop>"))


@pytest.mark.parametrize("key", ["bos_token", "eos_token"])
def test_bos_and_eos_that_are_one_token_are_replaced_separately(key):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<|bos|>"
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    set_special_tokens(tokenizer, {key: "<|eos|>"})
    assert tokenizer("a").input_ids == ([257, 97, 256] if key == "bos_token" else [256, 97, 257])
