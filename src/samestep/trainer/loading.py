"""Loading a trained model outside a run, to generate from it."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from samestep.checkpoint.run_folder import RunFolder, exported_step
from samestep.checkpoint.store import METADATA, Checkpoint
from samestep.config import Config, schema
from samestep.config.schema.audio import Audio
from samestep.config.schema.model import ModelSource
from samestep.console import quiet_libraries
from samestep.distributed import World
from samestep.engine import hardware
from samestep.engine.generation.unmerged import UnmergedGenerator
from samestep.errors import InputError, RunError, reraise_as
from samestep.export.base_files import BaseFiles
from samestep.export.convert import export_checkpoint
from samestep.export.files import PROCESSOR_FILES, TOKENIZER_FILES, copy_files, matching
from samestep.export.plan import named_class
from samestep.modalities import prompt_format
from samestep.modalities.base import Modality
from samestep.modalities.encoder_decoder import EncoderDecoder
from samestep.modalities.model_spec import (
    BASE_CHECKSUM,
    ENCODER_DECODER,
    SCORE_HEAD,
    check_trusted,
    model_of,
    saved_architecture,
)
from samestep.modalities.speech import export as speech
from samestep.modalities.text import TextModality
from samestep.models.architecture import Architecture, encoder_decoder_of, media_of, read_json
from samestep.models.classifier import describes_classifier
from samestep.models.hub import from_pretrained
from samestep.models.processor import has_processor
from samestep.models.quantize import SETTINGS_FILE, round_base
from samestep.models.stored_adapter import StoredAdapter
from samestep.models.tokenizer import read_tokenizer
from samestep.trainer.build import Setup, build
from samestep.types import Needs

log = logging.getLogger(__name__)

# The keys of `model` that a checkpoint's own config, tokenizer and processor files do not record.
_MODEL_KEYS = {"lora", "init", "freeze", "keep_trainable", "quantize"}
_ASSETS = (
    *TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json", prompt_format.FILE, speech.CONFIG_FILE,
    speech.WEIGHTS_FILE,
)  # fmt: skip


@dataclass(frozen=True)
class UnmergedSetup:
    """The part of a `Setup` that generation needs, for an adapter that stays in peft's own model."""

    modality: Modality
    engine: UnmergedGenerator
    checkpoint: None = None


Loaded = Setup | UnmergedSetup


