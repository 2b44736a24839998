"""Data parallelism with the full model on every rank, and optimizer state sharded as in ZeRO-1.

This serves models whose ranks may take different branches, or run no micro-batch at all, as a user's module may.
FSDP would hang there, and would change that module permanently. Here nothing is communicated until the step's
last backward pass has ended. Then the gradients are all-reduced, each rank updates its shard of the fp32 master
weights, and the updated weights are all-gathered.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from samestep.distributed import NARROWED_ON_MPS, World, local_part
from samestep.errors import InputError, some
from samestep.parallel.ordered import Bucket, OrderedSums, Ranks
from samestep.parallel.sequential import SequentialRunner
from samestep.timers import phase
from samestep.types import LossFunction, Placement

_BUCKET_NUMBERS = 1 << 24


class Replicated(Placement):
    """See `samestep.types.Placement`."""

    def __init__(self, module: nn.Module, world: World, replicate: int, shard: int, has_values: bool = True) -> None:
        """If the module `has_values` already, every rank takes rank 0's."""
        _check_types(module, world.device)
        self._module, self._world = module.to(world.device), world
        self._mesh = world.mesh(replicate=replicate, shard=shard) if shard > 1 else None
        self._working = dict(module.named_parameters())
        self._frozen = {name for name, weight in self._working.items() if not weight.requires_grad}
        tables = (child for child in module.modules() if isinstance(child, nn.Embedding | nn.EmbeddingBag))
        self._max_norm_tables = [table.weight for table in tables if table.max_norm is not None and world.size > 1]
        self._sums: dict[str, Tensor] = {}
        module.zero_grad()
        broadcast_from_rank0([*(self._working.values() if has_values else ()), *module.buffers()], world)
        self.weights = {name: self._master(weight) for name, weight in self._working.items()}
        self.ordered_sums: OrderedSums | None = None
        self._ordered_buckets: list[tuple[list[str], Bucket]] = []

    def sum_in_order(self) -> None:
        """Add the gradients with `OrderedSums`, after each round of micro-batches."""
        self.ordered_sums, world, mesh = OrderedSums(), self._world, self._mesh
        ranks = {False: Ranks(world.size, 1, world.group, world.group)}
        if mesh is not None:
            ranks[True] = Ranks(mesh.size(0), mesh.size(1), world.group, mesh.get_group("replicate"))
        for is_sharded, of_weights in ranks.items():
            names = [n for n, w in self.weights.items() if w.requires_grad and isinstance(w, DTensor) == is_sharded]
            for indices in _buckets([self.weights[name] for name in names]):
                members = [names[index] for index in indices]
                self._ordered_buckets.append((members, Bucket([self.weights[name] for name in members], of_weights)))

    def stored(self) -> dict[str, Tensor]:
        """The master weights, and the buffers that a `state_dict` has. Every rank calls it."""
        self._take_in_place_changes()
        return self._buffers() | self.weights

    def run(
        self,
        network: nn.Module,
        batches: Sequence[Any],
        loss_fn: LossFunction,
        factor: Tensor | None,
        trial: bool = False,
    ) -> list[Any]:
        """See `samestep.types.Runner`. If a user's loss refuses its input on one rank, all ranks raise that error."""
        runner = SequentialRunner(network, self, backward=self._backward)
        try:
            if self.ordered_sums and factor is not None:
                return self._run_in_rounds(self.ordered_sums, partial(runner, loss_fn=loss_fn, factor=factor), batches)
            results = self._world.on_all_ranks(partial(runner, batches, loss_fn, factor))
            if factor is not None:
                with phase("backward"):
                    self._reduce()
        finally:
            self._sums = {}
        return results

    def _run_in_rounds(self, sums: OrderedSums, run: Callable[..., list[Any]], batches: Sequence[Any]) -> list[Any]:
        """A rank that has no micro-batch left sends zeros."""
        sums.reset()
        results, used = [], set[str]()
        for index in range(self._world.all_reduce_max([len(batches)])[0]):
            results += self._world.on_all_ranks(partial(self._without_changes, run, batches[index : index + 1]))
            used.update(self._sums)
            with phase("backward"):
                for names, bucket in self._ordered_buckets:
                    sums.add(bucket, [self._sums.pop(name, None) for name in names])
        used = set(compress(self.weights, self._world.all_reduce_max([name in used for name in self.weights])))
        for names, bucket in self._ordered_buckets:
            bucket.used = {index for index, name in enumerate(names) if name in used}
        with phase("backward"):
            self._take_in_place_changes()
            sums.finish()
        return results

    def _without_changes(self, run: Callable[..., list[Any]], batches: Sequence[Any]) -> list[Any]:
        """What a forward pass leaves in the module would reach only the later micro-batches of its own rank."""

        def versions() -> dict[str, tuple[int, int]]:
            return {name: (id(t), t._version) for name, t in (self._buffers() | self._working).items()}

        before, results = versions(), run(batches)
        if changed := [name for name, version in versions().items() if version != before.get(name)]:
            raise InputError(f"train.bitwise does not work with a model whose forward pass changes {some(changed)}")
        return results

    def _buffers(self) -> dict[str, Tensor]:
        kept = self._module.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self._module.named_buffers() if name in kept}

    def _backward(self, loss: Tensor) -> None:
        """Gradients accumulate in the precision of the master weights."""
        loss.backward()
        for name, weight in self._working.items():
            if (gradient := weight.grad) is not None:
                if name in self._frozen:
                    weight.grad = None
                    raise InputError(
                        f"{name} was frozen when the run began, and the optimizer cannot take it on now; "
                        "unfreeze it between two runs"
                    )
                weight.grad, gradient = None, gradient.to_dense().to(self.weights[name].dtype)
                self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient

    @torch.no_grad()
    def _take_in_place_changes(self) -> None:
        """Copy into the master weights what the model or a callback has done to its weights in place."""
        for weight in self._max_norm_tables:  # with max_norm, each rank has shrunk the rows that it looked up
            dist.all_reduce(sizes := weight.abs().contiguous(), dist.ReduceOp.MIN, self._world.group)
            weight.copy_(sizes.copysign(weight))
        for name, master in self.weights.items():
            if master is (weight := self._working[name]):
                continue
            local, part = local_part(master), weight.detach()
            if isinstance(master, DTensor):
                mesh = master.device_mesh
                first = -(-len(part) // mesh.size(1)) * mesh.get_local_rank("shard")
                part = part[first : first + len(local)].reshape(local.shape)
            # An element that still equals its rounded master value is unchanged, and keeps its full precision.
            local.copy_(part if part.dtype == local.dtype else torch.where(part == local.to(part.dtype), local, part))

    @torch.no_grad()
    def _reduce(self) -> None:
        """A weight that no rank has used gets no gradient, and so is not updated, as in plain PyTorch."""
        self._take_in_place_changes()
        sums, flags = self._sums, self._world.all_reduce_max([name in self._sums for name in self._working])
        used = [name for name, flag in zip(self._working, flags, strict=True) if flag]
        for name in used:
            if name not in sums:
                sums[name] = torch.zeros_like(self._working[name], dtype=self.weights[name].dtype)
        if self._world.size > 1:
            _in_buckets([sums[name] for name in used], partial(dist.all_reduce, group=self._world.group))
        for name in used:
            master, gradient = self.weights[name], sums.pop(name)
            master.grad = self._sharded(gradient) if isinstance(master, DTensor) else gradient

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the master weights into the module. Buffers follow rank 0's, so that no state belongs to one rank."""
        sharded = []
        for name, master in self.weights.items():
            if isinstance(master, DTensor):
                sharded.append(name)
            elif master is not self._working[name]:
                self._working[name].copy_(master)
        for bucket in _buckets([self._working[name] for name in sharded]):
            self._gather([sharded[at] for at in bucket])
        if self._world.size > 1:
            broadcast_from_rank0(list(self._buffers().values()), self._world)

    def _master(self, weight: nn.Parameter) -> nn.Parameter:
        if not weight.requires_grad:
            return weight
        value = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
        if self._mesh is not None and weight.ndim and weight.numel():
            return nn.Parameter(self._sharded(value))
        return weight if value.dtype == weight.dtype else nn.Parameter(value)

    def _sharded(self, full: Tensor) -> Tensor:
        """A copy of this rank's rows."""
        return distribute_tensor(full.contiguous(), self._mesh, (Replicate(), Shard(0)), src_data_rank=None).clone()

    def _gather(self, names: Sequence[str]) -> None:
        assert self._mesh is not None
        group, full_weights = self._mesh.get_group("shard"), [self._working[name] for name in names]
        rows = [-(-len(full) // group.size()) for full in full_weights]
        sizes = [count * full[0].numel() for count, full in zip(rows, full_weights, strict=True)]
        local = full_weights[0].new_zeros(sum(sizes))
        for name, room in zip(names, local.split(sizes), strict=True):
            part = local_part(self.weights[name]).flatten()
            room[: len(part)] = part
        gathered = local.new_empty(group.size(), len(local))
        dist.all_gather(list(gathered), local, group=group)
        for full, parts in zip(full_weights, gathered.split(sizes, dim=1), strict=True):
            full.copy_(parts.flatten()[: full.numel()].view(full.shape))


def broadcast_from_rank0(tensors: Sequence[Tensor], world: World) -> None:
    if world.size > 1:
        _in_buckets(tensors, partial(_broadcast_bytes, src=0, group=world.group))


def _check_types(module: nn.Module, device: torch.device) -> None:
    """The module is the caller's, and converting its tensors to fp32 would change it permanently."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    if device.type == "mps" and (wide := [name for name, tensor in tensors if tensor.dtype in NARROWED_ON_MPS]):
        raise InputError(
            f"MPS has no double precision, which the model uses for {some(wide)}; "
            "convert it with model.float(), or set layout.device=cpu"
        )


def _broadcast_bytes(flat: Tensor, src: int, group: dist.ProcessGroup | None) -> None:
    """Not every backend supports every dtype."""
    dist.broadcast(flat.view(torch.uint8), src, group)


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in _buckets(tensors):
        members = [tensors[at] for at in bucket]
        collective(flat := torch.cat([member.flatten() for member in members]))
        for member, part in zip(members, flat.split([member.numel() for member in members]), strict=True):
            member.copy_(part.view(member.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Groups of indices of tensors with one dtype, each to be sent as one message."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, size = [], 0
        for at, tensor in enumerate(tensors):
            if tensor.dtype == dtype and tensor.numel():
                bucket.append(at)
                if (size := size + tensor.numel()) >= _BUCKET_NUMBERS:
                    yield bucket
                    bucket, size = [], 0
        if bucket:
            yield bucket
