"""Chooses the frozen weights that a LoRA run holds in 4 bits, and gives their layers a packed parameter.

The choice is only recorded on the meta-device model, whose shapes the planner still reads. `pack_layers` applies it
just before the weights are allocated. A model that is never packed, such as `verify`'s, loads the dequantized values.
"""

import copy
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from samestep.config.schema.model import Lora, Model
from samestep.errors import InputError
from samestep.kernels.four_bit import PackedLinear, Packing, as_quantized, unpack
from samestep.models.architecture import Architecture
from samestep.models.pretrained import StoredWeights
from samestep.models.quantized_files import FileFormat
from samestep.models.structure import blocks, experts_in, plain_name

#: A packed parameter has its weight's name with this suffix.
PACKED = "_packed"
SETTINGS_FILE = "quantization_config.json"
_HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_packings(
    model: Any, spec: Model, architecture: Architecture | None, pack_published: bool = True
) -> dict[str, Packing]:
    """Records the packings on the model's layers, and returns them by the weights' names without adapters.

    Without `architecture`, no weights file is opened, and a published 4-bit base is taken to have the usual layers.
    """
    if spec.lora is None:
        return {}
    files = FileFormat.of(spec.source.base) if spec.init == "pretrained" else FileFormat(dtype="bfloat16")
    published: dict[str, str] = {}
    if pack_published and files.kind in ("nf4", "mxfp4"):
        if architecture is None:
            usual = (name for name, layer, _ in _matrices(model) if _is_linear(layer) == (files.kind == "nf4"))
            published = dict.fromkeys(usual, files.kind)
        else:
            published = StoredWeights(architecture.as_stored().meta_model(), spec.source.base).four_bit_kinds()
    chosen = {}
    for name, layer, attribute in _matrices(model):
        if not getattr(layer, attribute).requires_grad and (kind := published.get(name, spec.quantize)):
            chosen[name] = _packing(layer, attribute, kind, files)
            vars(layer).setdefault("packings", {})[attribute] = chosen[name]
    if spec.quantize and not chosen:
        raise InputError(f"model.quantize = {spec.quantize} finds no frozen linear layer in this model's blocks")
    return chosen


def write_settings(base: str, adapter: Path) -> None:
    """Records beside an adapter that its base was quantized, as the arguments of transformers' BitsAndBytesConfig."""
    if FileFormat.of(base).kind != "nf4":  # which is loaded in 4 bits anyway
        (adapter / SETTINGS_FILE).write_text(json.dumps({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}) + "\n")


@torch.no_grad()
def round_base(model: Any, base: str) -> None:
    """Gives a loaded model the values that `model.quantize` gives the base of a run. It stays dequantized."""
    spec = Model(name=base, lora=Lora(), quantize="nf4")
    for name, packing in choose_packings(model.requires_grad_(False), spec, None).items():
        model.get_parameter(name).copy_(as_quantized(model.get_parameter(name), packing))


def packings_in(model: nn.Module) -> list[Packing]:
    return [packing for layer in model.modules() for packing in vars(layer).get("packings", {}).values()]


def pack_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Replaces the chosen weights with packed parameters. Reading such a weight then dequantizes it to `dtype`."""
    layer: Any
    for layer in model.modules():
        if packings := vars(layer).get("packings"):
            for attribute, packing in packings.items():
                delattr(layer, attribute)
                packed = torch.empty(packing.nbytes, dtype=torch.uint8, device="meta")
                layer.register_parameter(attribute + PACKED, nn.Parameter(packed, requires_grad=False))
            layer.__class__, layer.unpacked_dtype = _packed_class(layer.__class__, tuple(packings)), dtype


def _is_linear(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, Conv1D)


def _matrices(model: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields the name, layer and attribute of each matrix of the blocks' linear layers and routed experts."""
    for prefix, block in blocks(model).items():
        experts = experts_in(block)
        for path, layer in block.named_modules(prefix=prefix):
            # Routers are small, and rounding them would send tokens to other experts.
            is_excluded = any(part in ("gate", "router") or part.startswith("lora_") for part in path.split("."))
            if _is_linear(layer) and not is_excluded:
                yield plain_name(f"{path}.weight"), layer, "weight"
            elif layer in experts:
                stacked = (attribute for attribute, weight in layer.named_parameters(recurse=False) if weight.ndim == 3)
                yield from ((f"{path}.{attribute}", layer, attribute) for attribute in stacked)


def _packing(layer: Any, attribute: str, kind: str, files: FileFormat) -> Packing:
    weight, transposed = getattr(layer, attribute), isinstance(layer, Conv1D) or getattr(layer, "is_transposed", False)
    # An NF4 scale is the largest magnitude in its block, so the dtype of the stored weights holds it exactly.
    scale_dtype = torch.float32 if files.kind else _HALF_DTYPES.get(str(files.dtype), torch.float32)
    shape = tuple((weight.mT if transposed else weight).shape)
    return Packing(kind, torch.float8_e8m0fnu if kind == "mxfp4" else scale_dtype, shape, transposed)


@cache
def _packed_class(original: Any, attributes: tuple[str, ...]) -> type:
    """All layers of one kind share a class, so that their blocks share a compiled graph."""

    def linear(self: Any, hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
        output = PackedLinear.apply(hidden, self.weight_packed, self.packings["weight"])
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def run_experts(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # transformers' eager loop reads the stacked weights once per expert
            weights, self = {attribute: getattr(self, attribute) for attribute in attributes}, copy.copy(self)
            self.__class__ = original
            vars(self).update(weights)
        return original.forward(self, *args, **kwargs)

    def experts(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Without checkpointing, the grouped products would keep the dequantized weights for the backward pass.
        return checkpoint(run_experts, self, *args, use_reentrant=False, **kwargs)

    def dequantized(attribute: str) -> property:
        return property(
            lambda self: unpack(getattr(self, attribute + PACKED), self.packings[attribute], self.unpacked_dtype)
        )

    members: dict[str, Any] = {attribute: dequantized(attribute) for attribute in attributes}
    members["forward"] = linear if original in (nn.Linear, Conv1D) else experts
    return type(f"Packed{original.__name__}", (original,), members)
