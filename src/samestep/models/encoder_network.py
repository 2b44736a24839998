"""A classifier with its own pooling, such as BERT. It runs transformers' own forward on padded rows, under autocast."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from samestep.console import quiet_libraries
from samestep.metrics import widest_float
from samestep.models.eager_network import EagerNetwork
from samestep.models.heads import ScoreHead
from samestep.models.structure import blocks
from samestep.types import Batch

#: The key of `Batch.per_token` that tells the two texts of a document apart.
TOKEN_TYPES = "token_type_ids"
# On a CPU a micro-batch costs a pass over all gradients. On a GPU it costs the launches of its kernels, an estimate.
_CPU_OVERHEAD_TOKENS, _GPU_OVERHEAD_TOKENS = 64, 4096
_ALWAYS_MASKED = "samestep_always_masked"


class EncoderNetwork(EagerNetwork):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype, list(blocks(model).values()))
        self.overhead_tokens = _CPU_OVERHEAD_TOKENS if device.type == "cpu" else _GPU_OVERHEAD_TOKENS
        if model.config._attn_implementation == "sdpa":
            with quiet_libraries():
                model.set_attn_implementation(_ALWAYS_MASKED)
        layer = model.get_output_embeddings()
        layer.forward = partial(_forward_in_full_precision, layer)

    def _head(self, batch: Batch) -> ScoreHead:
        return ScoreHead(run_encoder(self.model, batch).logits[: batch.documents])


def run_encoder(model: Any, batch: Batch) -> Any:
    """Some models find their positions, or their last token, by the pad id. So the padding gets that id."""
    ids = batch.input_ids.masked_fill(~batch.attention_mask, getattr(model.config, "pad_token_id", None) or 0)
    has_types = TOKEN_TYPES in batch.per_token and TOKEN_TYPES in inspect.signature(model.forward).parameters
    types = {TOKEN_TYPES: batch.per_token[TOKEN_TYPES]} if has_types else {}
    return model(input_ids=ids, attention_mask=batch.attention_mask.long(), **types)


def _forward_in_full_precision(layer: nn.Linear, hidden: Tensor) -> Tensor:
    """A pair's two gradients of the bias cancel. In fp32 a rounding error would remain, which Adam would follow."""
    dtype = widest_float(hidden.device)
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return F.linear(hidden.to(dtype), layer.weight.to(dtype), bias).float()


def _mask(**arguments: Any) -> Any:
    """transformers would leave out the mask of a micro-batch without padding, and wait for the device to find out."""
    return AttentionMaskInterface()["sdpa"](**arguments | {"allow_is_bidirectional_skip": False})


AttentionInterface.register(_ALWAYS_MASKED, AttentionInterface()["sdpa"])
AttentionMaskInterface.register(_ALWAYS_MASKED, _mask)
