"""A loaded model and records in memory, from `fit` to `generate`."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import samestep
from samestep.models.tokenizer import byte_tokenizer

import whole_job
from nullgpu import launch, workloads
from nullgpu.counters import StepCounter


def _fit_and_generate(config, folder, device):
    model, counter = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device), StepCounter()
    records = [{"prompt": "Why? " * at, "completion": " So." * (at % 3 + 1)} for at in range(1, 41)]
    parts = {"model": model, "tokenizer": byte_tokenizer(), "train_data": records, "eval_data": records[:4]}
    samestep.Trainer(config, callbacks=[counter], **parts).fit(stop_at=whole_job.STOP_AT)
    trainer = samestep.Trainer(config, **parts)
    assert trainer.fit().finished and len(trainer.generate(["Why?", "How?"], max_new_tokens=3)) == 2
    base = {(w.device.type, w.dtype) for name, w in trainer.model.named_parameters() if "lora_" not in name}
    return counter.steps, base


@pytest.mark.parametrize(("device", "lora"), [("cuda", {}), pytest.param("cpu", None, marks=pytest.mark.slow)])
def test_a_loaded_model_trains_without_waiting_and_keeps_its_device(tmp_path, device, lora):
    shape = AutoConfig.for_model(**workloads.SHAPES["llama"] | {"vocab_size": 258})
    AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    settings = {"output": str(tmp_path / "run"), "model.lora": lora, "layout.compile": False, "log.to": []}
    config = workloads.nested(whole_job.SETTINGS | settings)
    ((steps, base),) = launch.run(_fit_and_generate, config, tmp_path / "base", device, card="A100")
    assert base == {(device, torch.bfloat16)}
    for counts in (steps[number - 1].counts for number in whole_job.STEADY):
        assert counts.flops > 0 and counts.waits == counts.pageable_copies == 0
