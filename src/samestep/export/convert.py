"""Converts a checkpoint to a Hugging Face folder or a PEFT adapter, in one CPU process."""

import logging
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto import modeling_auto

from samestep import storage
from samestep.checkpoint.run_folder import exported_step, mark_export
from samestep.checkpoint.store import Checkpoint
from samestep.config.schema.model import ModelSource
from samestep.engine.hardware import DTYPES
from samestep.errors import InputError, RunError, some, why_unwritten
from samestep.export.base import ExportBase
from samestep.export.base_files import files_in
from samestep.export.config import write_config
from samestep.export.files import PROCESSOR_FILES, TOKENIZER_FILES, matching
from samestep.export.merge_report import MergeReport
from samestep.export.plan import ExportPlan, custom_meta_model, multimodal_model, name_in_multimodal
from samestep.export.weights import write_weights
from samestep.kernels.four_bit import Packing, as_quantized, unpack
from samestep.modalities import prompt_format
from samestep.modalities.model_spec import BASE_CHECKSUM, SCORE_HEAD, check_base, model_of, saved_architecture
from samestep.modalities.speech import export as speech
from samestep.models import classifier, custom_adapter, lora
from samestep.models.architecture import media_of
from samestep.models.base_weights import base_weights, checksummed
from samestep.models.pretrained import with_new_tokens
from samestep.models.quantize import PACKED, SETTINGS_FILE, choose_packings, write_settings
from samestep.models.structure import plain_name
from samestep.report import card

log = logging.getLogger(__name__)

_REPLACED = (
    "config.json", "model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json",
    lora.CONFIG_FILE, lora.WEIGHTS_FILE, speech.CONFIG_FILE, speech.WEIGHTS_FILE, prompt_format.FILE, SETTINGS_FILE,
    classifier.ADAPTER_CONFIG_FILE,
)  # fmt: skip
# The Hub's `pipeline_tag` for each of transformers' MODEL_FOR_*_MAPPING_NAMES.
_TASKS = {
    "IMAGE_TEXT_TO_TEXT": "image-text-to-text",
    "CAUSAL_LM": "text-generation",
    "SPEECH_SEQ_2_SEQ": "automatic-speech-recognition",
    "CTC": "automatic-speech-recognition",
    "SEQ_TO_SEQ_CAUSAL_LM": "text-generation",
    "SEQUENCE_CLASSIFICATION": "text-classification",
    "TOKEN_CLASSIFICATION": "token-classification",
    "QUESTION_ANSWERING": "question-answering",
    "MASKED_LM": "fill-mask",
    "IMAGE_CLASSIFICATION": "image-classification",
    "AUDIO_CLASSIFICATION": "audio-classification",
}


def export_checkpoint(
    checkpoint: Checkpoint, to: Path, precision: str | None = None, merge: bool = False, check: bool = True
) -> Path:
    """Writes the export to `to`, which is new, empty, or an earlier export. `precision` defaults to the run's.

    A LoRA run gives an adapter, or with `merge` a full model. `check` logs how the export differs from its base model.
    """
    to, metadata, saved = to.resolve(), checkpoint.metadata, checkpoint.model_files
    if to.exists() and exported_step(to) is None and (to.is_file() or any(to.iterdir())):
        raise InputError(f"{to} is there already and is not an export; choose a new or empty folder")
    if merge and (saved / custom_adapter.NAMES_FILE).exists():
        raise InputError(
            "cannot merge the adapter of a module of your own; after fit, call its merge_and_unload() and save that"
        )
    base, dtype = ExportBase(checkpoint), DTYPES[precision or metadata["precision"]]
    try:
        staging = storage.fresh_staging(to)
        for name in storage.files(saved):  # without their permissions, since the run may be read-only
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(saved / name, staging / name)
        if metadata.get("own_model"):  # it trained under autocast, so its weights are cast only on request
            plan = _write_custom(checkpoint, base, dtype if precision else None, staging)
        else:
            plan = _write_built(checkpoint, base, dtype, merge, staging)
        speech.write_weights(checkpoint, dtype, staging)
        base.add_files(plan, staging)
        if check:
            base.check(staging)
        card.write(metadata, checkpoint.path.parent.parent, staging, to, _task(checkpoint, plan))
        if to.exists():
            _move_into(staging, to)
            mark_export(to, checkpoint)
        else:
            mark_export(staging, checkpoint)
            storage.publish(to)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write the export {to}: {why_unwritten(error)}") from None
    finally:
        shutil.rmtree(storage.staging_path(to), ignore_errors=True)
    return to


