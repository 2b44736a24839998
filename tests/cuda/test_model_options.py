"""Whole jobs with DoRA, new tokens, a stored adapter, a model's own code and an encoder-decoder."""

import json

import encoder_decoders
import own_code
import pytest

import whole_job
from nullgpu import launch, workloads


def run_job(tmp_path, settings, card, ranks=1, waits=0):
    """Returns the warnings. A steady step may wait for the device at most `waits` times."""
    records = [{"prompt": "Why? " * at, "completion": " So.<tag>" * (at % 3 + 1)} for at in range(1, 41)]
    (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    files = {"data.train": str(tmp_path / "records.jsonl"), "data.eval": 0.1, "output": str(tmp_path / "run")}
    config = workloads.nested(whole_job.SETTINGS | files | {"layout.compile": False, "log.to": []} | settings)
    outcomes = launch.run(whole_job.run, config, {"prompt": "Hello"}, card=card, ranks=ranks, one_machine=True)
    assert outcomes[0].generated is not None and [*(tmp_path / "export").glob("*.safetensors")]
    for outcome in outcomes:
        assert outcome.first_resumed_step == whole_job.LENGTH
        for counts in (outcome.steps[number - 1].counts for number in whole_job.STEADY):
            assert counts.flops > 0 and max(counts.waits, counts.pageable_copies) <= waits
    return outcomes[0].warnings


@pytest.mark.parametrize(("card", "ranks"), [("T4", 1), ("A100", 2)])
def test_an_encoder_decoder(tmp_path, card, ranks):
    """The replicated path runs transformers' own forward, which waits for the device."""
    settings = {"model.name": encoder_decoders.folder_of("flan", tmp_path), "layout.recompute": "full"}
    assert run_job(tmp_path, settings | ({"model.lora": {}} if ranks == 1 else {}), card, ranks, waits=4) == []


def test_dora_with_new_tokens_and_then_from_its_adapter(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    from samestep.models.tokenizer import byte_tokenizer

    shape = workloads.SHAPES["llama"] | {"vocab_size": 258}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    settings = {"model.name": str(tmp_path / "base"), "model.lora": {"dora": True}, "model.add_tokens": ["<tag>"]}
    assert run_job(tmp_path, settings, "A100") == []
    (tmp_path / "next").mkdir()
    assert run_job(tmp_path / "next", {"model.name": str(tmp_path / "run" / "model")}, "A100", ranks=2) == []


def test_a_model_with_its_own_code(tmp_path):
    settings = {"model.name": own_code.write(tmp_path / "base"), "model.trust_remote_code": True}
    warnings = run_job(tmp_path, settings, "4090")  # the tiny model takes no positions, and has no cache
    assert warnings and all("cannot be packed" in text or "without a KV cache" in text for text in warnings)
