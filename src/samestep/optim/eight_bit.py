"""AdamW with each moment kept as one of torchao's 256 codes, and one scale per block.

torchao's own optimizer cuts its blocks from a rank's part, so its state means nothing on another
layout. Here a block is 256 columns of one row of the whole weight, whichever ranks hold them.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.distributed import local_part
from samestep.errors import InputError, first_line
from samestep.optim.shards import combine, placed_like, reduced_zeros
from samestep.optim.update import Group, Step

_BLOCK = 256


def worth_quantising(name: str, weight: Tensor) -> bool:
    return weight.ndim >= 2 and weight.numel() >= 4096


def code_values(signed: bool) -> Tensor:
    try:
        from torchao.optim.quant_utils import create_dynamic_map
    except ImportError as error:
        raise InputError(
            f"optimizer.kind = adamw8bit needs torchao ({first_line(error)}): pip install 'samestep[torchao]'"
        ) from None
    return torch.tensor(create_dynamic_map(signed=signed))


class _Moment:
    def __init__(self, weight: Tensor, values: Tensor) -> None:
        self._weight = weight
        self.codes = torch.zeros_like(weight, dtype=torch.uint8)
        self.scales = reduced_zeros(weight, -1, -(-weight.shape[-1] // _BLOCK))
        blocks = (torch.arange(weight.shape[-1]) // _BLOCK).view(*[1] * (weight.ndim - 1), -1)
        self._blocks = local_part(placed_like(blocks, weight, [-1])).flatten()  # of this rank's columns
        self._values = values.to(self._blocks.device)
        self._borders = (self._values[:-1] + self._values[1:]) / 2

    def read(self) -> Tensor:
        return self._values[local_part(self.codes).int()].mul_(local_part(self.scales).index_select(-1, self._blocks))

    def write(self, moment: Tensor, void: Tensor) -> None:
        codes, scales = local_part(self.codes), local_part(self.scales)
        largest = torch.full_like(scales, 1e-30).scatter_reduce_(
            -1, self._blocks.expand_as(moment), moment.abs(), "amax"
        )
        largest = combine(largest, self._weight, [-1], dist.ReduceOp.MAX)
        nearest = torch.bucketize(moment / largest.index_select(-1, self._blocks), self._borders, out_int32=True)
        codes.copy_(torch.where(void, codes, nearest.to(torch.uint8)))
        scales.copy_(torch.where(void, scales, largest))


class EightBitAdamW:
    def __init__(self, group: Group) -> None:
        self._group = group
        signed, unsigned = code_values(signed=True), code_values(signed=False)
        self._moments = {name: (_Moment(w, signed), _Moment(w, unsigned)) for name, w in group.weights.items()}
        self.state: dict[str, Tensor] = {}
        for name, moments in self._moments.items():
            self.state[f"{name}/8bit_step"] = local_part(moments[0].scales).new_zeros(())
            for slot, moment in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
                self.state |= {f"{name}/{slot}_codes": moment.codes, f"{name}/{slot}_scales": moment.scales}

    def update(self, gradients: Mapping[str, Tensor], step: Step) -> None:
        settings, live = self._group.settings, (~step.void).float()
        lr, (beta1, beta2) = live * step.lr, settings.betas
        for name, (first, second) in self._moments.items():
            if name not in gradients:
                continue
            gradient = step.scaled(gradients[name])
            count = self.state[f"{name}/8bit_step"].add_(live).clamp(min=1)
            mean, square = first.read().lerp_(gradient, 1 - beta1), second.read().lerp_(gradient.square_(), 1 - beta2)
            first.write(mean, step.void)
            second.write(square, step.void)
            change = mean.div_(square.div_(1 - beta2**count).sqrt_().add_(settings.eps))
            part = local_part(self._group.weights[name].detach())
            part.mul_(1 - lr * self._group.weight_decay).addcmul_(change, lr / (1 - beta1**count), value=-1)