def replaced_by(new: Collection[str], old: Iterable[str]) -> list[str]:
    """Returns the files of an earlier export that a loader would mistake for part of the new one."""
    tokenizer = (*TOKENIZER_FILES, *PROCESSOR_FILES) if matching(new, TOKENIZER_FILES) else ()
    return matching(old, (*_REPLACED, *tokenizer))


def _names(checkpoint: Checkpoint) -> list[str]:
    return [key.removeprefix("model/") for key in checkpoint.tensors.entries if key.startswith("model/")]


def _read(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, Tensor]:
    stored = checkpoint.tensors.read(keys) if (keys := [f"model/{name}" for name in names]) else {}
    return {key.removeprefix("model/"): tensor for key, tensor in stored.items()}


def _write_built(checkpoint: Checkpoint, base: ExportBase, dtype: torch.dtype, merge: bool, folder: Path) -> ExportPlan:
    """Writes a model that the run built from `model.name`."""
    architecture = saved_architecture(checkpoint, str(checkpoint.model_files.absolute()))
    meta_model, as_adapter = architecture.meta_model(), model_of(checkpoint).lora is not None and not merge
    if as_adapter and BASE_CHECKSUM not in checkpoint.tensors.entries:
        log.info("The base weights are random, so no adapter could be loaded onto them: the export is merged")
        as_adapter = False
    plan = base.plan(meta_model, architecture.config, weights=not as_adapter)
    if as_adapter:
        _write_adapter(checkpoint, meta_model, multimodal_model(meta_model, architecture.config), dtype, folder)
    else:
        _write_full_model(checkpoint, meta_model, plan, dtype, folder)
    return plan


def _write_custom(
    checkpoint: Checkpoint, base: ExportBase, dtype: torch.dtype | None, folder: Path
) -> ExportPlan | None:
    """Writes a user's module. Returns a plan if it is one of transformers' models."""
    adapter = custom_adapter.take_names(folder)
    stored = {name.removeprefix("_orig_mod."): name for name in _names(checkpoint)}  # under torch.compile
    shapes = {name: checkpoint.tensors.entries[f"model/{key}"].size for name, key in stored.items()}
    if (meta_model := custom_meta_model(folder, shapes)) is not None:

        def read(names: list[str]) -> dict[str, Tensor]:
            loaded = _read(checkpoint, (stored[name] for name in names))
            return {name: loaded[stored[name]] for name in names}

        plan = base.plan(meta_model, meta_model.config, weights=True)
        write_weights(meta_model, read, plan, dtype, folder, sharded=False)
        write_config(plan, dtype or meta_model.config.dtype, {}, folder)
        return plan
    loaded = _read(checkpoint, set(adapter.values()) if adapter else stored.values())
    tensors = {name: t.to(dtype) if dtype and t.is_floating_point() else t for name, t in loaded.items()}
    if adapter:  # cloned, since safetensors refuses tied tensors that share memory
        lora.save_weights({key: tensors[name].clone() for key, name in adapter.items()}, folder)
    else:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return None


def _write_adapter(
    checkpoint: Checkpoint, meta_model: Any, multimodal: Any | None, dtype: torch.dtype, folder: Path
) -> None:
    """If `meta_model` is the language model of a `multimodal` one, the adapter is written for the latter."""
    spec, buffers = model_of(checkpoint), dict(meta_model.named_buffers())
    assert spec.lora is not None
    trained = {n: t if n in buffers else t.to(dtype) for n, t in _read(checkpoint, _names(checkpoint)).items()}
    base = _base_of_adapter(spec.source)
    if multimodal is None:
        lora.write_adapter(meta_model, base, spec.lora, trained, folder)
    else:
        renamed = {name_in_multimodal(name, meta_model, multimodal): tensor for name, tensor in trained.items()}
        lora.write_adapter(multimodal, base, spec.lora, renamed, folder, name_class=True)
        log.info(f"The adapter is for {type(multimodal).__name__}: load its base with that class, or use AutoPeftModel")
    if classifier.is_classifier(meta_model):
        write_config(ExportPlan(type(meta_model).__name__, meta_model.config), None, {}, folder)
        shutil.copyfile(folder / "config.json", folder / classifier.ADAPTER_CONFIG_FILE)
        log.info(f"The adapter's labels are in {classifier.ADAPTER_CONFIG_FILE}: load it with that config, or merge")
    (folder / "config.json").unlink()  # with it, transformers would look for the base model in this folder
    if spec.quantize:
        write_settings(spec.source.base, folder)
        log.info("The adapter was trained on a 4-bit base: load its base in NF4 with bitsandbytes, or merge")
    if spec.overrides:
        log.warning(f"An adapter cannot record model.overrides: load its base with {some(spec.overrides)}, or merge")


