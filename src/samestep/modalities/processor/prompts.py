"""A user's prompt or a record, with images or clips, as a request to generate."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Tensor

from samestep.data.examples import BadRecord, Chat, Text
from samestep.data.locations import File
from samestep.data.prompts import TRANSCRIPT_FORMATS, Asked, TemplateUse, formats_for, hold_back, in_form
from samestep.data.readers.base import Reading
from samestep.errors import InputError, first_line
from samestep.modalities.audio.clips import Clip
from samestep.modalities.base import Question
from samestep.modalities.media_records import SLOTS, ExtractedMedia, Medium
from samestep.modalities.processor.encoding import MediaEncoder, PartsTemplate, as_parts
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.models.processor import Processor, beside_ids
from samestep.types import GenerationRequest, Generator, Sampling


def question_for(engine: Generator, spec: ProcessorModelSpec, inputs: Mapping[str, Tensor]) -> Question:
    """`inputs` are what `process_prompt` returned."""
    is_audio = any(name.startswith("input_features") for name in inputs)
    if not spec.processor.is_whisper:
        ids = inputs["input_ids"][0].tolist()
        return Question(GenerationRequest(ids, inputs=lambda: beside_ids(dict(inputs), len(ids))), is_audio)
    request = GenerationRequest(spec.processor.tokenizer.prefix_tokens, inputs=lambda: inputs)
    return Question(with_languages(engine, spec, [request])[0], is_audio)


def with_languages(
    engine: Generator, spec: ProcessorModelSpec, requests: list[GenerationRequest]
) -> list[GenerationRequest]:
    """A multilingual Whisper that was given no language names that of each clip, with the first token it generates."""
    tokenizer, settings = spec.processor.tokenizer, cast(Any, spec.architecture.generation)
    if tokenizer.language or not getattr(settings, "is_multilingual", False):
        return requests
    languages = [getattr(settings, "language", None) or ""] * len(requests)
    if not all(languages):
        others = frozenset(range(spec.architecture.text.vocab_size)) - set(settings.lang_to_id.values())
        firsts = [replace(request, prompt=request.prompt[:1]) for request in requests]
        detected = engine.generate(firsts, Sampling(1, suppressed=others))
        languages = [tokenizer.decode(completion.tokens) for (completion,) in detected]
    processor, prefixes = Processor(copy.deepcopy(spec.processor.inner)), {}
    for language in set(languages):
        processor.set_prefix({"language": language.strip("<|>"), "task": getattr(settings, "task", None)})
        prefixes[language] = processor.tokenizer.prefix_tokens
    return [replace(request, prompt=prefixes[language]) for request, language in zip(requests, languages, strict=True)]


def ask(
    encoder: MediaEncoder, file: File, record: Any, reading: Reading, needs_answer: bool, template: TemplateUse
) -> Asked:
    """A record as a request. Only its ids are kept: its pixels or features are made again when it is answered."""
    processor, extracted = encoder.processor, ExtractedMedia.of(record, reading.columns)
    formats = formats_for(reading)
    if processor.is_whisper:
        formats = TRANSCRIPT_FORMATS
    elif extracted.listed and (extracted.listed.get("audio") or "text" in extracted.columns or not extracted.rest):
        formats = (*formats, TRANSCRIPT_FORMATS[-1])
    parsed = extracted.parse(not processor.is_whisper, reading.pairs, formats)
    example, media = parsed.examples[0], parsed.media
    for kind in (medium.kind for medium in media if not processor.takes(medium.kind)):
        raise BadRecord(f"this model takes no {kind}")
    has_audio = any(medium.kind == "audio" for medium in media)
    if processor.is_whisper:
        if len(media) != 1 or not isinstance(example, Text):
            raise BadRecord("Whisper transcribes records of one clip; name its column in data.columns.audio")
        _clips(processor, media, file)
        request = GenerationRequest(
            processor.tokenizer.prefix_tokens, inputs=lambda: _inputs(processor, "", media, file)
        )
        return Asked(request, "", example.text, is_audio=True)
    if media and template == "never":
        raise BadRecord(f"only the chat template can place its {media[0].kind}; leave out --raw")
    prompt, reference = hold_back(example, processor.tokenizer, needs_answer)
    if not isinstance(prompt := in_form(prompt, template, reading), Chat):
        ids = encoder.text.encode_prompt(prompt)
        content = prompt.text if isinstance(prompt, Text) else processor.decode(ids)
        return Asked(GenerationRequest(ids), content, reference)
    # Media that follow the answer are no part of the prompt.
    slots = sum(message["content"].count(slot) for message in prompt.messages for slot in SLOTS.values())
    text = encoder.text.render_prompt(prompt)
    process = partial(_inputs, processor, text, media[:slots], file)
    ids = process()["input_ids"][0].tolist()

    def inputs() -> dict[str, Tensor]:
        return beside_ids(process(), len(ids))

    messages = [message | {"content": _parts(message["content"])} for message in prompt.messages] if slots else None
    decoded = partial(_decoded, processor, text, media[:slots], file) if slots else None
    request = GenerationRequest(ids, inputs=inputs)
    return Asked(request, messages or prompt.messages, reference, has_audio, decoded, prompt.template_kwargs)


def _parts(content: str) -> list[dict[str, str]]:
    """A message's content as TRL gives it to a reward function."""
    return [part if part["type"] == "text" else {"type": part["type"]} for part in as_parts(content)]


def _clips(processor: Processor, media: Sequence[Medium], base: File) -> list[Clip]:
    clips = [medium.clip(base) for medium in media if medium.kind == "audio"]
    for clip in (clip for clip in clips if clip.seconds > (processor.longest_seconds or clip.seconds)):
        raise BadRecord(f"a clip has {clip.seconds:.1f} s, and the model hears {processor.longest_seconds:g} s")
    return clips


def _decoded(processor: Processor, text: str, media: Sequence[Medium], base: File) -> tuple[str, list[Any], list[Any]]:
    images = [medium.image(base) for medium in media if medium.kind == "image"]
    return text, images, [clip.samples(processor.rate) for clip in _clips(processor, media, base)]


def _inputs(processor: Processor, text: str, media: Sequence[Medium], base: File) -> dict[str, Tensor]:
    _, images, samples = _decoded(processor, text, media, base)
    try:
        return processor([text], [images], samples)
    except ValueError as error:
        raise BadRecord(f"the processor refuses this prompt: {first_line(error)}") from None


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
    question = "".join(SLOTS[medium.kind] for medium in media) + prompt
    try:
        text = "" if processor.is_whisper else PartsTemplate(processor.tokenizer).prompt(question, kwargs)
        return _inputs(processor, text, media, File(os.path.abspath("prompt")))
    except BadRecord as error:
        raise InputError(str(error)) from None
