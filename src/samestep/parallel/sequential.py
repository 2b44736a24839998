"""Running a step's micro-batches one after the other, without a pipeline. See `samestep.types.Runner`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from samestep.timers import phase
from samestep.types import LossFunction, Placement


@dataclass(frozen=True)
class SequentialRunner:
    network: Callable[..., Any]  # see `Network.forward`
    placement: Placement
    after_last_backward: Callable[[], None] = lambda: None
    backward: Callable[..., None] = Tensor.backward

    def __call__(
        self, batches: Sequence[Any], loss_fn: LossFunction, factor: Tensor | None, trial: bool = False
    ) -> list[Any]:
        if factor is None:
            return [self.network(batch, partial(loss_fn, batch)) for batch in batches]
        results = []
        for number, batch in enumerate(batches, start=1):
            self.placement.before_micro_batch(last=number == len(batches))
            with phase("forward"):
                loss, metrics = self.network(batch, partial(loss_fn, batch), factor)
            with phase("backward"):
                if loss.requires_grad:
                    self.backward(loss * factor)
                loss = loss.detach()  # which frees the graph
            results.append((loss, metrics))
        with phase("backward"):
            self.after_last_backward()
        return results
