"""A model that has been placed on the job's devices. It is all that the engine knows of the layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from samestep.distributed import World
from samestep.models.structure import batch_norms
from samestep.optim.norm import Norm, total_norm
from samestep.parallel.mesh import ParallelMesh
from samestep.parallel.ordered import OrderedSums
from samestep.types import LossFunction, Placement, Runner


@dataclass(frozen=True)
class ParallelModel:
    """Every rank makes every call."""

    network: Any  # a `Network` or an `EagerNetwork`
    world: World
    placement: Placement
    runner: Runner
    #: This rank's stored weights and buffers, by global name. A pipeline rank has only some of the names.
    tensors: Callable[[], dict[str, Tensor]]
    grad_norm: Norm = total_norm
    mesh: ParallelMesh | None = None
    #: Whether all ranks have to run the same number of micro-batches, and so compute the same metrics.
    in_lockstep: bool = True
    notes: list[str] = field(default_factory=list)  # what was chosen automatically, for the log
    #: Copies the weights into a user's module, if a sharded copy has trained in its place.
    write_back: Callable[[], None] = lambda: None
    #: What adds a bitwise run's gradients. One device without FSDP needs none.
    ordered_sums: OrderedSums | None = None

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        return self.placement.weights

    @property
    def reports_metrics(self) -> bool:
        """The ranks that share a micro-batch all know its counts and metrics, so only one of them may add them."""
        return self.mesh.reports if self.mesh else True

    @property
    def place(self) -> tuple[int, int]:
        """This rank's pipeline stage, and its place among the ranks of that stage that share its micro-batches."""
        return (self.mesh.pipeline.rank, self.mesh.tokens.rank) if self.mesh else (0, 0)

    @property
    def dropout_rank(self) -> int:
        """Tensor-parallel ranks that hold the same activations have to draw the same dropout masks."""
        if self.mesh and self.network.sharding.sequence_shards(self.network.kernels.batch_format) == 1:
            return self.world.rank - self.mesh.tensor.rank
        return self.world.rank

    def forward_backward(self, batches: Sequence[Any], loss_fn: LossFunction, factor: Tensor) -> list[Any]:
        """See `samestep.types.Runner`."""
        return self.runner(batches, loss_fn, factor)

    def forward(self, batches: Sequence[Any], loss_fn: LossFunction) -> list[Any]:
        return self.runner(batches, loss_fn, None)

    def refresh(self) -> None:
        self.placement.refresh()

    def after_update(self) -> None:
        """Refresh the weights, and broadcast BatchNorm's running statistics so that every rank has rank 0's."""
        self.refresh()
        for buffer in self._statistics:
            dist.broadcast(buffer, 0, self.world.group)

    @cached_property
    def _statistics(self) -> list[Tensor]:
        if self.mesh is None or self.world.size == 1 or self.mesh.pipeline.size > 1:  # `Replicated` syncs its own
            return []
        return [buffer for norm in batch_norms(self.network.model) for buffer in norm.buffers()]

    def zero_grad(self) -> None:
        for weight in (*self.weights.values(), *self.network.parameters()):
            weight.grad = None
        self.refresh()
