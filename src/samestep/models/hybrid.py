"""Packing for hybrid models, which have recurrent or convolution layers beside attention.

In transformers, such a layer mixes tokens only in a few functions of its modeling module, and the model passes its
argument `seq_idx` down to them. Those functions are wrapped here. A call whose `seq_idx` is a `Mixing` keeps the
documents apart, and any other call is left alone. The layer's projections, gates and norms run once on the packed
row. As an argument of the block, the `Mixing` also reaches its recomputation and its compiled code.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from samestep.kernels import sequence_mixing
from samestep.kernels.sequence_mixing import PackedDocuments
from samestep.types import Batch

#: The import name of each package of fused kernels, and the name that it is installed by.
PACKAGES = {"causal_conv1d": "causal-conv1d", "fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}
#: The entries of these models' `layer_types`, other than attention.
LAYER_TYPES = {"linear_attention", "conv", "hybrid", "mlp", "moe"}

FAMILIES = (
    "qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe", "nemotron_h", "granitemoehybrid", "falcon_h1", "bamba",
)  # fmt: skip
_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}
_DELTA_RULE_CHUNK = 64
_in_packed_forward: ContextVar[bool] = ContextVar("in_packed_forward", default=False)


@dataclass(frozen=True)
class Mixing:
    documents: PackedDocuments | None  # None if each document has its own row
    fused: tuple[str, ...]  # the packages whose kernels are used


class HybridLayers:
    """The recurrent and convolution layers of one model."""

    def __init__(self, modeling: Any) -> None:
        _wrap_functions(modeling)
        #: The packages that have fused kernels for these layers.
        self.packages = tuple(package for name, (_, package) in _KERNELS.items() if hasattr(modeling, name))

    @classmethod
    def of(cls, model: nn.Module) -> "HybridLayers | None":
        name = next((type(module).__module__ for module in model.modules() if type(module).__module__ in _MODULES), "")
        return cls(sys.modules[name]) if name else None

    @contextmanager
    def forward_options(self, batch: Batch, packed: bool, fused: tuple[str, ...]) -> Iterator[dict[str, Mixing]]:
        """A context around the model's forward. It yields further arguments of that call."""
        documents = PackedDocuments(batch.position_ids, batch.boundaries, batch.lengths) if packed else None
        token = _in_packed_forward.set(packed)
        try:
            yield {"seq_idx": Mixing(documents, fused)}
        finally:
            _in_packed_forward.reset(token)


def is_available(package: str, device: torch.device) -> bool:
    return device.type == "cuda" and find_spec(package) is not None


def _convolution(
    plain: Callable[..., Tensor] | None,
    documents: PackedDocuments,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    if plain is None:
        return sequence_mixing.fused_convolution(hidden, weight, bias, activation, documents)
    output = sequence_mixing.masked_convolution(hidden, weight, bias, documents.positions)
    return output if activation is None else _activation(activation)(output)


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return nn.functional.silu if name == "silu" else ACT2FN[name]  # the compiler cannot trace a lookup in ACT2FN


@torch.compiler.disable
def _delta_rule(
    plain: Callable[..., Any] | None,
    documents: PackedDocuments,
    *query_key_value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    inputs, options = (*query_key_value, g, beta), {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    if plain is None:
        return sequence_mixing.fused_delta_rule(inputs, documents, **options), None

    def recurrence(*rows: Tensor) -> Tensor:
        return plain(*rows, chunk_size=_DELTA_RULE_CHUNK, **options)[0]

    return sequence_mixing.per_document(recurrence, inputs, documents, _DELTA_RULE_CHUNK), None


@torch.compiler.disable
def _scan(plain: Callable[..., Any] | None, documents: PackedDocuments, *inputs: Tensor, **options: Any) -> Tensor:
    options = {key: options[key] for key in ("chunk_size", "D", "dt_bias", "dt_softplus", "dt_limit") if key in options}
    if plain is None:
        return sequence_mixing.fused_scan(inputs, documents, **options)
    x, dt, decay, b, c = inputs

    def recurrence(x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return plain(x, dt, decay, b, c, **options)

    return sequence_mixing.per_document(recurrence, (x, dt, b, c), documents, options["chunk_size"])


#: By the name of a function in a modeling module: its version for packed documents, and the package that fuses it.
#: That version first takes transformers' PyTorch function, or None if it is to call the fused kernel.
_KERNELS: dict[str, tuple[Callable[..., Any], str]] = {
    "causal_conv1d_fn": (_convolution, "causal_conv1d"),
    "torch_chunk_gated_delta_rule": (_delta_rule, "fla"),
    "mamba2_chunk_scan": (_scan, "mamba_ssm"),
}


@cache
def _wrap_functions(modeling: Any) -> None:
    for name, (on_packed, package) in _KERNELS.items():
        if original := getattr(modeling, name, None):
            setattr(modeling, name, _keeping_documents_apart(original, on_packed, package))
    if original := getattr(modeling, "mamba2_split_conv1d_scan_combined", None):
        modeling.mamba2_split_conv1d_scan_combined = _declining(original)
    if original := getattr(modeling, "create_recurrent_attention_mask", None):
        modeling.create_recurrent_attention_mask = _without_padding_mask(original)


def _keeping_documents_apart(original: Any, on_packed: Callable[..., Any], package: str) -> Callable[..., Any]:
    plain = _pytorch_version(original)

    def mix(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("seq_idx"), Mixing):
            return original(*args, **kwargs)
        mixing = kwargs.pop("seq_idx")
        if mixing.documents is None:
            return (original if package in mixing.fused else plain)(*args, **kwargs)
        return on_packed(None if package in mixing.fused else plain, mixing.documents, *args, **kwargs)

    return mix


def _pytorch_version(function: Any) -> Callable[..., Any]:
    """transformers' function calls a fused kernel whenever one is installed, and the probe needs a reference."""
    if isinstance(function, nn.Module):  # the package `kernels`, if installed, turns the function into a module
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _declining(original: Callable[..., Any]) -> Callable[..., Any]:
    """Mamba-2's kernel for the entire layer reads `out_proj.weight`, which would skip an adapter or a hook.

    When it returns None, the layer calls its convolution, its scan and `out_proj` one by one.
    """
    return lambda *args, **kwargs: None if isinstance(kwargs.get("seq_idx"), Mixing) else original(*args, **kwargs)


def _without_padding_mask(original: Callable[..., Any]) -> Callable[..., Any]:
    """transformers would wait for the device to learn that a packed row has no padding."""
    return lambda *args, **kwargs: None if _in_packed_forward.get() else original(*args, **kwargs)
