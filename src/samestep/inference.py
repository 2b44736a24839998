"""Answering one prompt, for `samestep generate`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from samestep.devices import is_gpu
from samestep.distributed import World, device_kind
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.modalities.generation_config import with_generation_config
from samestep.modalities.prompt_format import PromptFormat
from samestep.modalities.text import TextModality
from samestep.trainer.loading import load
from samestep.types import Sampling

log = logging.getLogger(__name__)

_TEMPERATURE = 0.7


def sample(
    run_or_model: str,
    prompt: str,
    max_new_tokens: int,
    temperature: float | None,
    seed: int,
    images: Sequence[str] = (),
    audio: Sequence[str] = (),
    trust_remote_code: bool = False,
    raw: bool = False,
) -> str:
    """Returns a chat model's answer, a base model's prompt and continuation, or the transcript of an audio file."""
    device = torch.device(device_kind("auto"))
    world = World(torch.device(device.type, torch.accelerator.current_device_index()) if is_gpu(device) else device)
    with load(
        run_or_model,
        world,
        seed,
        media=bool(images or audio),
        may_be_audio=os.path.isfile(prompt),
        trust_remote_code=trust_remote_code,
    ) as setup:
        modality, prompt_format = setup.modality, setup.modality.prompt_format(setup.checkpoint)
        if modality.model.tokenizer is None:
            raise InputError(f"{run_or_model} has no tokenizer, so it cannot be given text")
        if raw and not isinstance(modality, TextModality):
            raise InputError("--raw is for prompts of text alone; leave it out")
        prompt_format = replace(prompt_format, plain_text=True) if raw else prompt_format
        question = modality.question(setup.engine, prompt_format, prompt, images, audio)
        sampling = sampling_for(modality, prompt_format, max_new_tokens, temperature, question.is_audio)
        ((completion,),) = setup.engine.generate([question.request], sampling)
    if question.is_audio and not completion.stopped:
        log.warning(f"The answer is cut off after {len(completion.tokens)} tokens; see --max-new-tokens")
    return sampling.text(completion, before=question.request.prompt if question.is_echoed else ())


def sampling_for(
    modality: Modality, prompt_format: PromptFormat, max_new_tokens: int, temperature: float | None, has_audio: bool
) -> Sampling:
    """How `samestep generate` draws tokens, for one prompt and for a file: by its flags and the generation config."""
    if temperature is None:
        temperature = 0.0 if has_audio else _TEMPERATURE
    sampling = modality.sampling(prompt_format, max_new_tokens=max_new_tokens, temperature=temperature)
    return with_generation_config(sampling, modality)
