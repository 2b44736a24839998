"""Running a step's passes on a rank that has the whole depth of the model. See `samestep.types.Runner`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from samestep.timers import phase
from samestep.types import Batch, Placement, Read


@dataclass(frozen=True)
class SequentialRunner:
    network: Callable[..., Any]  # (batch, what to do with its head, the factor that the loss will get) -> that result
    placement: Placement
    after_passes: Callable[[], None] = lambda: None
    backward: Callable[..., None] = Tensor.backward

    def __call__(self, batches: Sequence[Batch], read: Read, factor: Tensor | None, trial: bool = False) -> list[Any]:
        if factor is None:
            return [self.network(batch, partial(read, batch)) for batch in batches]
        results = []
        for at, batch in enumerate(batches, start=1):
            self.placement.before_pass(last=at == len(batches))
            with phase("forward"):
                loss, metrics = self.network(batch, partial(read, batch), factor)
            with phase("backward"):
                if loss.requires_grad:
                    self.backward(loss * factor)
                loss = loss.detach()  # which frees the graph
            results.append((loss, metrics))
        with phase("backward"):
            self.after_passes()
        return results
