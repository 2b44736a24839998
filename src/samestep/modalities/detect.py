"""Which modality a config asks for, judged by its objective's needs, its model and its records."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from samestep.config import Config
from samestep.config.schema.audio import Audio
from samestep.data import examples, locations
from samestep.data.source_files import SourceFiles
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.modalities.encoder_decoder import EncoderDecoder
from samestep.modalities.media_index import MediaIndex, kinds_in_first_records
from samestep.modalities.media_records import NAME_THE_COLUMN, ROLES
from samestep.modalities.scored.modality import Scored
from samestep.modalities.text import TextModality
from samestep.models.architecture import ModelModalities, encoder_decoder_of, media_of
from samestep.types import Needs

log = logging.getLogger(__name__)

_GLANCED_RECORDS = 100


def modality_for(config: Config, needs: Needs) -> Modality:
    if needs.head == "score":
        return Scored(config, needs)
    name = config.model.name and config.model.source.base
    supported = media_of(name) if name and needs.labels == "tokens" else ModelModalities()
    if _needs_processor(config, supported):
        from samestep.modalities.processor.modality import Media

        return Media(config, needs)
    if supported.kinds == {"audio"} and any(_sources(config)):
        log.warning(f"No record has a clip, so only the model's decoder is used, on text; {NAME_THE_COLUMN}")
    if config.model.processor:
        raise InputError("model.processor is for a model that is given images or audio through one; leave it out")
    if is_speech(config, needs):
        from samestep.modalities.speech.modality import Speech

        return Speech(config, needs)
    if name and _trains_encoder(config, needs):
        return EncoderDecoder(config, needs)
    return TextModality(config, needs)


def _trains_encoder(config: Config, needs: Needs) -> bool:
    """A model such as BART is also a causal language model. It trains as one unless its records have prompts."""
    kind = encoder_decoder_of(config.model.source.base)
    if kind != "or_decoder":
        return kind == "only"
    if not config.model.source.legacy:
        for source in islice(_sources(config), 1):
            for example in replace(source, reading=replace(source.reading, pairs=needs.pairs)).first_examples():
                if isinstance(example, examples.Text) and example.trained_from is not None:
                    return True
    log.warning("Only the model's decoder is used; a new run on prompts and completions trains its encoder too")
    return False


def plans_with_processor(config: Config, needs: Needs) -> bool:
    """As `modality_for` would decide, but without downloading any data."""
    if needs.head == "score":
        return False
    supported = media_of(config.model.source.base) if needs.labels == "tokens" else ModelModalities()
    return supported.kinds == {"audio"} or _needs_processor(config, supported, local=True)


def _needs_processor(config: Config, supported: ModelModalities, local: bool = False) -> bool:
    """A model such as Gemma 3 is also a causal language model. It trains as one unless a record has media."""
    if not supported.kinds or not supported.text_alone or config.model.processor:
        return bool(supported.kinds)
    ignored: list[locations.File] = []
    for source in _sources(config, local):
        columns = source.reading.columns
        if source.files[0].has_columns:
            is_stream = source.reading.stream
            kinds = kinds_in_first_records(source, _GLANCED_RECORDS) if is_stream else MediaIndex(source).kinds
            # If data.columns names only text columns, the media are left out. Whisper cannot train without them.
            named = {kind for role, kind in ROLES.items() if role in columns}
            by_name = kinds.in_columns if not columns or supported.kinds == {"audio"} else frozenset()
            if supported.kinds & (kinds.in_messages | named | by_name):
                return True
            ignored += source.files[:1] * ("image" in supported.kinds & kinds.in_columns)
    for file in ignored[:1]:
        log.warning(f"{file} has images, which data.columns does not name, so this trains on its text alone")
    return False


def is_speech(config: Config, needs: Needs, *, look: bool = True, download: bool = True) -> bool:
    """Judged by the config, or else by the first records of each local source, or of the first remote one."""
    if needs.labels == "audio_codes" or config.data.audio != Audio():
        return True
    if not look:
        return False
    for source in list(_sources(config, local=True)) or islice(_sources(config), int(download)):
        if "audio" in source.reading.columns:
            return True
        try:
            kinds = kinds_in_first_records(source, _GLANCED_RECORDS)
        except InputError:  # which the modality raises again when it reads the source
            continue
        if "audio" in kinds.in_columns:
            if not source.reading.columns:
                return True
            log.warning(
                f"{source.files[0]} has audio, which data.columns does not name, so this trains on its text alone; "
                "add `audio: audio` to the columns for a recognizer"
            )
            break
    return False


def _sources(config: Config, local: bool = False) -> Iterator[SourceFiles]:
    """Datasets come last, since looking at one downloads it."""
    data = config.data
    lists = [("validation", data.eval), ("test", data.test)]
    listed = [(source, "train") for stage in data.training_stages for source in stage.train]
    listed += [(source, split) for split, sources in lists if isinstance(sources, list) for source in sources]
    for source, split in sorted(listed, key=lambda entry: entry[0].path is None):
        if local and (source.path is None or "://" in str(source.path)):
            continue
        # The modality warns and fails again if it needs this source, which an evaluation may not.
        locations.log.addFilter(drop_all := lambda record: False)
        try:
            source_files = SourceFiles.of(source, data, split)
        except InputError:
            continue
        finally:
            locations.log.removeFilter(drop_all)
        yield source_files
