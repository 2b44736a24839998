"""AdamW, Adam and SGD. They are elementwise, so torch's optimizer runs on each rank's shards with no communication.

The fused kernels take a divisor for the gradients and a flag that skips the step, both as device tensors. So
unscaling, clipping and skipping need no extra pass over memory, and the host never waits for the device.

On some CPUs a fused kernel rounds differently after its vectorized loop, so a bitwise run pads its shards.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.distributed import local_part
from samestep.kernels.cpu_threads import all_threads
from samestep.optim.update import ParamGroup, StepArgs

_VECTOR_MULTIPLE = 64  # of the elements that any CPU's kernel takes at once


class Elementwise:
    def __init__(self, group: ParamGroup, kind: Any, slots: list[str], **options: Any) -> None:
        self._fused = group.fused
        self._shards = {name: local_part(weight.detach()) for name, weight in group.weights.items()}
        pads = group.bitwise and group.fused
        #: What torch's optimizer updates in place of a shard whose last elements would miss its vectorized loop.
        self._stand_ins = {
            name: shard.new_empty(0)
            for name, shard in self._shards.items()
            if pads and shard.is_cpu and shard.numel() % _VECTOR_MULTIPLE
        }
        param_groups = [{"params": list((self._shards | self._stand_ins).values())}]
        self._inner = kind(param_groups, lr=0.0, weight_decay=group.weight_decay, fused=group.fused, **options)
        # torch creates its state in the first step. Creating it here lets a checkpoint load without a dummy step.
        self.state: dict[str, Tensor] = {}
        for name, shard in self._shards.items():
            for slot in slots:
                if slot == "step":
                    tensor = shard.new_zeros((), device=None if group.fused else "cpu")
                else:
                    tensor = torch.zeros_like(group.weights[name])
                self.state[f"{name}/{slot}"] = tensor
                self._inner.state[shard][slot] = local_part(tensor)

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        used = [name for name in self._shards if name in gradients]
        if not used:
            return
        for name in used:
            self._shards[name].grad = None if name in self._stand_ins else gradients[name]
        self._inner.param_groups[0]["lr"] = step.lr if self._fused else float(step.lr)
        with all_threads(), ExitStack() as stack:
            for name in self._stand_ins.keys() & used:
                stack.enter_context(self._padded(name, gradients[name]))
            if self._fused:
                self._inner.grad_scale, self._inner.found_inf = step.divisor, step.skip.float()
                self._inner.step()
            elif not step.skip:
                torch._foreach_div_([gradients[name] for name in used], step.divisor)
                self._inner.step()
        self._inner.zero_grad()

    @contextmanager
    def _padded(self, name: str, gradient: Tensor) -> Iterator[None]:
        """In here a shard's stand-in has padded copies of it and its state. Afterwards they are copied back."""
        shard, stand_in, state = self._shards[name], self._stand_ins[name], self._inner.state
        originals = {"weight": shard} | {slot: tensor for slot, tensor in state[shard].items() if slot != "step"}
        pad = partial(F.pad, pad=(0, -shard.numel() % _VECTOR_MULTIPLE))
        copies = {slot: pad(tensor.flatten()) for slot, tensor in originals.items()}
        stand_in.data = copies["weight"]
        stand_in.grad = pad(gradient.flatten())
        state[stand_in] = {slot: copies.get(slot, tensor) for slot, tensor in state[shard].items()}
        yield
        for slot, tensor in originals.items():
            tensor.copy_(copies[slot][: tensor.numel()].view(tensor.shape))
        stand_in.grad, stand_in.data = None, shard.new_empty(0)
        del state[stand_in]


def adam(group: ParamGroup, kind: Any = torch.optim.AdamW) -> Elementwise:
    settings = group.settings
    return Elementwise(group, kind, ["step", "exp_avg", "exp_avg_sq"], betas=settings.betas, eps=settings.eps)


def sgd(group: ParamGroup) -> Elementwise:
    momentum = group.settings.momentum_in_use
    return Elementwise(group, torch.optim.SGD, ["momentum_buffer"] if momentum else [], momentum=momentum)
