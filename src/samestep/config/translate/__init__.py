"""Translating the configs of TRL, Axolotl and LLaMA-Factory. Each key is carried over, needless or unsupported."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from samestep.config.translate import axolotl, llamafactory, training, trl
from samestep.config.translate.translation import Translation
from samestep.errors import InputError

_LLAMAFACTORY_KEYS = {"stage", "finetuning_type", "cutoff_len", "template", "dataset"}
_TRL_KEYS = {"model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs"}
# Needless fields that `__post_init__` fills in: the first with any value, and the second with an empty one.
_ALWAYS_FILLED = ("accelerator_config", "disable_tqdm", "activation_checkpointing", "gradient_checkpointing", "do_eval")
_FILLED_EMPTY = ("debug", "dataloader_pin_memory", "pad_to_multiple_of")


def trainer_of(given: Mapping[str, Any]) -> str | None:
    """The trainer that a config was written for. None if it has sections, as samestep's has, or no known key."""
    if any(isinstance(given.get(section), Mapping) for section in ("model", "data", "train")):
        return None
    if "base_model" in given:
        return "Axolotl"
    return "LLaMA-Factory" if given.keys() & _LLAMAFACTORY_KEYS else "TRL" if given.keys() & _TRL_KEYS else None


def from_file(
    given: Mapping[str, Any], path: Path, devices: int | None = None, method: str | None = None
) -> Translation:
    """Translate the content of the file `path`, for a job that ran on `devices`. `method` is TRL's command."""
    if (trainer := trainer_of(given)) is None:
        raise InputError(
            "it is not a config of TRL, Axolotl or LLaMA-Factory, which name a model_name_or_path or a base_model"
        )
    if method and trainer != "TRL":
        raise InputError(f"--method is for TRL's configs, and this one of {trainer} names its method itself")
    source = Translation(trainer, given)
    if trainer == "TRL":
        trl.translate(source, method or trl.method_of(source, path.name))
    elif trainer == "Axolotl":
        axolotl.translate(source)
    else:
        llamafactory.translate(source, path.parent)
    training.carry_all(source, devices)
    source.finish()
    return source


def from_arguments(arguments: Any, devices: int, has_completions: bool = False, has_eval: bool = False) -> Translation:
    """Translate a `TrainingArguments`, or one of TRL's subclasses. Only the fields that the user changed are named.

    `has_completions` says that the data has the columns prompt and completion, and `has_eval` that there is a set.
    """
    fields = [field for field in dataclasses.fields(arguments) if field.init]
    values = {field.name: _plain(getattr(arguments, field.name)) for field in fields}
    defaults = {
        field.name: _plain(field.default_factory() if callable(field.default_factory) else field.default)
        for field in fields
    }
    classes = [base.__name__ for base in type(arguments).__mro__ if base.__module__.startswith("trl.")]
    trainer, method = ("TRL", classes[0].removesuffix("Config").lower()) if classes else ("transformers", "sft")
    derived = {*_ALWAYS_FILLED, *(key for key in _FILLED_EMPTY if not values.get(key))}
    if values.get("steps_per_generation"):  # TRL computes each of the two from the other.
        derived.add("generation_batch_size")
    changed = {key: value for key, value in values.items() if value != defaults[key] and key not in derived}
    source = Translation(trainer, changed)
    source.defaults = {key: value for key, value in values.items() if key in trl.DEFAULTS}
    source.defaults |= {"completion_only_loss": has_completions}
    if has_eval:
        source.values["data.eval"] = None
    trl.translate(source, method)
    training.carry_all(source, devices)
    source.values.pop("data.eval", None)
    source.finish()
    return source


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
