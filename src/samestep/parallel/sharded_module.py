"""FSDP for a user's module whose blocks are named in `layout.blocks`.

FSDP changes a module permanently, so it gets a copy on the meta device, and `write_back` returns the weights to the
user's module. A user's loss may leave out any weight, or have no gradient at all. So every backward pass is made to
go through each block that has run, and weights that no rank has used are left without a gradient.
"""

import copy
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from samestep.distributed import World
from samestep.errors import InputError, some
from samestep.parallel.fsdp import DataParallel, FSDPPolicy
from samestep.parallel.mesh import ParallelMesh
from samestep.parallel.replicated import broadcast_from_rank0
from samestep.parallel.sequential import SequentialRunner
from samestep.types import LossFunction, Placement


def meta_copy(module: nn.Module) -> nn.Module:
    """A copy whose weights have no values yet. Those that train are in fp32 at least, as master weights."""
    weights: dict[int, Any] = {}
    for weight in module.parameters():
        dtype = torch.promote_types(weight.dtype, torch.float32) if weight.requires_grad else weight.dtype
        weights[id(weight)] = nn.Parameter(torch.empty(weight.shape, dtype=dtype, device="meta"), weight.requires_grad)
    return copy.deepcopy(module, weights)


def compute_dtype(module: nn.Module) -> torch.dtype:
    """The dtype of the module's weights, in which FSDP gathers them. Refuses what FSDP cannot shard."""
    tables = (name for name, child in module.named_modules() if isinstance(child, nn.Embedding | nn.EmbeddingBag))
    if special := [name for name in tables if (table := module.get_submodule(name)).sparse or table.max_norm]:
        raise InputError(f"layout.blocks cannot shard {some(special)}, with sparse or max_norm; set layout.shard=1")
    dtypes = {weight.dtype for weight in module.parameters() if weight.ndim}
    if len(dtypes) != 1 or not (dtype := next(iter(dtypes))).is_floating_point:
        listed = some(sorted(map(str, dtypes)))
        raise InputError(f"layout.blocks shards weights of one floating-point dtype, and the model has {listed}")
    return dtype


class ShardedModule(Placement):
    def __init__(
        self, network: Any, original: nn.Module | None, mesh: ParallelMesh, world: World, policy: FSDPPolicy
    ) -> None:
        """`network.model` is on the meta device. It is a copy of `original`, or else the config's model."""
        self._network, self._original, self._world = network, original, world
        model: nn.Module = network.model
        self._persistent = set(model.state_dict(keep_vars=True))
        # A block that shares a weight with another module stays in the root group.
        all_uses = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
        blocks = [block for block in network.blocks if _owns_its_weights(block, all_uses)]
        scalars = {name: weight for name, weight in model.named_parameters() if not weight.ndim}  # FSDP refuses these
        self._fsdp = DataParallel(network, model, blocks, [], mesh, policy, ignored=set(scalars.values()))
        self.weights = self._fsdp.weights
        self._scalars = [self.weights[name] for name in scalars if self.weights[name].requires_grad]
        self._fsdp.allow_unused([n for n, w in self.weights.items() if w.requires_grad and n not in scalars], world)
        self._order: list[int] = []
        self._outputs: list[Tensor] = []
        for index, block in enumerate(blocks):
            block.register_forward_hook(partial(self._after_block, index))
        network.register_forward_hook(self._through_all_blocks, prepend=True)
        if original is not None:
            original.zero_grad()

    def stored(self) -> dict[str, Tensor]:
        return self._buffers() | self.weights

    def before_micro_batch(self, last: bool) -> None:
        self._fsdp.before_micro_batch(last)

    def refresh(self) -> None:
        """Buffers follow rank 0's, so that no state belongs to one rank."""
        self._fsdp.refresh()
        broadcast_from_rank0(list(self._buffers().values()), self._world)

    def run(self, batches: Sequence[Any], loss_fn: LossFunction, factor: Tensor | None, trial: bool = False) -> Any:
        """See `samestep.types.Runner`."""
        self._order = []
        results = SequentialRunner(self._network, self, self._fsdp.after_last_backward)(batches, loss_fn, factor)
        self._fsdp.refresh()
        order = zlib.crc32(repr(self._order).encode())
        bypassed = self._original is not None and any(w.grad is not None for w in self._original.parameters())
        flags = [order, -order, bypassed, *(weight.grad is not None for weight in self._scalars)]
        highest, negated_lowest, bypassed_anywhere, *used = self._world.all_reduce_max(flags)
        if highest != -negated_lowest:  # blocks of one size would have exchanged each other's weights
            raise InputError(
                "the ranks ran different blocks, or in another order; in layout.blocks, name only modules "
                "that every micro-batch runs"
            )
        if bypassed_anywhere:
            raise InputError("under layout.blocks a copy of the model trains, so use the model that loss is given")
        for weight in (weight for weight, is_used in zip(self._scalars, used, strict=True) if is_used):
            weight.grad = self._world.all_reduce_sum(torch.zeros_like(weight) if weight.grad is None else weight.grad)
        return results

    @torch.no_grad()
    def write_back(self) -> None:
        """Copy the weights and buffers into the user's module, which stays on its device. Every rank calls it."""
        if self._original is not None:
            targets = self._original.state_dict(keep_vars=True)
            for name, tensor in self.stored().items():
                targets[name].copy_(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self._network.model.named_buffers() if name in self._persistent}

    def _after_block(self, index: int, block: nn.Module, args: Any, output: Any) -> None:
        self._order.append(index)
        self._outputs += [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]

    def _through_all_blocks(self, network: nn.Module, args: Any, result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        outputs, self._outputs = self._outputs, []
        if not torch.is_grad_enabled():
            return result
        return _DependsOn.apply(result[0], result[0].new_zeros((), requires_grad=True), *outputs), result[1]


class _DependsOn(torch.autograd.Function):
    """Returns `loss`. Its backward pass also visits the graphs of `others`, with no gradient for them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.others


def _owns_its_weights(block: nn.Module, all_uses: list[nn.Parameter]) -> bool:
    uses = [weight for _, weight in block.named_parameters(remove_duplicate=False)]
    weights = set(uses)
    return sum(weight in weights for weight in all_uses) == len(uses)
