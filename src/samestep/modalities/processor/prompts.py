"""A user's prompt with images or clips, as a request to generate."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.errors import InputError, first_line
from samestep.modalities.base import Question
from samestep.modalities.media_records import SLOTS, Medium
from samestep.modalities.processor.encoding import PartsTemplate
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.models.processor import Processor, beside_ids
from samestep.types import GenerationRequest, Generator, Sampling


def question_for(engine: Generator, spec: ProcessorModelSpec, inputs: Mapping[str, Tensor]) -> Question:
    """`inputs` are what `process_prompt` returned."""
    is_audio = any(name.startswith("input_features") for name in inputs)
    if not spec.processor.is_whisper:
        ids = inputs["input_ids"][0].tolist()
        return Question(GenerationRequest(ids, inputs=lambda: beside_ids(dict(inputs), len(ids))), is_audio)
    tokenizer, settings = spec.processor.tokenizer, spec.architecture.generation
    request = GenerationRequest(tokenizer.prefix_tokens, inputs=lambda: inputs)
    if not tokenizer.language and getattr(settings, "is_multilingual", False):
        language = getattr(settings, "language", None) or _detect_language(engine, spec, request)
        spec.processor.set_prefix({"language": language.strip("<|>"), "task": getattr(settings, "task", None)})
    return Question(replace(request, prompt=tokenizer.prefix_tokens), is_audio)


def _detect_language(engine: Generator, spec: ProcessorModelSpec, request: GenerationRequest) -> str:
    """Whisper names the language that it hears with the first token of a transcript."""
    settings: Any = spec.architecture.generation
    others = frozenset(range(spec.architecture.text.vocab_size)) - set(settings.lang_to_id.values())
    ((completion,),) = engine.generate([replace(request, prompt=request.prompt[:1])], Sampling(1, suppressed=others))
    return spec.processor.tokenizer.decode(completion.tokens)


def process_prompt(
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
