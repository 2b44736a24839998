"""Text from a run or a model, through plain transformers."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import BatchFeature, GenerationConfig

from samestep.checkpoint.run_folder import RunFolder, exported_step
from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.data.template import single_tokens
from samestep.distributed import device_kind
from samestep.errors import InputError, first_line
from samestep.export.convert import export_checkpoint
from samestep.modalities.images import check_installed
from samestep.modalities.model_spec import model_of
from samestep.modalities.processor.answers import answers, first_tokens, prompt_for
from samestep.modalities.processor.encoding import stop_token_of
from samestep.modalities.prompt_format import PromptFormat, until_stop
from samestep.modalities.speech import export as speech
from samestep.models import lora
from samestep.models.architecture import Architecture, media_of
from samestep.models.base_files import BaseFiles, read_json
from samestep.models.export_plan import named_class
from samestep.models.hub import find_file
from samestep.models.processor import Processor, has_processor
from samestep.models.tokenizer import read_tokenizer

_TEMPERATURE = 0.7


@dataclass(frozen=True)
class _Question:
    prompt: str
    max_new_tokens: int
    temperature: float | None
    seed: int
    images: Sequence[str]
    audio: Sequence[str]

    def temperature_for(self, has_audio: bool) -> float:
        return self.temperature if self.temperature is not None else 0.0 if has_audio else _TEMPERATURE


def sample(
    run_or_model: str,
    prompt: str,
    max_new_tokens: int,
    temperature: float | None,
    seed: int,
    images: Sequence[str] = (),
    audio: Sequence[str] = (),
) -> str:
    """A chat model's answer, a base model's text with the prompt before it, or the transcript of a file."""
    question = _Question(prompt, max_new_tokens, temperature, seed, images, audio)
    path, remote = Path(run_or_model).expanduser(), "://" in run_or_model
    if not remote and not path.exists():
        return _sample(run_or_model, question)
    run = RunFolder(run_or_model if remote else path.absolute())
    newest, exported = run.checkpoints.newest(), None if remote else exported_step(run.model)
    if remote and newest is None:
        raise InputError(f"{run_or_model} is not a run folder with a checkpoint")
    with tempfile.TemporaryDirectory() as scratch:
        # Merging checks that the base weights are still the run's, which loading the adapter would not.
        if newest is not None and (exported != newest.metadata["state"]["step"] or model_of(newest).lora):
            folder = export_checkpoint(newest, Path(scratch, "model"), merge=True, check=False)
        else:
            folder = path.absolute() if exported is None else Path(str(run.model))
        return _sample(str(folder), question)


def _sample(name: str, question: _Question) -> str:
    base, is_recogniser = _base_of(name), speech.is_speech_model(name)
    takes, has_media = media_of(base or name), bool(question.images or question.audio)
    hears_prompt = "audio" in takes.kinds and os.path.isfile(question.prompt)
    # Whisper's decoder by itself is a causal language model too, and is stored without an encoder.
    only_hears = takes.kinds == {"audio"} and has_processor(name)
    if takes.kinds and not is_recogniser and (has_media or hears_prompt or only_hears or not takes.text_alone):
        return _about_media(name, base, question)
    if has_media:
        advice = "give the audio file as the PROMPT" if is_recogniser else "leave out --image and --audio"
        raise InputError(f"this model has no processor for images or audio; {advice}")
    architecture = Architecture.load(Model(name=base or name))
    tokenizer = read_tokenizer(name) or (read_tokenizer(base) if base else None)
    temperature = question.temperature_for(is_recogniser)
    if is_recogniser:
        model = _loaded(name, base, architecture, tokenizer, question.seed)
        return speech.transcribe(model, tokenizer, name, question.prompt, question.max_new_tokens, temperature)
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer, so it cannot be given text")
    form = PromptFormat.load(name)
    ids, stops = form.prompt_ids(tokenizer, question.prompt), form.stops(tokenizer)
    most = _room(architecture, len(ids), question.max_new_tokens)
    model = _loaded(name, base, architecture, tokenizer, question.seed)
    with quiet_libraries():
        inputs = torch.tensor([ids], device=model.device)
        randomness = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        until = (
            {"stop_strings": stops, "tokenizer": tokenizer} if len(single_tokens(tokenizer, stops)) < len(stops) else {}
        )
        (output,) = model.generate(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=most, **randomness, **until
        )
    text = tokenizer.decode(output[len(ids) if form.is_chat(tokenizer) else 0 :], skip_special_tokens=True)
    return until_stop(text, stops)


def _about_media(name: str, base: str | None, question: _Question) -> str:
    architecture = Architecture.load(Model(name=base or name), media=True)
    if "image" in media_of(base or name).kinds:
        check_installed()
    processor = Processor.load(Model(name=name if has_processor(name) else base or name))
    kwargs = PromptFormat.load(name).chat_template_kwargs
    prompts = prompt_for(processor, question.prompt, question.images, question.audio, kwargs)
    model = _loaded(name, base, architecture, processor.tokenizer, question.seed)
    model = model.get_base_model() if base else model  # which has the adapters inside
    prompts = BatchFeature(prompts).to(device=model.device, dtype=model.dtype).data
    if processor.is_whisper:
        prompts["decoder_input_ids"] = first_tokens(model, processor, prompts["input_features"])
    ids = prompts["decoder_input_ids" if processor.is_whisper else "input_ids"]
    most = _room(architecture, ids.shape[1], question.max_new_tokens)
    temperature = question.temperature_for(any(key.startswith("input_features") for key in prompts))
    (found,) = answers(model, prompts, most, temperature, stop_token_of(processor))
    return processor.decode(found).strip()


def _room(architecture: Architecture, tokens: int, asked: int) -> int:
    """For new tokens."""
    if not architecture.positions or getattr(architecture.text, "rope_parameters", None):
        return asked
    if tokens >= architecture.positions:
        raise InputError(f"the prompt has {tokens} tokens, and the model has {architecture.positions} positions")
    return min(asked, architecture.positions - tokens)


def _loaded(name: str, base: str | None, architecture: Architecture, tokenizer: Any | None, seed: int) -> Any:
    """Then it seeds the sampling."""
    device = device_kind("auto")
    with quiet_libraries():
        try:
            dtype = torch.float32 if device == "cpu" else "auto"
            kind = named_class(architecture.config) if base and _names_its_class(name) else None
            model = (kind or architecture.auto_class).from_pretrained(
                base or name, dtype=dtype, trust_remote_code=False
            )
            model = (_with_adapter(model, name, len(tokenizer or ())) if base else model).to(device)
        except OSError as error:
            raise InputError(f"cannot load {name}: {first_line(error)}") from None
    torch.manual_seed(seed)
    return model


def _base_of(name: str) -> str | None:
    """The model that `name` is an adapter of, if it is one."""
    if find_file(name, "config.json") or not (file := find_file(name, lora.CONFIG_FILE)):
        return None
    try:
        base = json.loads(file.read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise InputError(f"{file} does not name its base model")
    if not find_file(name, lora.WEIGHTS_FILE):
        raise InputError(f"{name} has no {lora.WEIGHTS_FILE}")
    return base


def _names_its_class(adapter: str) -> bool:
    """Then its tensors have their names in the base's own class, and not in the causal language model's."""
    return bool(read_json(BaseFiles(adapter).path(lora.CONFIG_FILE)).get("auto_mapping"))


def _with_adapter(model: Any, name: str, tokens: int) -> Any:
    from peft import PeftModel

    if tokens > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens)
    if find_file(name, "generation_config.json"):  # which has the token that ends a turn
        model.generation_config = GenerationConfig.from_pretrained(name)
    try:
        return PeftModel.from_pretrained(model, name)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the adapter {name} does not fit its base model: {first_line(error)}") from None
