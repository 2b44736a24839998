"""A pipeline's stages, inside the model's own forward.

Every stage runs the whole forward, so masks, RoPE and scales are the model's own and names stay.
Earlier stages' blocks are skipped, the received hidden state replaces the input of the stage's first
block, and the call of the next stage's first block ends the pass.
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
from samestep.parallel.sharding import StandIn, hidden_of, rewired, with_hidden
from samestep.types import StageOutput


class Stages:
    def __init__(self, model: Any, layers: nn.ModuleList, spans: list[range], group: Group, dtype: torch.dtype) -> None:
        """Drops what other ranks hold. Weights outside the blocks, but for the two large ones, stay on all."""
        self.spans, self._layers, self._dtype = spans, layers, dtype
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._embedding_width = embedding.weight.shape[-1]
        self.width: int = model.config.get_text_config().hidden_size
        names = {weight: name for name, weight in model.named_parameters()}
        ends = [set(embedding.parameters()), set(head.parameters())]
        #: Weights that the first and the last rank hold, and those that all hold.
        self.tied = [name for weight, name in names.items() if all(weight in end for end in ends)]
        placed = set(layers.parameters()).union(*ends)
        self.everywhere = [name for weight, name in names.items() if weight not in placed]

        own = [index for span in spans[group.rank :: group.size] for index in span]
        self.blocks = [layers[index] for index in own]
        for index in set(range(len(layers))).difference(own):
            layers[index] = StandIn(layers[index], _skip)
        dropped = {embedding: self._no_embedding} if group.rank else {}
        if group.rank < group.size - 1:
            dropped[head] = _skip
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in dropped:
                model.set_submodule(name, StandIn(module, dropped[module]))

    @contextmanager
    def running(self, stage: int, received: Tensor | None) -> Iterator[None]:
        span = self.spans[stage]
        calls: dict[int, Callable[..., Any]] = dict.fromkeys(range(span.start), _skip)
        if received is not None:
            calls[span.start] = partial(_begin, self._layers[span.start], received)
        if span.stop < len(self._layers):
            calls[span.stop] = _end
        try:
            with rewired(self._layers, calls):
                yield
        except (TypeError, AttributeError) as error:
            if _Skipped.__name__ in str(error):
                raise unfit("it computes between its blocks") from error
            raise

    def _no_embedding(self, ids: Tensor) -> Tensor:
        return torch.zeros((*ids.shape, self._embedding_width), dtype=self._dtype, device=ids.device)


def unfit(reason: str) -> InputError:
    return InputError(f"this model cannot run as a pipeline: {reason}. Set layout.pipeline=1, and shard it instead")


class _Skipped:
    """A skipped block's output, also where the model expects a tuple. Computing with it raises."""

    __iter__ = None

    def __getitem__(self, index: int) -> "_Skipped":
        return self


def _skip(*args: Any, **kwargs: Any) -> Any:
    return _Skipped()


def _begin(block: Callable[..., Any], received: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    # No leaf, or the compiler would trace the stage's first block again.
    args, kwargs = with_hidden(received.clone(), args, kwargs)
    if any(isinstance(other, _Skipped) for other in tree_leaves((args, kwargs))):
        raise unfit("its blocks hand each other more than one hidden state")
    return block(*args, **kwargs)


def _end(*args: Any, **kwargs: Any) -> Any:
    hidden = hidden_of(args, kwargs)
    if any(leaf is not hidden and getattr(leaf, "requires_grad", False) for leaf in tree_leaves((args, kwargs))):
        raise unfit("its blocks take more from the model than one hidden state")
    raise StageOutput(hidden)
