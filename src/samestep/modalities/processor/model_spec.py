"""A model that takes images or audio through its processor."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from samestep.config.schema.audio import Audio
from samestep.errors import InputError
from samestep.modalities import images
from samestep.modalities.model_spec import ModelSpec
from samestep.modalities.processor.encoding import stop_token_of
from samestep.models.architecture import Architecture, is_multilingual, media_of
from samestep.models.media_network import MediaNetwork
from samestep.models.processor import Processor
from samestep.models.tokenizer import Vocabulary
from samestep.types import Batch

log = logging.getLogger(__name__)


class ProcessorModelSpec(ModelSpec):
    supports = frozenset({"fsdp", "recompute"})

    @cached_property
    def processor(self) -> Processor:
        if "image" in media_of(name := self.config.model.source.base).kinds:
            images.check_installed()
        processor, audio = Processor.load(self.config.model), self.config.data.audio
        has_data = self.config.data.training_stages or self.config.data.eval  # without any, the language is detected
        if processor.is_whisper and has_data and not processor.tokenizer.language and is_multilingual(name):
            # With no language token at all, a pretrained model writes nonsense.
            log.warning("The transcripts are taken for English; set model.processor.language to say what they are")
            processor.set_prefix({"language": "en"})
        impossible = {
            "data.audio": audio != Audio() and not processor.takes("audio"),
            "data.audio.speeds": audio.speeds != [1.0] and not processor.is_whisper,
            "data.audio.spec_augment": audio.spec_augment and not processor.has_log_mel,
        }
        for key in (key for key, given in impossible.items() if given):
            raise InputError(f"{key} does not apply to a {type(processor.inner).__name__}; leave it out")
        return processor

    @cached_property
    def architecture(self) -> Architecture:
        architecture = Architecture.load(self.config.model, self.vocabulary, media=True)
        if not self.processor.is_whisper:
            return architecture
        generation = architecture.generation or GenerationConfig.from_model_config(architecture.config)
        tokenizer, is_multilingual = self.processor.tokenizer, getattr(generation, "is_multilingual", None)
        if tokenizer.language and is_multilingual is False:
            raise InputError(f"{self.config.model.name} knows English only; leave out model.processor.language")
        if is_multilingual and not tokenizer.language:
            return architecture
        # So that the export begins a transcript as training does.
        forced = [[at, token] for at, token in enumerate(tokenizer.prefix_tokens) if at]
        generation.forced_decoder_ids = forced
        generation.language, generation.task = (tokenizer.language, tokenizer.task) if is_multilingual else (None, None)
        if getattr(generation, "_from_model_config", False):  # or loading would make it anew from config.json
            generation._from_model_config = False
        return replace(architecture, generation=generation)

    @cached_property
    def stop_token(self) -> int | None:
        return stop_token_of(self.processor)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        spec = self.config.model
        words = Vocabulary(self.processor.tokenizer, len(spec.add_tokens), bool(spec.chat_template))
        stop = self.stop_token if words.has_new_template else None
        return words if stop is None else replace(words, stop_tokens=(stop,))

    def metadata(self) -> dict[str, Any]:
        return {"own_model": False, "base_model": None, "media": True}

    def network(self, model: Any, longest_document: int, device: torch.device, dtype: torch.dtype) -> Any:
        model.generation_config = self.architecture.generation or model.generation_config
        return MediaNetwork(model, longest_document, dtype)

    def plain_forward(self, model: Any, batch: Batch, **options: Any) -> Any:
        ids = {"decoder_input_ids" if self.processor.is_whisper else "input_ids": batch.input_ids}
        return model(**ids, **batch.model_inputs, use_cache=False, **options)