@contextmanager
def load(
    run_or_model: str,
    world: World,
    seed: int = 0,
    *,
    media: bool = False,
    may_be_audio: bool = False,
    layout: schema.Layout | None = None,
    trust_remote_code: bool = False,
) -> Iterator[Loaded]:
    """Place a run's newest checkpoint, a checkpoint, an export, an adapter or a Hub model on `world`'s devices.

    Every rank calls it. With `media`, a model that also works on text alone is loaded with its processor and towers.
    `may_be_audio` does the same, but only for a model that takes audio.
    """
    layout = layout or schema.Layout()
    with tempfile.TemporaryDirectory() as scratch, hardware.process_settings(world.device, layout):
        name, checkpoint = locate(run_or_model, world)
        adapter = None if checkpoint else StoredAdapter.find(name)
        if (adapter.config.get("task_type") == "SEQ_CLS") if adapter else _is_classifier(name, checkpoint):
            raise InputError(
                f"{run_or_model} is a classifier or a reward model, which generates no text; "
                "load it with transformers' pipeline('text-classification')"
            )
        if checkpoint:
            check_trusted(checkpoint, trust_remote_code)
        kinds = media_of(adapter.base if adapter else name).kinds
        media = (media and bool(kinds)) or (may_be_audio and "audio" in kinds)
        # These checkpoints lack a part of the model, or name its weights in their own way. An export completes them.
        source = model_of(checkpoint).source if checkpoint else ModelSource(name)
        has_layers = source.loaded and Path(source.named).is_dir()  # A loaded adapter's folder has no other files.
        if checkpoint and (
            checkpoint.metadata.get("own_model")
            or (source.adapter and not has_layers)
            or (media and not checkpoint.metadata.get("media"))
        ):
            name, checkpoint = str(export_checkpoint(checkpoint, Path(scratch, "model"), merge=True, check=False)), None
        if adapter:
            name, adapted = str(Path(scratch, "adapted")), with_peft(adapter, media, trust_remote_code, world)
            obstacle = _write_merged(adapted, adapter, trust_remote_code, world, Path(name))
            if obstacle:
                modality = _modality_for(
                    Config(seed=seed, model=_spec(name, trust_remote_code)), _uses_processor(name, media)
                )
                log.warning(f"{obstacle}. So peft generates, one answer at a time on each device, whatever the layout")
                yield UnmergedSetup(modality, UnmergedGenerator(adapted.to(world.device), world, seed))
                return
            del adapted
        stored = model_of(checkpoint).model_dump(include=_MODEL_KEYS) if checkpoint else {}
        spec = _spec(name, trust_remote_code, source.adapter if checkpoint else None, **stored)
        config = Config(seed=seed, model=spec, layout=layout)
        uses_processor = bool(checkpoint.metadata.get("media")) if checkpoint else _uses_processor(name, media)
        has_encoder = checkpoint.metadata.get(ENCODER_DECODER) if checkpoint else encoder_decoder_of(name)
        modality = EncoderDecoder(config, Needs()) if has_encoder else _modality_for(config, uses_processor)
        if checkpoint and BASE_CHECKSUM in checkpoint.tensors.entries:
            modality.model.base = saved_architecture(checkpoint), model_of(checkpoint)
        yield build(modality, world, checkpoint, sampler=None)


@contextmanager
def load_initial(config: Config, world: World) -> Iterator[Loaded]:
    """Place the model that a run of `config` would start from, without reading its data."""
    if _is_classifier(config.model.source.base, None):
        raise InputError("the model is a classifier or a reward model, which generates no text")
    data, base = schema.Data(chat_template_kwargs=config.data.chat_template_kwargs), config.model.source.base
    config = Config(seed=config.seed, model=config.model, data=data, layout=config.layout)
    uses_processor = _uses_processor(base, media=False)
    modality = EncoderDecoder(config, Needs()) if encoder_decoder_of(base) else _modality_for(config, uses_processor)
    with hardware.process_settings(world.device, config.layout):
        yield build(modality, world, None, sampler=None)


def locate(run_or_model: str, world: World) -> tuple[str, Checkpoint | None]:
    """Where the model's config and tokenizer are, and the checkpoint that has its weights if they are not there."""
    path, remote = Path(run_or_model).expanduser(), "://" in run_or_model
    if not remote and not path.exists():
        return run_or_model, None
    run = RunFolder(run_or_model if remote else path.absolute())
    is_checkpoint = not remote and (path / METADATA).exists() and (path / "tensors").is_dir()
    if checkpoint := Checkpoint(path.absolute()) if is_checkpoint else run.checkpoints.newest(world):
        if is_checkpoint and (damage := checkpoint.damage(world)):
            raise RunError(f"the checkpoint {checkpoint.path} is damaged: {damage}")
        return str(checkpoint.model_files.absolute()), checkpoint
    if remote:
        raise InputError(f"{run_or_model} is not a run folder with a checkpoint")
    return str(path.absolute() if exported_step(run.model) is None else run.model), None


def _is_classifier(name: str, checkpoint: Checkpoint | None) -> bool:
    return (
        SCORE_HEAD in checkpoint.metadata if checkpoint else describes_classifier(read_json(name, "config.json") or {})
    )


def _spec(name: str, trusted: bool, adapter: str | None = None, **keys: Any) -> schema.Model:
    # With `legacy`, the embeddings keep their stored size whichever tokens the tokenizer has.
    return schema.Model(name=name, trust_remote_code=trusted, **keys).with_source(
        ModelSource(name, adapter, legacy=True)
    )


