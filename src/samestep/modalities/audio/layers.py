"""The layers that let a causal language model take audio frames. They are all under `model.speech`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.modalities.audio.bestrq import CODES
from samestep.schedule import derive_seed
from samestep.types import Batch

PREFIX = "speech."
#: Keys of `Batch.per_token`.
FRAMES, IS_FRAME = "frames", "is_frame"


class Projection(nn.Module):
    """It is not an nn.Linear, so that fp8 and LoRA leave it alone."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden, width, device="meta"))
        self.bias = nn.Parameter(torch.empty(hidden, device="meta"))

    def forward(self, frames: Tensor) -> Tensor:
        return F.linear(frames.to(self.weight.dtype), self.weight, self.bias)

    def into(self, embedded: Tensor, batch: Batch) -> Tensor:
        """Replace the placeholders' token embeddings with the projected frames.

        A micro-batch without frames runs the projection too, since FSDP hangs if one rank lacks a weight's gradient.
        """
        if FRAMES not in batch.per_token:
            return embedded + 0 * self(embedded.new_zeros(1, self.weight.shape[1]))
        return torch.where(batch.per_token[IS_FRAME][..., None], self(batch.per_token[FRAMES]), embedded)


def attach(model: Any, width: int, pretraining: bool) -> None:
    """Add the layers to a meta-device model. In `pretraining`, a head for BEST-RQ's labels replaces the LM head."""
    speech: Any = nn.Module()
    model.speech = speech
    speech.projection = Projection(width, model.get_input_embeddings().weight.shape[-1])
    if pretraining:
        head = model.get_output_embeddings()
        speech.labels = nn.Linear(head.weight.shape[-1], CODES, bias=False, device="meta")
        unused = _UnusedHead(head, lambda hidden: speech.labels(hidden))  # looked up late: a pipeline may replace it
        for name in [name for name, module in model.named_modules(remove_duplicate=False) if module is head]:
            model.set_submodule(name, unused)
        model.get_output_embeddings = lambda: speech.labels


def text_tables(model: Any) -> list[str]:
    """The names of the token embedding and the LM head, which pretraining freezes and keeps for the recognizer."""
    heads = [module for module in model.modules() if isinstance(module, _UnusedHead)]
    weights = {weight for table in (model.get_input_embeddings(), *heads) for weight in table.parameters()}
    return [name for name, weight in model.named_parameters() if weight in weights]


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A random initial value that depends only on the seed and the name.

    The bias is random too. With a zero bias, silence would be an all-zero input, where a norm's gradient explodes.
    """
    bound, generator = shape[-1] ** -0.5, torch.Generator().manual_seed(derive_seed(seed, name))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


class _UnusedHead(nn.Embedding):
    """Keeps an unused LM head's weights under their names. As an embedding, it gets no adapter and counts no FLOPs."""

    def __init__(self, head: nn.Linear, replacement: Callable[[Tensor], Tensor]) -> None:
        super().__init__(head.weight.shape[0], head.weight.shape[1], device="meta")
        self.weight, self.bias, self._replacement = head.weight, head.bias, replacement

    def forward(self, hidden: Tensor) -> Tensor:
        return self._replacement(hidden)
