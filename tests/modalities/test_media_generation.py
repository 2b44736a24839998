"""Generating from prompts with images or audio."""

from unittest import mock

import pytest
import torch
from transformers import GenerationMixin

from samestep.distributed import World
from samestep.engine.generation import scheduler
from samestep.models.processor import beside_ids
from samestep.trainer.loading import load
from samestep.types import GenerationRequest, Sampling

import jobs
import media_models as tiny

LIMITS = [7, 3, 6, 5]


def prompts_for(family, processor):
    """They differ in their length and in their number of images or clips, and one has none."""
    if family == "whisper":
        start = {"decoder_input_ids": torch.tensor([processor.tokenizer.prefix_tokens])}
        clips = (
            processor(audio=tiny.sound(n, 0.2 * (n + 1)), sampling_rate=16_000, return_tensors="pt") for n in range(4)
        )
        return [start | {"input_features": clip.input_features} for clip in clips]
    a, b, c = (tiny.sound(n, 0.3 * (n + 1)) if "audio" in family else tiny.picture(n, 24 + 16 * n) for n in range(3))
    turns = [a, "What is it?"], ["Compare", b, c], "Hello", [c, "And this one, please?"]
    return [dict(tiny.encode(processor, tiny.chat(turn), add_generation_prompt=True)) for turn in turns]


@pytest.mark.parametrize(
    "family", ["idefics3", "whisper", "qwen2_5_vl", "qwen3_vl", *map(jobs.slow, ["llava", "gemma3", "qwen2_audio"])]
)
def test_prompts_that_enter_at_different_times_get_transformers_greedy_answers(tmp_path, family):
    if family.endswith("_vl"):
        pytest.importorskip("torchvision")
    folder = tiny.folder_of(family, tmp_path)
    model, processor = tiny.load(folder)
    requests, expected = [], []
    for prompt, limit in zip(prompts_for(family, processor), LIMITS, strict=True):
        ids = prompt.get("input_ids", prompt.get("decoder_input_ids"))[0].tolist()
        inputs = {name: x for name, x in beside_ids(prompt, len(ids)).items() if name != "decoder_input_ids"}
        requests.append(GenerationRequest(ids, max_new_tokens=limit, inputs=inputs.copy))
        options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
        output = GenerationMixin.generate(model, **prompt, max_new_tokens=limit, **options)
        logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1)
        expected.append((output.sequences[0, len(ids) :].tolist(), pytest.approx(logprobs.tolist(), abs=1e-4)))
    with load(folder, World(torch.device("cpu")), media=True) as setup, mock.patch.dict(scheduler._MAX_SAMPLES, cpu=3):
        results = setup.engine.generate(requests, Sampling())
    assert [(completion.tokens, completion.logprobs) for (completion,) in results] == expected
