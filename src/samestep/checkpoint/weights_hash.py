"""A hash of the weights that each rank computes from its own shards, and that does not depend on the layout.

The bits of each element are multiplied by one odd pseudorandom number for each of its indices, and all products are
added modulo 2 ** 64. So a tensor's sum is the sum of its shards' sums, and a change of any one element changes it.
SHA-256 then combines the names and the sums. It tells runs apart, and does not resist someone who forges weights.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

#: The key in a checkpoint's metadata.
KEY = "weights_hash"
_VERSION = "v1"
_INTEGERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def shard_sum(shard: Tensor, offsets: Sequence[int]) -> int:
    """`shard` is on the CPU, and begins at `offsets` in its full tensor."""
    if shard.is_complex():
        shard, offsets = torch.view_as_real(shard), [*offsets, 0]
    sums = shard.view(_INTEGERS[shard.itemsize]).numpy()
    for dim in reversed(range(shard.ndim)):
        # einsum converts a few elements at a time, where a product would copy the shard to 64 bits.
        sums = np.einsum("...i,i->...", sums, _factors(dim, offsets[dim], shard.shape[dim]), dtype=np.uint64)
    return int(sums)


def combined(sums_by_rank: Iterable[Mapping[str, int]]) -> str:
    """Each rank has its shards' sums by the tensor's name. No two ranks count the same shard."""
    totals: Counter[str] = Counter()
    for sums in sums_by_rank:
        totals.update(sums)
    listed = json.dumps(sorted((name, total % 2**64) for name, total in totals.items()))
    return f"{_VERSION}-{hashlib.sha256(listed.encode()).hexdigest()[:32]}"


def _factors(dim: int, start: int, count: int) -> np.ndarray:
    numbers = np.random.PCG64(dim)
    numbers.advance(start)
    return numbers.random_raw(count) | np.uint64(1)