def _base_of_adapter(source: ModelSource) -> str:
    """A loaded model's own files, if the adapter fits them, rather than its copy in the cache."""
    if source.loaded is None:
        return source.base
    if source.loaded.origin and source.loaded.is_based_on_origin:
        return source.loaded.origin
    log.warning(f"The adapter's base is {source.base}, in the cache; export it merged to have a model that lasts")
    return source.base


def _write_full_model(
    checkpoint: Checkpoint, meta_model: Any, plan: ExportPlan, dtype: torch.dtype, folder: Path
) -> None:
    spec, checkpoint_is_full = model_of(checkpoint), BASE_CHECKSUM not in checkpoint.tensors.entries
    stored = {plain_name(name): name for name in _names(checkpoint)}
    adapters = _read(checkpoint, filter(lora.is_adapter, stored))
    checksum, pending = torch.zeros((), dtype=torch.int64), dict[str, Tensor]()
    base = checksummed(
        () if checkpoint_is_full else base_weights(saved_architecture(checkpoint), spec, seed=0), checksum
    )

    def from_base(name: str) -> Tensor:
        while name not in pending:  # the base is read in the same order, so few tensors are pending
            base_name, tensor = next(base, (None, None))
            if base_name is None or tensor is None:
                raise InputError(f"neither {checkpoint.path} nor its base model has {name}")
            if base_name not in stored:
                pending[base_name] = tensor
        return with_new_tokens(pending.pop(name), meta_model.get_parameter_or_buffer(name).shape)

    packings, report = _packings(checkpoint, meta_model, stored), MergeReport(dtype)

    def frozen(name: str) -> Tensor:
        """With the values that it had in training."""
        if name not in packings:
            return from_base(name)
        if checkpoint_is_full:
            (packed,) = _read(checkpoint, [stored[name + PACKED]]).values()
            return unpack(packed, packings[name])
        report.add_quantized(original := from_base(name), quantized := as_quantized(original, packings[name]))
        return quantized

    def read(names: list[str]) -> dict[str, Tensor]:
        trained = _read(checkpoint, (stored[name] for name in names if name in stored))
        unit = {name: trained[stored[name]] if name in stored else frozen(name) for name in names}
        for name, weight in unit.items():
            unit[name] = lora.merged(meta_model, name, weight, adapters, spec.lora) if spec.lora else weight
            if unit[name] is not weight or name in packings:
                report.add_merged(weight, unit[name])
        return unit

    write_weights(meta_model, read, plan, dtype, folder)
    write_config(plan, dtype, spec.overrides, folder)
    if not checkpoint_is_full:
        for _ in base:  # the checksum covers the remaining tensors too
            pass
        check_base(checkpoint, checksum, spec)
    if spec.lora:
        report.announce(spec.source.base)


def _packings(checkpoint: Checkpoint, meta_model: Any, trained: Collection[str]) -> dict[str, Packing]:
    """The weights that the run held in 4 bits, if that changed any value."""
    if not (spec := model_of(checkpoint)).quantize:
        return {}
    for name, weight in meta_model.named_parameters():
        weight.requires_grad_(name in trained)
    return choose_packings(meta_model, spec, saved_architecture(checkpoint) if spec.init == "pretrained" else None)


def _task(checkpoint: Checkpoint, plan: ExportPlan | None) -> str | None:
    """Returns the Hub's `pipeline_tag`."""
    if plan is None:
        return None
    if checkpoint.metadata.get("own_model"):
        mappings = {kind: getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in _TASKS}
        return next((_TASKS[kind] for kind, names in mappings.items() if plan.class_name in names.values()), None)
    if SCORE_HEAD in checkpoint.metadata:
        return "text-classification"
    saved = str(checkpoint.model_files.absolute())
    if described := speech.Description.of(saved):
        return "automatic-speech-recognition" if described.special_tokens else None
    kinds = media_of(saved).kinds if plan.has_processor or checkpoint.metadata.get("media") else frozenset()
    if kinds == {"audio"}:
        return "automatic-speech-recognition" if plan.config.model_type == "whisper" else "audio-text-to-text"
    return "image-text-to-text" if kinds else "text-generation"


def _move_into(staging: Path, to: Path) -> None:
    """Moves file by file, so that any other files that the user keeps in the folder stay."""
    mark_export(to, None)
    for name in replaced_by(files_in(staging), files_in(to)):
        (to / name).unlink()
    shutil.copytree(staging, to, dirs_exist_ok=True, copy_function=shutil.move)
