"""Weights that the other axes have cut or dealt out, as the optimizer and checkpoints see them: by global
name, and in their whole shape. See `samestep.types.Placement`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from samestep.distributed import local_part
from samestep.parallel.collectives import Group
from samestep.parallel.fsdp import DataParallel
from samestep.parallel.sharding import Cut


@dataclass(frozen=True)
class Copies:
    """Weights that all ranks of `group` hold, each with a part of the gradient."""

    names: Sequence[str]
    group: Group
    some_idle: bool = False  # whether a rank may hold one that it does not use


class SplitWeights:
    def __init__(
        self,
        sharded: DataParallel,
        aliases: Mapping[str, str],
        cuts: Mapping[str, tuple[Cut, DeviceMesh]],
        copies: Sequence[Copies],
    ) -> None:
        self.before_pass, self.refresh, self.settle = sharded.before_pass, sharded.refresh, sharded.settle
        self.before_interleaved_passes = sharded.before_interleaved_passes
        # A last stage knows a tied weight only as its output layer's.
        self._parts = {aliases.get(name, name): weight for name, weight in sharded.weights.items()}
        self._cuts, self._copies = {name: cut for name, cut in cuts.items() if name in self._parts}, copies
        self.weights = self._parts | {
            name: nn.Parameter(self._whole(name, self._parts[name]), self._parts[name].requires_grad)
            for name in self._cuts
        }

    @torch.no_grad()
    def after_passes(self) -> None:
        for copies in self._copies:
            weights = [w for name in copies.names if (w := self._parts.get(name)) is not None and w.requires_grad]
            if copies.some_idle and weights:
                # A weight that no rank used keeps no gradient, as on one device. The hosts settle that.
                used = copies.group.reduce_(torch.tensor([int(w.grad is not None) for w in weights], device="cpu"))
                for weight, users in zip(weights, used.tolist(), strict=True):
                    if users and weight.grad is None:
                        weight.grad = torch.zeros_like(weight)
            copies.group.add_up_([local_part(weight.grad) for weight in weights if weight.grad is not None])
        for name in self._cuts:
            if (gradient := self._parts[name].grad) is not None:
                self.weights[name].grad, self._parts[name].grad = self._whole(name, gradient), None

    def _whole(self, name: str, part: Tensor) -> DTensor:
        """The same memory. FSDP shards what the cut left, and DTensor nests its shards in that order."""
        assert isinstance(part, DTensor)
        cut, mesh = self._cuts[name]
        stride = torch.empty(cut.whole, device="meta").stride()
        placements = (Shard(cut.dim), *part.placements)
        return DTensor.from_local(local_part(part.detach()), mesh, placements, shape=cut.whole, stride=stride)
