"""Trains weights that are kept in bf16 alone, with stochastic rounding.

bf16 has 8 significant bits, so rounding to nearest would discard every update below about 0.3% of its weight. Here the
update runs on temporary fp32 copies of a few weights at a time. Each result is then rounded up or down, with the
probabilities that make it right on average.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.devices import is_gpu
from samestep.distributed import local_part, slices_of
from samestep.schedule import derive_seed

_BUCKET_NUMEL = 1 << 26  # a rank's elements that are in fp32 at once, unless a single weight has more


class TemporaryMasters:
    def __init__(self, weights: Mapping[str, nn.Parameter], seed: int) -> None:
        self._weights, self._seed = weights, seed
        #: What the update algorithms take for the weights. They have memory only within `updating`.
        self.masters: dict[str, nn.Parameter] = {}
        #: The same on all ranks. The largest weights come last, when the others' gradients have been freed.
        self.buckets: list[list[str]] = []
        room = 0
        for name, weight in sorted(weights.items(), key=lambda item: item[1].numel()):
            self.masters[name] = nn.Parameter(torch.empty_like(weight, dtype=torch.float32))
            local_part(self.masters[name].detach()).untyped_storage().resize_(0)
            numel = weight.numel() // (weight.device_mesh.size() if isinstance(weight, DTensor) else 1)
            if not self.buckets or numel > room:
                self.buckets.append([])
                room = _BUCKET_NUMEL
            self.buckets[-1].append(name)
            room -= numel

    @contextmanager
    def updating(self, names: list[str], step: int) -> Iterator[None]:
        """Fills the masters of `names`, and afterwards rounds them into the weights. Use it without gradients."""
        masters = {name: local_part(self.masters[name]) for name in names}
        for name, master in masters.items():
            master.untyped_storage().resize_(master.nbytes)
            master.copy_(local_part(self._weights[name]))
        yield
        for name, master in masters.items():
            weight = self._weights[name]
            noise = _noise(weight, derive_seed(self._seed, "rounding", step, name), master.device)
            # bf16 is the upper half of fp32. The noise carries into it with a probability set by the lower half.
            master.view(torch.int32).add_(noise).bitwise_and_(-(1 << 16))
            local_part(weight).copy_(master)
            master.untyped_storage().resize_(0)


def _noise(weight: Tensor, seed: int, device: torch.device) -> Tensor:
    """16 random bits for each element of this rank's shard, which depend only on its place in the full weight.

    They are the XOR of one random number per index and dimension. That makes any two elements independent, so sums of
    rounding errors have the same mean and variance as with a number per element, at a fraction of the cost.
    """
    numbers = torch.from_numpy((np.random.PCG64(seed).random_raw(sum(weight.shape) or 1) >> 48).astype(np.int32))
    if is_gpu(device):  # a copy from pageable memory would wait for the device
        numbers = numbers.pin_memory()
    numbers = numbers.to(device, non_blocking=is_gpu(device))
    if not weight.ndim:
        return numbers[0]
    by_dim = (part[index] for part, index in zip(numbers.split(list(weight.shape)), slices_of(weight), strict=True))
    return reduce(lambda outer, inner: outer[..., None] ^ inner, by_dim)
