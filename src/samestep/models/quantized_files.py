"""Reads published quantized checkpoints: bitsandbytes' 4-bit formats, fp8 with scales, and MXFP4.

Such a file stores a weight as several tensors, its parts. Here they become one fp32 tensor under the name that an
unquantized file would have, so the code that loads and exports weights needs to know nothing about the formats.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.kernels.four_bit import BLOCK_SIZES, bitsandbytes
from samestep.models.hub import find_file

_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_BITSANDBYTES_PARTS = (
    ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4_STATE, ".quant_state.bitsandbytes__fp4",
)  # fmt: skip
#: For each format, the suffixes that the names of a weight's parts add to the weight's name.
_PARTS = {
    "nf4": _BITSANDBYTES_PARTS,
    "fp4": _BITSANDBYTES_PARTS,
    "fp8": ("_scale_inv", "_scale"),
    "mxfp4": ("_blocks", "_scales"),
}
# Inference servers quantize activations and the key-value cache with these. Training does not quantize either.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".input_scale_ub", ".q_scale", ".k_scale", ".v_scale")
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


@dataclass(frozen=True)
class FileFormat:
    kind: str | None = None  # a key of _PARTS, or None if the files are not quantized
    block_shape: tuple[int, ...] = ()  # the rows and columns that share a scale in fp8, if the config gives them
    dtype: str | None = None  # of the unquantized weights, if the config gives it

    @classmethod
    def of(cls, name: str) -> "FileFormat":
        """Reads only config.json."""
        file = find_file(name, "config.json")
        return cls.from_config(name, json.loads(file.read_text(encoding="utf-8-sig")) if file else {})

    @classmethod
    def from_config(cls, name: str, fields: Mapping[str, Any]) -> "FileFormat":
        dtype, text = fields.get("dtype") or fields.get("torch_dtype"), fields.get("text_config") or {}
        if not (settings := fields.get("quantization_config") or text.get("quantization_config")):
            return cls(dtype=dtype)
        method = settings.get("quant_method")
        if settings.get("load_in_4bit"):
            return cls("nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4", dtype=dtype)
        if method == "mxfp4":
            return cls("mxfp4", dtype=dtype)
        if method in ("fp8", "fbgemm_fp8"):
            return cls("fp8", tuple(settings.get("weight_block_size") or ()), dtype)
        if method == "compressed-tensors" and (block_shape := _compressed_fp8_blocks(settings)) is not None:
            return cls("fp8", block_shape, dtype)
        raise InputError(
            f"{name} is quantized with {method or 'an unnamed method'} in a form that samestep cannot read. It reads "
            "bitsandbytes' 4-bit formats, fp8 and MXFP4; train from one of those, or from the unquantized model"
        )

    def parts(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        """Maps each weight's name to the file's keys for it, by their suffix. An unquantized weight has only ""."""
        suffixes, parts = _PARTS[self.kind] if self.kind else (), dict[str, dict[str, str]]()
        for key in keys:
            if self.kind == "fp8" and key.endswith(_ACTIVATION_SCALES):
                continue
            name = next((key.removesuffix(suffix) for suffix in suffixes if key.endswith(suffix)), key)
            if name not in keys and not (f"{name}_blocks" in keys and f"{name}_scales" in keys):
                name = key  # a parameter whose own name happens to end like a part's
            parts.setdefault(name, {})[key.removeprefix(name)] = key
        return parts

    def four_bit_kind(self, parts: Mapping[str, Any]) -> str | None:
        """The kind in which samestep can hold this weight without changing a value. `parts` may be file slices."""
        if "_blocks" in parts:
            return "mxfp4"
        state = json.loads(bytes(parts[_NF4_STATE][...].tolist())) if _NF4_STATE in parts else {}
        return "nf4" if state.get("blocksize") == BLOCK_SIZES["nf4"] else None

    def dequantize(self, name: str, parts: Mapping[str, Tensor]) -> Tensor:
        """An unquantized weight keeps its dtype, and any other comes in fp32."""
        if parts.keys() == {""}:
            if self.kind == "fp8" and parts[""].dtype in _FP8_DTYPES:
                raise InputError(f"{name} is stored in fp8, and no scale for it was found")
            return parts[""]
        if self.kind == "fp8":
            (scales,) = (tensor for suffix, tensor in parts.items() if suffix)
            return self._dequantize_fp8(name, parts[""], scales)
        if self.kind == "mxfp4":
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=torch.float32)
        functional = bitsandbytes().functional
        state = functional.QuantState.from_dict({key[1:]: part for key, part in parts.items() if key}, parts[""].device)
        state.dtype = torch.float32
        return functional.dequantize_4bit(parts[""], state)

    def _dequantize_fp8(self, name: str, values: Tensor, scales: Tensor) -> Tensor:
        """The scales form a grid over the matrix: one in all, one per row, or one per block."""
        if values.dtype not in _FP8_DTYPES or not scales.is_floating_point():
            raise InputError(f"{name} is stored as {values.dtype} with {scales.dtype} scales, which is not plain fp8")
        scales = scales.float().reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
        for dim, stated in zip((-2, -1), self.block_shape or (None, None), strict=True):
            size, count = values.shape[dim], scales.shape[dim]
            block = stated if stated and -(-size // stated) == count else size // count  # the last may be partial
            if block * count < size:
                raise InputError(f"{name} has the shape {tuple(values.shape)}, which its scales do not divide")
            if count > 1:
                scales = scales.repeat_interleave(block, dim).narrow(dim, 0, size)
        return values.float().mul_(scales)


def _compressed_fp8_blocks(settings: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The block shape of a compressed-tensors checkpoint, or None if it is anything but fp8 with plain scales."""
    groups = [group["weights"] for group in settings.get("config_groups", {}).values() if group.get("weights")]
    forms = {(group.get("type"), group.get("num_bits"), group.get("symmetric", True)) for group in groups}
    strategies = {group.get("strategy") for group in groups}
    shapes = {tuple(group["block_structure"]) for group in groups if group.get("block_structure")}
    is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
    is_plain = forms == {("float", 8, True)} and strategies <= {"tensor", "channel", "block"} and len(shapes) <= 1
    return next(iter(shapes), ()) if is_plain and is_dense and not settings.get("transform_config") else None
