"""Generates answers to images and clips with transformers' own `generate`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from samestep.console import quiet_libraries
from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.errors import InputError, first_line
from samestep.modalities.media_records import SLOTS, Medium
from samestep.modalities.processor.encoding import PartsTemplate
from samestep.models.processor import Processor


@torch.no_grad()
def answers(
    model: Any, prompts: dict[str, Tensor], max_new_tokens: int, temperature: float, stop: int | None
) -> list[list[int]]:
    """Return each row's new tokens, up to and including its first stop token."""
    eos = model.generation_config.eos_token_id
    stops = [token for token in (stop, *(eos if isinstance(eos, list) else [eos])) if token is not None]
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {"max_new_tokens": max_new_tokens, "eos_token_id": stops or None, "use_cache": True}
    # Whisper's own `generate` would choose the first tokens itself.
    whisper = "decoder_input_ids" in prompts
    with quiet_libraries():
        output = (
            GenerationMixin.generate(model, **prompts, **options) if whisper else model.generate(**prompts, **options)
        )
    rows = output[:, prompts["decoder_input_ids" if whisper else "input_ids"].shape[1] :].tolist()
    return [row[: next((index + 1 for index, token in enumerate(row) if token in stops), None)] for row in rows]


def first_tokens(model: Any, processor: Processor, features: Tensor) -> Tensor:
    """Whisper's decoder prompt. A multilingual model that was not tuned to one language detects the language."""
    settings = model.generation_config
    if not processor.tokenizer.language and getattr(settings, "is_multilingual", False):
        language = getattr(settings, "language", None) or processor.tokenizer.decode(model.detect_language(features))
        processor.set_prefix({"language": language.strip("<|>"), "task": getattr(settings, "task", None)})
    return torch.tensor([processor.tokenizer.prefix_tokens], device=features.device)


def prompt_for(
    processor: Processor, prompt: str, images: Sequence[str], audio: Sequence[str], kwargs: dict[str, Any] | None = None
) -> dict[str, Tensor]:
    """For an audio model, a `prompt` that names a file is a clip. `kwargs` go to the chat template."""
    if processor.is_whisper or (processor.takes("audio") and os.path.isfile(prompt)):
        prompt, audio = "", [*audio, prompt]
    media = [Medium(kind, path) for kind, paths in (("image", images), ("audio", audio)) for path in paths]
    for kind in (medium.kind for medium in media if not processor.takes(medium.kind)):
        raise InputError(f"this model takes no {kind}")
    if processor.is_whisper and len(media) > 1:
        raise InputError("Whisper transcribes one file, which is the PROMPT")
    base = File(os.path.abspath("prompt"))
    try:
        decoded = [medium.image(base) for medium in media if medium.kind == "image"]
        clips = [medium.clip(base) for medium in media if medium.kind == "audio"]
        for clip in (clip for clip in clips if clip.seconds > (processor.longest_seconds or clip.seconds)):
            raise InputError(f"a clip has {clip.seconds:.1f} s, and the model hears {processor.longest_seconds:g} s")
        samples = [clip.samples(processor.rate) for clip in clips]
        if processor.is_whisper:
            return processor([], [], samples)
        question = "".join(SLOTS[medium.kind] for medium in media) + prompt
        text = PartsTemplate(processor.tokenizer).prompt(question, kwargs)
        return processor([text], [decoded], samples)
    except BadRecord as error:
        raise InputError(str(error)) from None
    except ValueError as error:
        raise InputError(f"the processor refuses this prompt: {first_line(error)}") from None
