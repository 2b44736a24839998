"""LLaMA-Factory's configs. The defaults are those of LLaMA-Factory 0.9.5."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from samestep.config.syntax import read_file
from samestep.config.translate import models, objectives, training
from samestep.config.translate.translation import Translation
from samestep.errors import InputError, reraise_as

_DEFAULTS: dict[str, Any] = training.DEFAULTS | {
    "dataset_dir": "data", "finetuning_type": "lora", "freeze_trainable_layers": 2, "lora_dropout": 0.0, "lora_r": 8,
    "lora_target_modules": "all", "max_length": 2048, "simpo_gamma": 0.5, "stage": "sft",
}  # fmt: skip
_METHODS = {"pt": "sft", "rm": "reward"}
# Its names for the roles of columns, where samestep's differ.
_ROLES = {"prompt": "instruction", "query": "input", "response": "output", "audios": "audio", "kto_tag": "label"}


class _Dataset(BaseModel):
    """An entry of dataset_info.json."""

    hf_hub_url: str | None = None
    file_name: str | None = None
    cloud_file_name: str | None = None
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    num_samples: int | None = None
    columns: dict[str, str | None] = {}


def translate(source: Translation, folder: Path) -> None:
    """`folder` holds the config."""
    if source.has("model") and not source.has("model_name_or_path"):
        raise InputError("it is for LLaMA-Factory's experimental v1 trainer, whose keys samestep does not translate")
    source.defaults = _DEFAULTS | {"lora_alpha": 2 * (source.get("lora_r", int) or _DEFAULTS["lora_r"])}
    stage = source.get("stage", str)
    objectives.carry_method(source, _METHODS.get(stage, stage), "stage")
    _weights(source)
    models.carry_template(source, "template")
    _datasets(source, folder, is_text=stage == "pt")
    if stage in ("pt", "sft"):
        packs = source.get("neat_packing", bool) or source.get("packing", bool)
        packs = stage == "pt" if packs is None else packs
        source.carry(
            "data.packing", "none" if not packs else "concat" if stage == "pt" else "whole", "packing", "neat_packing"
        )
    if stage != "pt":
        source.notes.append("An overlong example loses its end here, where LLaMA-Factory shortens its prompt too")
    for key, targets in (("train_on_prompt", "all"), ("mask_history", "last_answer")):
        if source.get(key, bool):
            source.carry("data.train_on", targets, key)
    if source.has("enable_thinking"):
        source.carry(
            "data.chat_template_kwargs", {"enable_thinking": source.get("enable_thinking", bool)}, "enable_thinking"
        )


def _weights(source: Translation) -> None:
    kind = source.get("finetuning_type", str)
    if kind not in ("lora", "full", "freeze"):
        raise InputError(f"samestep has no finetuning_type {kind!r}; it has lora, full and freeze")
    models.carry_lora(source, kind == "lora", "finetuning_type")
    is_nf4 = source.get("quantization_bit", int) == 4 and source.get("quantization_method") in (
        None,
        "bnb",
        "bitsandbytes",
    )
    models.carry_weights(source, is_nf4, "quantization_bit", "quantization_method")
    if kind == "freeze":
        count, keys = source.get("freeze_trainable_layers", int), ("finetuning_type", "freeze_trainable_layers")
        source.needless.pop("finetuning_type", None)
        source.carry("model.freeze", ["*"], *keys)
        source.carry("model.keep_trainable", [f"last {count} layers" if count > 0 else f"layers 0-{-count - 1}"], *keys)
        if source.get("freeze_trainable_modules") == "all":
            source.mark_needless("whole layers train", "freeze_trainable_modules")
    elif source.get("freeze_vision_tower", bool):
        source.carry("model.freeze", ["vision"], "freeze_vision_tower")
    elif source.has("image_max_pixels") and not source.has("freeze_vision_tower"):
        source.carry("model.freeze", ["vision"])


def _datasets(source: Translation, folder: Path, is_text: bool) -> None:
    """Datasets are named in the config, and described in dataset_info.json."""
    data = source.get("dataset_dir", str)
    candidates = (
        parent / data / "dataset_info.json" for parent in (Path.cwd(), folder.absolute(), *folder.absolute().parents)
    )
    info = next(filter(Path.is_file, candidates), None)
    described = read_file(info) if info else {}
    for key, target in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        entries = {name: _source(name, described.get(name), info, is_text) for name in source.names(key)}
        if missing := ", ".join(repr(name) for name, entry in entries.items() if entry is None):
            source.mark_unsupported(
                f"no {data}/dataset_info.json gives a file or a Hub dataset for {missing}; set {target}", key
            )
        elif entries:
            source.carry(target, list(entries.values()), key)
    with reraise_as(InputError, "interleave_probs", ValueError):
        weights = [float(weight) for weight in source.names("interleave_probs")]
    entries_to_mix = source.values.get("data.train", ())
    if str(source.get("mix_strategy")).startswith("interleave") and len(weights) == len(entries_to_mix) > 0:
        mixture = [entry | {"weight": weight} for entry, weight in zip(entries_to_mix, weights, strict=True)]
        source.carry("data.train", mixture, "mix_strategy", "interleave_probs")
    elif source.get("mix_strategy") == "concat":
        source.mark_needless("sources without weights are joined", "mix_strategy")


def _source(name: str, description: Any, info: Path | None, is_text: bool) -> dict[str, Any] | None:
    if description is None or info is None:
        return None
    with reraise_as(InputError, f"{info}: {name}", ValidationError):
        dataset = _Dataset.model_validate(description)
    entry: dict[str, Any]
    if dataset.hf_hub_url and dataset.folder:
        entry = {"path": f"hf://datasets/{dataset.hf_hub_url}/{dataset.folder}"}
    elif dataset.hf_hub_url:
        entry = {"dataset": dataset.hf_hub_url, "subset": dataset.subset, "split": dataset.split or "train"}
    elif dataset.cloud_file_name or dataset.file_name:
        entry = {"path": dataset.cloud_file_name or os.path.relpath(info.parent / str(dataset.file_name))}
    else:
        return None
    roles = _ROLES | ({"prompt": "text"} if is_text else {})
    columns = {roles.get(role, role): column for role, column in dataset.columns.items() if column and role != "videos"}
    renamed = {
        role: column
        for role, column in columns.items()
        if column != role and (role, column) != ("messages", "conversations")
    }
    entry |= {"name": name, "columns": renamed, "max_records": dataset.num_samples}
    return {key: value for key, value in entry.items() if value}
