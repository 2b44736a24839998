"""Looks into a transformers or peft model that a program has loaded, to tell which files would give the same model."""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samestep.console import quiet_libraries
from samestep.errors import InputError, first_line, some
from samestep.models import lora
from samestep.models.base_weights import checksum_of
from samestep.models.pretrained import StoredWeights
from samestep.models.stored_adapter import unsupported_settings
from samestep.models.structure import aliases, plain_name, set_tensor

# Their hooks and wrappers only move tensors between devices, or prepare for gradient checkpointing.
_LIBRARIES = ("transformers", "peft", "accelerate")
_NOT_CONTENT = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "_commit_hash")


@dataclass(frozen=True)
class Comparison:
    """How a loaded model's base weights relate to the files that it was loaded from."""

    #: For each tensor that the files have, its number of rows there. The rest were drawn when the model was loaded.
    rows: dict[str, int]
    is_equal: bool
    #: Whether the model only adds to the files' weights, or rounds them to its dtype.
    is_based_on: bool


class LoadedModel:
    """A view of the module as it is now. Tensors have the names that they would have without peft."""

    def __init__(self, module: nn.Module) -> None:
        inner: Any = getattr(module, "_orig_mod", module)  # under torch.compile
        self.adapters: dict[str, Any] = getattr(inner, "peft_config", None) or {}
        self.inner: Any = inner.get_base_model() if self.adapters and hasattr(inner, "get_base_model") else inner
        self.is_transformers = isinstance(self.inner, PreTrainedModel)
        #: The base model's tensors, and the adapter's, which include its trained copies of the base's layers.
        self.base: dict[str, Tensor] = {}
        self.adapter: dict[str, Tensor] = {}
        stored = self.inner.state_dict(keep_vars=True)
        for path, tensor in (*self.inner.named_parameters(), *self.inner.named_buffers()):
            name = self._plain(path)
            if path in stored or isinstance(tensor, nn.Parameter):
                is_adapter = self.adapters and (".lora_" in path or ".modules_to_save." in path)
                (self.adapter if is_adapter else self.base)[name] = tensor

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that the model computes with."""
        return self.base | self.adapter

    @property
    def is_4bit(self) -> bool:
        return any(map(is_packed, self.base.values()))

    def obstacle(self, trust_remote_code: bool) -> str | None:
        """Why a model that is built from this one's config and weights would compute something else, if it would."""
        kind = type(self.inner)
        if not self.is_transformers:
            return "it is not a model of transformers"
        is_trusted = trust_remote_code and kind.__module__.startswith("transformers_modules.")
        if not kind.__module__.startswith("transformers.models.") and not is_trusted:
            return f"its class {kind.__name__} is not one of transformers'"
        quantization = getattr(self.inner.config, "quantization_config", None)
        if quantization and getattr(quantization, "bnb_4bit_quant_type", None) != "nf4":
            return "it is quantized, and not to NF4 by bitsandbytes"
        return self._adapter_obstacle() or self._alteration()

    @cached_property
    def skeleton(self) -> Any:
        """The base model, built afresh on the meta device."""
        return self._on_meta(self.inner.config)

    def compare(self, name: str, config: Any) -> Comparison:
        """With the weights files of the model `name`, which `config` describes."""
        stored, rows = StoredWeights(self._on_meta(config), name), dict[str, int]()
        is_equal = is_based_on = True
        for unit in stored.units:
            for key, theirs in stored.read(unit).items():
                ours = self.base.get(key)
                if ours is not None and is_packed(ours):  # which cannot have been trained
                    rows[key] = len(ours)
                    continue
                if ours is None or ours.shape[1:] != theirs.shape[1:] or ours.numel() < theirs.numel():
                    is_based_on = False
                    continue
                ours, theirs = torch.atleast_1d(ours.detach(), theirs)
                has_grown, ours = len(ours) > len(theirs), ours[: len(theirs)].cpu()
                matches = torch.equal(ours, theirs.to(ours.dtype))
                rows |= {key: len(theirs)} if matches or not has_grown else {}
                is_based_on = is_based_on and matches
                is_equal = is_equal and not has_grown and torch.equal(ours.to(theirs.dtype), theirs)
        return Comparison(rows, is_equal and is_based_on and rows.keys() == self.base.keys(), is_based_on)

    def digest(self, with_adapter: bool = True) -> str:
        """A hash of the tensors and the config. Neither the device nor a wider dtype changes it."""
        of_adapter = [self._adapter_settings, *self._content(self.adapter)] if with_adapter else []
        return self._hash(self._base_content + of_adapter)

    def identity(self, rows: Mapping[str, int] | None) -> str:
        """`digest`, without the values that are drawn anew each time that the program runs.

        Those are an untrained adapter's, and with `rows` all that the model's files lack, such as a new head.
        """
        base = {name: torch.atleast_1d(self.base[name])[:count] for name, count in (rows or {}).items()}
        content = self._base_content if rows is None else self._content(base)
        is_trained = any(tensor.any() for name, tensor in self.adapter.items() if ".lora_B." in name)
        shapes = [(name, tuple(tensor.shape)) for name, tensor in self.tensors.items()]
        return self._hash(
            [self._adapter_settings, *shapes, *content, *self._content(self.adapter if is_trained else {})]
        )

    def adapter_file(self) -> dict[str, Tensor]:
        """The adapter's tensors, as peft names them in a file."""
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.adapter.items()}
        for in_file, in_model in lora.SUFFIXES.items():
            tensors = {name.replace(in_model, in_file): tensor for name, tensor in tensors.items()}
        return {lora.FILE_PREFIX + name: tensor for name, tensor in tensors.items()}

    @property
    def _adapter_settings(self) -> list[Any]:
        """Those that its tensors' shapes do not show."""
        keys = ("lora_alpha", "lora_dropout", "use_rslora")
        return [getattr(config, key, None) for config in self.adapters.values() for key in keys]

    @cached_property
    def _base_content(self) -> list[Any]:
        return self._content(self.base)

    def _plain(self, path: str) -> str:
        for adapter in map(re.escape, self.adapters):
            path = re.sub(rf"\.(original_module|modules_to_save\.{adapter})\.", ".", plain_name(path))
            path = re.sub(rf"(\.lora_\w+)\.{adapter}\.", r"\1.default.", path)
        return path

    def _on_meta(self, config: Any) -> Any:
        """Weights that this model does not tie are not tied there either."""
        with torch.device("meta"), quiet_libraries():
            model = type(self.inner)(copy.deepcopy(config))
        model.keeps_head = True  # so that `StoredWeights` reads a classifier's output layer too
        for name in aliases(model).keys() & self.base.keys():
            set_tensor(model, name, nn.Parameter(torch.empty_like(model.get_parameter(name))))
        return model

    def _content(self, tensors: Mapping[str, Tensor]) -> list[Any]:
        plain = {name: tensor.detach() for name, tensor in tensors.items() if tensor.layout == torch.strided}
        real = {name: torch.view_as_real(tensor) if tensor.is_complex() else tensor for name, tensor in plain.items()}
        return [(name, tuple(tensor.shape), checksum_of(tensor)) for name, tensor in real.items() if tensor.numel()]

    def _hash(self, content: list[Any]) -> str:
        config = json.loads(self.inner.config.to_json_string()) if self.is_transformers else {}
        settings = {key: value for key, value in config.items() if key not in _NOT_CONTENT}
        return hashlib.sha256(json.dumps([sorted(content, key=repr), settings]).encode()).hexdigest()[:32]

    def _adapter_obstacle(self) -> str | None:
        if not self.adapters:
            return None
        if len(self.adapters) > 1:
            return "it has several adapters"
        (config,) = self.adapters.values()
        # The base weights are taken as they are now, so it does not matter whether an initialization changed them.
        settings = config.to_dict() | {"init_lora_weights": True}
        if keys := unsupported_settings(settings):
            return f"its adapter has {keys[0]} = {settings.get(keys[0])}"
        layers = [layer for layer in self.inner.modules() if hasattr(layer, "lora_A")]
        if any(layer.merged or layer.disable_adapters for layer in layers):
            return "its adapter is merged or disabled"
        matrices = {name: tensor for name, tensor in self.adapter.items() if ".lora_" in name}
        if len({tensor.requires_grad for tensor in matrices.values()}) > 1:
            return "a part of its adapter is frozen"
        linear = set(lora.targets(self.skeleton, lora.Lora()))
        if others := [n for n in matrices if not lora.is_adapter(n) or n.partition(".lora_")[0] not in linear]:
            return f"its adapter has {some(others)}"
        tied = aliases(self.skeleton)
        if copies := sorted(self.adapter.keys() & {*tied, *tied.values()}):
            return f"its adapter unties {some(copies)}"
        return None

    def _alteration(self) -> str | None:
        try:
            built = self.skeleton
        except (InputError, ValueError, TypeError, RuntimeError) as error:
            return f"its config does not build: {first_line(error)}"
        tied = aliases(built)
        expected = {name: tensor.shape for name, tensor in built.state_dict().items() if name not in tied}
        shapes = {name: expected.get(name) if is_packed(t) else t.shape for name, t in self.base.items()}
        if different := sorted({name for name, _ in expected.items() ^ shapes.items()}):
            return f"it differs from its config in {some(different)}"
        kinds = {path: type(module) for path, module in built.named_modules()}
        for path, module in self.inner.named_modules():
            is_wrapped = type(module).__module__.partition(".")[0] in ("peft", "bitsandbytes")
            if kinds.get(path, type(module)) is not type(module) and not is_wrapped:
                return f"its {path} has been replaced by a {type(module).__name__}"
            if any(_library_of(function) not in _LIBRARIES for function in _additions(module)):
                return f"its {path or 'top module'} has a hook, or a forward of its own"
        if hooked := [name for name, tensor in self.tensors.items() if tensor._backward_hooks]:
            return f"its {some(hooked)} has a hook"
        return None


def is_packed(tensor: Tensor) -> bool:
    """Whether bitsandbytes holds this weight in 4 bits."""
    return hasattr(tensor, "quant_state")


def _additions(module: nn.Module) -> Iterator[Any]:
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks):
        yield from hooks.values()
    if "forward" in vars(module):
        yield vars(module)["forward"]


def _library_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__module__", "")).partition(".")[0]
