"""Generates text from a run or a model, with plain transformers."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import BatchFeature, GenerationConfig

from samestep.checkpoint.run_folder import RunFolder, exported_step, is_export_of
from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.data.template import single_tokens
from samestep.distributed import device_kind
from samestep.errors import InputError, first_line
from samestep.export.base_files import BaseFiles, read_json
from samestep.export.convert import export_checkpoint
from samestep.export.plan import named_class
from samestep.modalities.images import check_installed
from samestep.modalities.model_spec import model_of
from samestep.modalities.processor.answers import answers, first_tokens, prompt_for
from samestep.modalities.processor.encoding import stop_token_of
from samestep.modalities.prompt_format import PromptFormat, until_stop
from samestep.modalities.speech import export as speech
from samestep.models import lora
from samestep.models.architecture import Architecture, media_of
from samestep.models.hub import find_file, from_pretrained, missing_file_error
from samestep.models.processor import Processor, has_processor
from samestep.models.tokenizer import read_tokenizer

_TEMPERATURE = 0.7


@dataclass(frozen=True)
class _GenerationRequest:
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
    """Returns a chat model's answer, a base model's prompt and continuation, or the transcript of an audio file."""
    request = _GenerationRequest(prompt, max_new_tokens, temperature, seed, images, audio)
    path, remote = Path(run_or_model).expanduser(), "://" in run_or_model
    if not remote and not path.exists():
        return _sample(run_or_model, request)
    run = RunFolder(run_or_model if remote else path.absolute())
    newest, exported = run.checkpoints.newest(), None if remote else exported_step(run.model)
    if remote and newest is None:
        raise InputError(f"{run_or_model} is not a run folder with a checkpoint")
    with tempfile.TemporaryDirectory() as scratch:
        # Merging checks that the base weights are still the run's, which loading the adapter would not.
        if newest is not None and (remote or not is_export_of(run.model, newest) or model_of(newest).lora):
            folder = export_checkpoint(newest, Path(scratch, "model"), merge=True, check=False)
        else:
            folder = path.absolute() if exported is None else Path(str(run.model))
        return _sample(str(folder), request)


def _sample(name: str, request: _GenerationRequest) -> str:
    base, is_recognizer = _base_of(name), speech.is_speech_model(name)
    modalities, has_media = media_of(base or name), bool(request.images or request.audio)
    prompt_is_audio = "audio" in modalities.kinds and os.path.isfile(request.prompt)
    # Whisper's decoder alone is also a causal language model, which is saved without an encoder or a processor.
    audio_only = modalities.kinds == {"audio"} and has_processor(name)
    if (
        modalities.kinds
        and not is_recognizer
        and (has_media or prompt_is_audio or audio_only or not modalities.text_alone)
    ):
        return _sample_with_media(name, base, request)
    if has_media:
        advice = "give the audio file as the PROMPT" if is_recognizer else "leave out --image and --audio"
        raise InputError(f"this model has no processor for images or audio; {advice}")
    architecture = Architecture.load(Model(name=base or name))
    tokenizer = read_tokenizer(name) or (read_tokenizer(base) if base else None)
    temperature = request.temperature_for(is_recognizer)
    if is_recognizer:
        model = _load_model(name, base, architecture, tokenizer, request.seed)
        return speech.transcribe(model, tokenizer, name, request.prompt, request.max_new_tokens, temperature)
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer, so it cannot be given text")
    prompt_format = PromptFormat.load(name)
    ids, stops = prompt_format.prompt_ids(tokenizer, request.prompt), prompt_format.stops(tokenizer)
    limit = _new_token_limit(architecture, len(ids), request.max_new_tokens)
    model = _load_model(name, base, architecture, tokenizer, request.seed)
    with quiet_libraries():
        inputs = torch.tensor([ids], device=model.device)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        has_long_stops = len(single_tokens(tokenizer, stops)) < len(stops)
        stopping = {"stop_strings": stops, "tokenizer": tokenizer} if has_long_stops else {}
        (output,) = model.generate(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=limit, **sampling, **stopping
        )
    text = tokenizer.decode(output[len(ids) if prompt_format.is_chat(tokenizer) else 0 :], skip_special_tokens=True)
    return until_stop(text, stops)


def _sample_with_media(name: str, base: str | None, request: _GenerationRequest) -> str:
    architecture = Architecture.load(Model(name=base or name), media=True)
    if "image" in media_of(base or name).kinds:
        check_installed()
    processor = Processor.load(Model(name=name if has_processor(name) else base or name))
    kwargs = PromptFormat.load(name).chat_template_kwargs
    prompts = prompt_for(processor, request.prompt, request.images, request.audio, kwargs)
    model = _load_model(name, base, architecture, processor.tokenizer, request.seed)
    model = model.get_base_model() if base else model  # the adapters stay inside it
    prompts = BatchFeature(prompts).to(device=model.device, dtype=model.dtype).data
    if processor.is_whisper:
        prompts["decoder_input_ids"] = first_tokens(model, processor, prompts["input_features"])
    ids = prompts["decoder_input_ids" if processor.is_whisper else "input_ids"]
    limit = _new_token_limit(architecture, ids.shape[1], request.max_new_tokens)
    temperature = request.temperature_for(any(key.startswith("input_features") for key in prompts))
    (generated,) = answers(model, prompts, limit, temperature, stop_token_of(processor))
    return processor.decode(generated).strip()


def _new_token_limit(architecture: Architecture, tokens: int, requested: int) -> int:
    """A model with learned positions cannot generate beyond its last one."""
    if not architecture.positions or getattr(architecture.text, "rope_parameters", None):
        return requested
    if tokens >= architecture.positions:
        raise InputError(f"the prompt has {tokens} tokens, and the model has {architecture.positions} positions")
    return min(requested, architecture.positions - tokens)


def _load_model(name: str, base: str | None, architecture: Architecture, tokenizer: Any | None, seed: int) -> Any:
    """Loads the model, and then seeds the generator for sampling."""
    device = device_kind("auto")
    with quiet_libraries():
        try:
            dtype = torch.float32 if device == "cpu" else "auto"
            kind = named_class(architecture.config) if base and _names_its_class(name) else None
            kind = kind or architecture.auto_class
            model = from_pretrained(kind, base or name, dtype=dtype)
            model = (_with_adapter(model, name, len(tokenizer or ())) if base else model).to(device)
        except OSError as error:
            raise InputError(f"cannot load {name}: {first_line(error)}") from None
    torch.manual_seed(seed)
    return model


def _base_of(name: str) -> str | None:
    """Returns the name of the base model if `name` is an adapter."""
    if find_file(name, "config.json") or not (file := find_file(name, lora.CONFIG_FILE)):
        return None
    try:
        base = json.loads(file.read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise InputError(f"{file} does not name its base model")
    if not find_file(name, lora.WEIGHTS_FILE):
        raise missing_file_error(name, f"{name} has no {lora.WEIGHTS_FILE}")
    return base


def _names_its_class(adapter: str) -> bool:
    """Whether the adapter's tensors are named for the base's own class, and not for the causal language model."""
    return bool(read_json(BaseFiles(adapter).path(lora.CONFIG_FILE)).get("auto_mapping"))


def _with_adapter(model: Any, name: str, tokens: int) -> Any:
    from peft import PeftModel

    if tokens > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens)
    if find_file(name, "generation_config.json"):  # it has the token that ends a turn
        model.generation_config = GenerationConfig.from_pretrained(name)
    try:
        return PeftModel.from_pretrained(model, name)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the adapter {name} does not fit its base model: {first_line(error)}") from None
