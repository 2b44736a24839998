"""See `modalities.datasets`."""

import logging
from dataclasses import replace
from functools import cached_property

from transformers import GenerationConfig

from samestep.config import Config, schema
from samestep.config.schema.audio import FRONT_END, Audio
from samestep.data.rows import RowRules
from samestep.data.splits import Split
from samestep.errors import InputError
from samestep.modalities import images
from samestep.modalities.audio import extra
from samestep.modalities.datasets import Datasets
from samestep.modalities.processor.dataset import AUDIO, MediaDataset
from samestep.modalities.processor.encoding import MediaEncoder, stop_token_of
from samestep.models.architecture import Architecture, is_multilingual, media_of
from samestep.models.processor import Processor
from samestep.models.tokenizer import Vocabulary

log = logging.getLogger(__name__)

WHEN = "with a model that takes images or audio through its processor"


class MediaDatasets(Datasets):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        _check_data(config.data)
        self.corpora: list[MediaDataset] = []

    @cached_property
    def processor(self) -> Processor:
        if "image" in media_of(name := str(self.config.model.name)).kinds:
            images.check_installed()
        processor, audio = Processor.load(self.config.model), self.config.data.audio
        if processor.is_whisper and not processor.tokenizer.language and is_multilingual(name):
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
        found = Architecture.load(self.config.model, self._vocabulary, media=True)
        if not self.processor.is_whisper:
            return found
        generation = found.generation or GenerationConfig.from_model_config(found.config)
        tokenizer, speaks_many = self.processor.tokenizer, getattr(generation, "is_multilingual", None)
        if tokenizer.language and speaks_many is False:
            raise InputError(f"{self.config.model.name} knows English only; leave out model.processor.language")
        # So that the export begins a transcript as training does.
        forced = [[at, token] for at, token in enumerate(tokenizer.prefix_tokens) if at]
        generation.forced_decoder_ids = forced
        generation.language, generation.task = (tokenizer.language, tokenizer.task) if speaks_many else (None, None)
        if getattr(generation, "_from_model_config", False):  # or loading would make it anew from config.json
            generation._from_model_config = False
        return replace(found, generation=generation)

    @cached_property
    def stop_token(self) -> int | None:
        return stop_token_of(self.processor)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        words = Vocabulary(self.processor.tokenizer, has_new_template=bool(self.config.model.chat_template))
        stop = self.stop_token if words.has_new_template else None
        return words if stop is None else replace(words, stop_tokens=(stop,))

    @cached_property
    def _media_encoder(self) -> MediaEncoder:
        return MediaEncoder(self.processor, self.config.data.audio, self.seq_len, self.config.data.overlong)

    def _corpus(self, source: schema.Source, split: str) -> MediaDataset:
        key = repr((source, split))
        if key not in self._corpora:
            self.corpora.append(MediaDataset(self._files_of(source, split), self._media_encoder))
            self._corpora[key] = self.corpora[-1]
            if (self.corpora[-1].kinds & AUDIO).any():
                extra.check_installed()
        return next(corpus for corpus in self.corpora if corpus is self._corpora[key])

    def _rules(self, share: Split | None = None) -> RowRules:
        return replace(super()._rules(share), packing="none")


def _check_data(data: schema.Data) -> None:
    if data.packing not in ("auto", "none"):
        raise InputError(f"data.packing = {data.packing} is not possible {WHEN}, where a row is one record")
    if data.overlong == "split":
        raise InputError(f"data.overlong = split is not possible {WHEN}; use cut, drop or error")
    if any(data.stream if s.stream is None else s.stream for stage in data.training_stages for s in stage.train):
        raise InputError(f"data.stream is not possible {WHEN}; media files are read as they are needed in any case")
    for key in (key for key in FRONT_END if getattr(data.audio, key) != getattr(Audio(), key)):
        raise InputError(f"data.audio.{key} does not apply {WHEN}, which makes the features; see model.processor")
