"""A user's module, whole on every rank. See `samestep.types.Placement`.

Nothing travels during a pass, so ranks may take different branches, or run no pass at all. FSDP would
hang there, and would change the module for good. The shard axis splits the masters and the optimizer.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from samestep.distributed import NARROWED_ON_MPS, World, local_part
from samestep.errors import InputError, some

_BUCKET_NUMBERS = 1 << 24


class Replicated:
    def __init__(self, module: nn.Module, world: World, replicate: int, shard: int) -> None:
        _check_types(module, world.device)
        self._module, self._world = module.to(world.device), world
        self._mesh = world.mesh(replicate=replicate, shard=shard) if shard > 1 else None
        self._working = dict(module.named_parameters())
        self._frozen = {name for name, weight in self._working.items() if not weight.requires_grad}
        tables = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        self._capped = [table.weight for table in tables if table.max_norm is not None and world.size > 1]
        self._sums: dict[str, Tensor] = {}
        module.zero_grad()
        self._from_first([*self._working.values(), *module.buffers()])
        self.weights = {name: self._master(weight) for name, weight in self._working.items()}

    def stored(self) -> dict[str, Tensor]:
        """The weights, and the buffers that a `state_dict` has."""
        kept = self._module.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self._module.named_buffers() if name in kept} | self.weights

    def before_pass(self, last: bool) -> None:
        """Gradients stay on their rank until `reduce`."""

    def after_pass(self) -> None:
        """Passes are added up in the masters' precision."""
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

    def used(self) -> list[str]:
        return list(self._sums)

    @torch.no_grad()
    def take_changes(self) -> None:
        """What was done to the module's weights in place goes into the masters. All ranks call it."""
        for weight in self._capped:  # each rank has shrunk the rows that it looked up
            dist.all_reduce(sizes := weight.abs().contiguous(), dist.ReduceOp.MIN, self._world.group)
            weight.copy_(sizes.copysign(weight))
        for name, master in self.weights.items():
            if master is (weight := self._working[name]):
                continue
            mine, part = local_part(master), weight.detach()
            if isinstance(master, DTensor):
                mesh = master.device_mesh
                first = -(-len(part) // mesh.size(1)) * mesh.get_local_rank("shard")
                part = part[first : first + len(mine)].reshape(mine.shape)
            # A number that is still its master's rounding keeps the master's further digits.
            mine.copy_(part if part.dtype == mine.dtype else torch.where(part == mine.to(part.dtype), mine, part))

    @torch.no_grad()
    def reduce(self, used: Collection[str], factor: float) -> None:
        """`used` by any rank. The others keep no gradient, and so their values, as in plain PyTorch."""
        self.take_changes()
        sums, self._sums = self._sums, {}
        for name in used:
            if name not in sums:
                sums[name] = torch.zeros_like(self._working[name], dtype=self.weights[name].dtype)
        if self._world.size > 1:
            _in_buckets(
                [sums[name] for name in self._working if name in used],
                partial(dist.all_reduce, group=self._world.group),
            )
        for name in used:
            master, gradient = self.weights[name], sums.pop(name).mul_(factor)
            master.grad = self._sharded(gradient) if isinstance(master, DTensor) else gradient

    @torch.no_grad()
    def refresh(self) -> None:
        """Buffers follow rank 0's, so that no state belongs to a rank."""
        sharded = []
        for name, master in self.weights.items():
            if isinstance(master, DTensor):
                sharded.append(name)
            elif master is not self._working[name]:
                self._working[name].copy_(master)
        for bucket in _buckets([self._working[name] for name in sharded]):
            self._gather([sharded[at] for at in bucket])
        if self._world.size > 1:
            self._from_first([tensor for name, tensor in self.stored().items() if name not in self.weights])

    def _master(self, weight: nn.Parameter) -> nn.Parameter:
        if not weight.requires_grad:
            return weight
        value = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
        if self._mesh is not None and weight.ndim and weight.numel():
            return nn.Parameter(self._sharded(value))
        return weight if value.dtype == weight.dtype else nn.Parameter(value)

    def _sharded(self, whole: Tensor) -> Tensor:
        """A copy of this rank's rows."""
        return distribute_tensor(whole.contiguous(), self._mesh, (Replicate(), Shard(0)), src_data_rank=None).clone()

    def _gather(self, names: Sequence[str]) -> None:
        assert self._mesh is not None
        group, wholes = self._mesh.get_group("shard"), [self._working[name] for name in names]
        rows = [-(-len(whole) // group.size()) for whole in wholes]
        sizes = [count * whole[0].numel() for count, whole in zip(rows, wholes, strict=True)]
        mine = wholes[0].new_zeros(sum(sizes))
        for name, room in zip(names, mine.split(sizes), strict=True):
            part = local_part(self.weights[name]).flatten()
            room[: len(part)] = part
        everyones = mine.new_empty(group.size(), len(mine))
        dist.all_gather(list(everyones), mine, group=group)
        for whole, parts in zip(wholes, everyones.split(sizes, dim=1), strict=True):
            whole.copy_(parts.flatten()[: whole.numel()].view(whole.shape))

    def _from_first(self, tensors: Sequence[Tensor]) -> None:
        if self._world.size > 1:
            _in_buckets(tensors, partial(_broadcast_bytes, src=0, group=self._world.group))


def _check_types(module: nn.Module, device: torch.device) -> None:
    """The module is the caller's, and narrowing its tensors would change it for good."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    if device.type == "mps" and (wide := [name for name, tensor in tensors if tensor.dtype in NARROWED_ON_MPS]):
        raise InputError(
            f"MPS has no double precision, which the model uses for {some(wide)}; "
            "convert it with model.float(), or set layout.device=cpu"
        )


def _broadcast_bytes(flat: Tensor, src: int, group: dist.ProcessGroup | None) -> None:
    """Not every backend carries every type."""
    dist.broadcast(flat.view(torch.uint8), src, group)


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in _buckets(tensors):
        members = [tensors[at] for at in bucket]
        collective(flat := torch.cat([member.flatten() for member in members]))
        for member, part in zip(members, flat.split([member.numel() for member in members]), strict=True):
            member.copy_(part.view(member.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Indices of tensors of one type, to send as one message."""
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