def _uses_processor(name: str, media: bool) -> bool:
    modalities = media_of(name)
    # Whisper's decoder alone is also a causal language model, which is saved without an encoder or a processor.
    audio_only = modalities.kinds == {"audio"} and has_processor(name)
    return bool(modalities.kinds) and (media or audio_only or not modalities.text_alone)


def _modality_for(config: Config, uses_processor: bool) -> Modality:
    if description := speech.Description.of(str(config.model.name)):
        from samestep.modalities.speech.modality import Speech

        if description.special_tokens is None:
            raise InputError("this model is pretrained on audio alone; train a recognizer with it as model.name")
        data = schema.Data(audio=Audio.model_validate(description.front_end.metadata))
        return Speech(config.model_copy(update={"data": data}), Needs())
    if uses_processor:
        from samestep.modalities.processor.modality import Media

        return Media(config, Needs())
    return TextModality(config, Needs())


def with_peft(stored: StoredAdapter, media: bool, trusted: bool, world: World) -> Any:
    """The base with its adapter, in the host's memory. peft loads it, so every kind of adapter works."""
    from peft import PeftModel

    adapter, base, _ = stored.name, stored.base, stored.weights_file  # peft would unpickle any other file
    has_encoder = bool(encoder_decoder_of(base)) and stored.config.get("task_type") != "CAUSAL_LM"
    spec = schema.Model(name=base, trust_remote_code=trusted)
    architecture = Architecture.load(spec, media=_uses_processor(base, media), encoder_decoder=has_encoder)
    # With this key, the adapter's tensors are named for the base's own class, and not for the causal language model.
    names_its_class = stored.config.get("auto_mapping")
    kind: Any = (named_class(architecture.config) if names_its_class else None) or architecture.auto_class
    tokenizer = read_tokenizer(adapter, trusted) or read_tokenizer(base, trusted)
    with quiet_libraries():
        with reraise_as(InputError, f"cannot load {adapter}", OSError):
            model = from_pretrained(kind, base, trusted, dtype="float32" if world.device.type == "cpu" else "auto")
        if SETTINGS_FILE in BaseFiles(adapter).files:
            round_base(model, base)
        if (tokens := len(tokenizer or ())) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(tokens)
        with reraise_as(InputError, f"the adapter {adapter} does not fit its base model", RuntimeError, ValueError):
            return PeftModel.from_pretrained(model, adapter)


def _write_merged(adapted: Any, stored: StoredAdapter, trusted: bool, world: World, folder: Path) -> str | None:
    """Write the merged model to `folder`. If that is impossible, write all but the weights, and return the reason."""
    model = adapted.get_base_model()
    # save_pretrained refuses settings that published models have, and `UnmergedGenerator` applies them itself.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    needed = sum(weight.nbytes for weight in model.parameters()) * world.local_size
    (lacks_room,) = world.all_reduce_max([shutil.disk_usage(folder.parent).free < needed])
    merged = None
    with quiet_libraries():
        if not lacks_room and hasattr(adapted, "merge_and_unload"):
            with suppress(NotImplementedError, ValueError):  # which is how peft says that a kind does not merge
                merged = adapted.merge_and_unload()
        (model.config if merged is None else merged).save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    for source in map(BaseFiles, (stored.base, stored.name)):
        copy_files(source, matching(source.files, (*_ASSETS, *["*.py"] * trusted)), folder)
    if merged is not None:
        return None
    obstacle = (
        f"There is no room to merge {stored.name} in {tempfile.gettempdir()}, which TMPDIR sets"
        if lacks_room and hasattr(adapted, "merge_and_unload")
        else f"peft cannot merge the {adapted.active_peft_config.peft_type.value} adapter {stored.name} into its base"
    )
    if model.config.is_encoder_decoder or speech.Description.of(str(folder)):
        raise InputError(f"{obstacle}. An encoder-decoder or a speech model generates only when merged")
    return obstacle
