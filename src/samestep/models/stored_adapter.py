"""A PEFT adapter in a folder or on the Hub, which a run can go on training."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.config.schema.model import Lora
from samestep.errors import InputError, brief, some
from samestep.models import lora
from samestep.models.conversion import Converter
from samestep.models.hub import find_file, is_folder, missing_file_error
from samestep.models.pretrained import read_tensors, tensor_shapes
from samestep.models.structure import aliases, plain_name

# Each of these changes what the adapter computes. Other variants have tensors of their own, and are refused for those.
_UNSUPPORTED = ("rank_pattern", "alpha_pattern", "layer_replication", "target_parameters", "alora_invocation_tokens")
# All other initializations, such as PiSSA's, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class StoredAdapter:
    name: str

    @classmethod
    def find(cls, name: str) -> "StoredAdapter | None":
        """None if `name` is a full model, or no model at all."""
        return cls(name) if not find_file(name, "config.json") and find_file(name, lora.CONFIG_FILE) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        file = self._path(lora.CONFIG_FILE)
        try:
            return dict(json.loads(file.read_text(encoding="utf-8")))
        except (ValueError, TypeError):
            raise InputError(f"{file} does not hold a JSON object") from None

    @property
    def weights_file(self) -> Path:
        return self._path(lora.WEIGHTS_FILE)

    @property
    def base(self) -> str:
        base, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        if not base or not isinstance(base, str):
            raise InputError(f"{self._path(lora.CONFIG_FILE)} does not name its base model")
        if is_folder(base):
            return str(Path(base).absolute())
        return f"{base}@{revision}" if revision else base

    @cached_property
    def settings(self) -> Lora:
        """Its `targets` are only the last part of each layer's name. `keys_in` has the exact layers."""
        config = self.config
        for key in unsupported_settings(config):
            raise self._cannot_continue(f"it has {key} = {brief(config.get(key))}")
        layers = [key.removesuffix(".lora_A.weight") for key in self._shapes if key.endswith(".lora_A.weight")]
        try:
            return Lora(
                rank=config["r"],
                alpha=config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1),
                dropout=config.get("lora_dropout", 0.0),
                targets=sorted({layer.rpartition(".")[2] for layer in layers}),
                dora=bool(config.get("use_dora")),
            )
        except (KeyError, TypeError, ValueError):
            raise self._cannot_continue("it lacks a valid rank, an alpha or an adapted linear layer") from None

    def keys_in(self, model: Any) -> dict[str, list[str]]:
        """Maps each of the tensors' names in `model`, which has no adapters yet, to its keys in the file."""
        weight_of = {key: _base_weight(key) for key in self._shapes}
        # The adapter may be named for a multimodal class, of which `model` is only the language model.
        renamed = Converter(model).names_in_model([name for name, _ in weight_of.values()])
        tied, known, keys = aliases(model), model.state_dict().keys(), dict[str, list[str]]()
        if unknown := [key for key, (name, _) in weight_of.items() if renamed[name][0] not in known]:
            raise self._cannot_continue(f"the model has no place for {some(unknown)}")
        for key, (name, suffix) in weight_of.items():
            name = renamed[name][0]
            keys.setdefault(name.removesuffix(".weight") + suffix if suffix else tied.get(name, name), []).append(key)
        for name in keys.keys() & set(tied.values()):
            first, *others = (tensor for _, tensor in read_tensors(self.weights_file, keys[name]))
            if (self.config.get("modules_to_save") and not others) or not all(torch.equal(first, t) for t in others):
                raise self._cannot_continue(f"it unties {name} from the weight that the base model ties it to")
        return keys

    def check_fits(self, keys: Mapping[str, list[str]], model: Any) -> None:
        """`model` now has its adapters."""
        expected = {plain_name(name): tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        if missing := [name for name in expected if lora.is_adapter(name) and name not in keys]:
            raise self._cannot_continue(f"it lacks {some(missing)}")
        for name, (key, *_) in keys.items():
            if (shape := self._shapes[key]) != expected.get(name):
                raise self._cannot_continue(f"its {key} has the shape {shape}, and the model's {expected.get(name)}")

    def read(self, keys: Mapping[str, list[str]]) -> Iterator[tuple[str, Tensor]]:
        names = {key: name for name, (key, *_) in keys.items()}
        return ((names[key], tensor) for key, tensor in read_tensors(self.weights_file, list(names)))

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return tensor_shapes(self.weights_file)

    def _path(self, file: str) -> Path:
        if (path := find_file(self.name, file)) is None:
            raise missing_file_error(self.name, f"{self.name} has no {file}")
        return path

    def _cannot_continue(self, reason: str) -> InputError:
        return InputError(
            f"cannot go on training the adapter {self.name}: {reason}. "
            "Merge it into its base model with peft or `samestep export --merge`, and set model.name to the result"
        )


def unsupported_settings(config: Mapping[str, Any]) -> list[str]:
    """The keys of peft's config whose values samestep's adapters do not follow."""
    keys = ["peft_type"] * (config.get("peft_type") != "LORA") + [key for key in _UNSUPPORTED if config.get(key)]
    return keys + ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS)


def _base_weight(key: str) -> tuple[str, str]:
    """The base model's tensor that a key of the file belongs to, and the suffix if it is a part of an adapter."""
    name = plain_name(key.removeprefix(lora.FILE_PREFIX))
    for in_file, in_model in lora.SUFFIXES.items():
        if name.endswith(in_file):
            return f"{name.removesuffix(in_file)}.weight", in_model
    return name, ""
