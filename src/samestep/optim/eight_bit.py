"""8-bit AdamW: each moment is stored as one of torchao's 256 codes, with one scale per block.

The state takes about 2 bytes per parameter instead of 8. torchao's own optimizer forms blocks within a rank's shard,
so its state is meaningless on another layout. Here a block is 256 columns of one row of the full weight, which costs
an all-reduce of the scales where the columns are sharded.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.distributed import local_part
from samestep.errors import InputError, first_line
from samestep.optim.shards import all_reduce_shards, placed_like, reduced_zeros
from samestep.optim.update import ParamGroup, StepArgs

_BLOCK = 256


def worth_quantizing(name: str, weight: Tensor) -> bool:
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
        self._blocks = local_part(placed_like(blocks, weight, [-1])).flatten()  # the block of each local column
        self._values = values.to(self._blocks.device)
        self._borders = (self._values[:-1] + self._values[1:]) / 2

    def read(self) -> Tensor:
        return self._values[local_part(self.codes).int()].mul_(local_part(self.scales).index_select(-1, self._blocks))

    def write(self, moment: Tensor, skip: Tensor) -> None:
        codes, scales = local_part(self.codes), local_part(self.scales)
        absmax = torch.full_like(scales, 1e-30)
        absmax.scatter_reduce_(-1, self._blocks.expand_as(moment), moment.abs(), "amax")
        absmax = all_reduce_shards(absmax, self._weight, [-1], dist.ReduceOp.MAX)
        nearest = torch.bucketize(moment / absmax.index_select(-1, self._blocks), self._borders, out_int32=True)
        codes.copy_(torch.where(skip, codes, nearest.to(torch.uint8)))
        scales.copy_(torch.where(skip, scales, absmax))


class EightBitAdamW:
    def __init__(self, group: ParamGroup) -> None:
        self._group = group
        signed, unsigned = code_values(signed=True), code_values(signed=False)
        self._moments = {name: (_Moment(w, signed), _Moment(w, unsigned)) for name, w in group.weights.items()}
        self.state: dict[str, Tensor] = {}
        for name, moments in self._moments.items():
            self.state[f"{name}/8bit_step"] = local_part(moments[0].scales).new_zeros(())
            for slot, moment in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
                self.state |= {f"{name}/{slot}_codes": moment.codes, f"{name}/{slot}_scales": moment.scales}

    def update(self, gradients: Mapping[str, Tensor], step: StepArgs) -> None:
        settings, active = self._group.settings, (~step.skip).float()
        lr, (beta1, beta2) = active * step.lr, settings.betas
        for name, (first, second) in self._moments.items():
            if name not in gradients:
                continue
            gradient = step.scaled(gradients[name])
            count = self.state[f"{name}/8bit_step"].add_(active).clamp(min=1)
            mean, square = first.read().lerp_(gradient, 1 - beta1), second.read().lerp_(gradient.square_(), 1 - beta2)
            first.write(mean, step.skip)
            second.write(square, step.skip)
            update = mean.div_(square.div_(1 - beta2**count).sqrt_().add_(settings.eps))
            shard = local_part(self._group.weights[name].detach())
            shard.mul_(1 - lr * self._group.weight_decay).addcmul_(update, lr / (1 - beta1**count), value=-1)
