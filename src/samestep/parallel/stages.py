"""Splits a model into pipeline stages without rewriting its forward method.

Every stage runs the model's forward, so masks, RoPE, scales and tensor names stay the model's own, at the cost of
computing those on every stage. Earlier stages' blocks are skipped, the received hidden state replaces the input of
the stage's first block, and the call of the next stage's first block ends the forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from samestep.errors import InputError
from samestep.parallel.collectives import Group
from samestep.parallel.sharding import ProxyModule, hidden_of, replaced_layers, with_hidden
from samestep.types import StageOutput


class Stages:
    def __init__(self, model: Any, layers: nn.ModuleList, spans: list[range], group: Group, dtype: torch.dtype) -> None:
        """Drops the blocks, embedding and output layer of other ranks. All other weights stay on every rank."""
        self.spans, self._layers, self._dtype = spans, layers, dtype
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._embedding_width = embedding.weight.shape[-1]
        self.width: int = model.config.get_text_config().hidden_size
        names = {weight: name for name, weight in model.named_parameters()}
        ends = [set(embedding.parameters()), set(head.parameters())]
        #: `tied` names the weights on both the first and the last rank, and `everywhere` those on all ranks.
        self.tied = [name for weight, name in names.items() if all(weight in end for end in ends)]
        assigned = set(layers.parameters()).union(*ends)
        self.everywhere = [name for weight, name in names.items() if weight not in assigned]

        local = [index for span in spans[group.rank :: group.size] for index in span]
        self.blocks = [layers[index] for index in local]
        for index in set(range(len(layers))).difference(local):
            layers[index] = ProxyModule(layers[index], _skip)
        dropped = {embedding: self._zero_embedding} if group.rank else {}
        if group.rank < group.size - 1:
            dropped[head] = _skip
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in dropped:
                model.set_submodule(name, ProxyModule(module, dropped[module]))

    @contextmanager
    def running(self, stage: int, received: Tensor | None) -> Iterator[None]:
        span = self.spans[stage]
        calls: dict[int, Callable[..., Any]] = dict.fromkeys(range(span.start), _skip)
        if received is not None:
            calls[span.start] = partial(_run_first_block, self._layers[span.start], received)
        if span.stop < len(self._layers):
            calls[span.stop] = _stop_stage
        try:
            with replaced_layers(self._layers, calls):
                yield
        except (TypeError, AttributeError) as error:
            if _Skipped.__name__ in str(error):
                raise unsupported_model("it computes between its blocks") from error
            raise

    def _zero_embedding(self, ids: Tensor) -> Tensor:
        return torch.zeros((*ids.shape, self._embedding_width), dtype=self._dtype, device=ids.device)


def unsupported_model(reason: str) -> InputError:
    return InputError(f"this model cannot run as a pipeline: {reason}. Set layout.pipeline=1, and shard it instead")


class _Skipped:
    """The output of a skipped block. It can be indexed like a tuple, but computing with it raises."""

    __iter__ = None

    def __getitem__(self, index: int) -> "_Skipped":
        return self


def _skip(*args: Any, **kwargs: Any) -> Any:
    return _Skipped()


def _run_first_block(block: Callable[..., Any], received: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    # Clone it, because the compiler would trace the block again for an input that is a leaf tensor.
    args, kwargs = with_hidden(received.clone(), args, kwargs)
    if any(isinstance(other, _Skipped) for other in tree_leaves((args, kwargs))):
        raise unsupported_model("its blocks pass more than one hidden state to each other")
    return block(*args, **kwargs)


def _stop_stage(*args: Any, **kwargs: Any) -> Any:
    hidden = hidden_of(args, kwargs)
    if any(leaf is not hidden and getattr(leaf, "requires_grad", False) for leaf in tree_leaves((args, kwargs))):
        raise unsupported_model("its blocks take more from the model than one hidden state")
    raise StageOutput(hidden)
