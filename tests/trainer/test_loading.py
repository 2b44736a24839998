"""Loading a model outside a run, to generate from it."""

import pytest
import torch

from samestep import Trainer
from samestep.distributed import World
from samestep.trainer.loading import load
from samestep.types import GenerationRequest

import families
import jobs
import plain


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_run_its_checkpoint_its_adapter_and_its_merged_export_give_the_same_answer(tmp_path, quantize):
    model = families.make("llama")
    model.resize_token_embeddings(258, mean_resizing=False)
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "data.jsonl").write_text('{"text": "one two three"}\n' * 4)
    config = {
        "model": {"name": str(tmp_path / "base"), "tokenizer": "bytes", "lora": {"rank": 2}, "quantize": quantize},
        "data": {"train": str(tmp_path / "data.jsonl")},
        "train": {"length": 2},
        "optimizer": {"lr": 0.05},
        "layout": {"device": "cpu"},
        "output": str(tmp_path / "run"),
    }
    jobs.fit(config)
    merged, prompt = Trainer(config).export(tmp_path / "merged", merge=True), [256, *b"one"]
    with torch.no_grad():
        ids = plain.load(merged).generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
        expected = plain.load(merged)(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1).amax(-1)
    for name in (tmp_path / "run", Trainer(config).save(), tmp_path / "run" / "model", merged):
        with load(str(name), World(torch.device("cpu"))) as setup:
            sampling = setup.modality.sampling(setup.modality.prompt_format(setup.checkpoint), max_new_tokens=5)
            ((completion,),) = setup.engine.generate([GenerationRequest(prompt)], sampling)
        assert completion.tokens == ids[0, len(prompt) :].tolist() and not completion.stopped
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-5)
