"""Packed attention for unmodified models, through transformers' attention and mask registries.

The registered mask function returns an `AttentionMask` instead of a tensor: the document boundaries, with the sliding
window or chunk size of that kind of layer. The model passes it to each layer like a mask, so it also reaches models
that forward no keyword arguments, and those that keep their window only in the mask.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from samestep.kernels import attention, flex
from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.models import hybrid

#: The flash kernels share one entry point: see `attention.activate`.
KERNELS: dict[str, Callable[..., Tensor]] = {
    "flash4": attention.flash,
    "flash3": attention.flash,
    "flash": attention.flash,
    "flex": flex.flex,
    "cudnn": attention.cudnn,
    "efficient": attention.efficient,
    "per_document": attention.per_document,
}
#: Empty documents are appended on the device until the number of boundaries is a multiple of this.
document_multiple: ContextVar[int] = ContextVar("document_multiple", default=1)

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_documents: ContextVar[AttentionMask] = ContextVar("documents")


def registered_as(name: str) -> str:
    """Returns a kernel's name in transformers' registries, which treat "flash" or "flex" as their own kernels."""
    return "samestep_" + {"flex": "block_sparse"}.get(name, "varlen" if name.startswith("flash") else name)


@contextmanager
def packed_documents(mask: AttentionMask) -> Iterator[None]:
    boundaries = mask.boundaries
    if extra := -len(boundaries) % document_multiple.get():
        mask = replace(mask, boundaries=torch.cat([boundaries, boundaries[-1:].expand(extra)]))
    token = _documents.set(mask)
    try:
        yield
    finally:
        _documents.reset(token)


def known_obstacle(model: Any) -> str | None:
    """Returns a reason not to pack that the start-up probe could miss, as it needs long rows or trained weights."""
    config = model.config.get_text_config()
    supported = _ATTENTION_LAYERS | (hybrid.LAYER_TYPES if hybrid.HybridLayers.of(model) else set())
    if unsupported := set(getattr(config, "layer_types", None) or ()) - supported:
        return f"it has {' and '.join(sorted(unsupported))} layers"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales its queries by their place in the row"
    return None


def _visibility(
    *, config: Any, mask_function: Any = None, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> AttentionMask:
    # These are the signs that a model has added rules of its own, or blocks of tokens that all see each other.
    if use_vmap or getattr(mask_function, "__name__", None) == "or_mask":
        raise NotImplementedError("its attention mask is not plain causal")
    documents = _documents.get()
    if local_size is None or not 0 < local_size < documents.longest:
        return documents
    if local_size == getattr(config, "attention_chunk_size", None):
        return replace(documents, chunk=local_size)
    return replace(documents, window=local_size)


def _adapted(kernel: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, None]]:
    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        if not isinstance(attention_mask, AttentionMask):
            raise NotImplementedError("it builds its own attention mask")
        if extras.get("position_bias") is not None:
            raise NotImplementedError("it adds a bias to its attention scores")
        arguments = query, key, value, attention_mask, ScoreMod(scaling, dropout, softcap, s_aux)
        exchange = attention_mask.exchange
        return kernel(*arguments) if exchange is None else exchange(kernel, *arguments), None

    return attend


for _name, _kernel in KERNELS.items():
    AttentionInterface.register(registered_as(_name), _adapted(_kernel))
    AttentionMaskInterface.register(registered_as(_name), _visibility)
