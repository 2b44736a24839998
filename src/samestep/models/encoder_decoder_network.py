"""An encoder-decoder on text, such as T5. It runs transformers' own forward on padded rows, under autocast."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.models.eager_network import EagerNetwork
from samestep.models.heads import FullHead
from samestep.models.structure import blocks
from samestep.types import Batch


class EncoderDecoderNetwork(EagerNetwork):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype, list(blocks(model).values()))
        # T5's feed-forward outputs overflow fp16, so transformers keeps their last layer in fp32.
        in_fp32 = (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        for name, layer in model.named_modules():
            if name.rpartition(".")[2] in in_fp32:
                layer.forward = partial(_forward_in_fp32, layer)

    def _head(self, batch: Batch) -> FullHead:
        return FullHead(batch, run_teacher_forced(self.model, batch).logits)


def run_teacher_forced(model: Any, batch: Batch, **options: Any) -> Any:
    """The decoder needs no mask: it is causal, and its padding is on the right."""
    return model(**batch.model_inputs, decoder_input_ids=batch.input_ids, use_cache=False, **options)


def _forward_in_fp32(layer: nn.Module, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return type(layer).forward(layer, hidden.float())
