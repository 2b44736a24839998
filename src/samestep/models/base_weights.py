"""The weights that a run starts from, and a checksum that tells whether they are still the same."""

import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from samestep.config.schema import Model
from samestep.models.architecture import Architecture
from samestep.models.pretrained import pretrained_weights
from samestep.models.random_weights import random_weights


def base_weights(architecture: Architecture, spec: Model, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Whole, one at a time. Stored ones lack the rows of added tokens."""
    if spec.init == "random":
        return random_weights(architecture.meta_model(seed), seed)
    return pretrained_weights(architecture.as_stored().meta_model(seed), str(spec.name))


def checksummed(weights: Iterable[tuple[str, Tensor]], checksum: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Passes `weights` on, and leaves their checksum in `checksum`."""
    checksum.zero_()
    for name, whole in weights:
        checksum += checksum_of(whole)
        yield name, whole


def checksum_of(whole: Tensor) -> int:
    """A model's checksum is the sum of these.

    It is of the values, in any order, so it survives a change of file format. Integer sums of the
    bits along rows and columns are exact on every machine, and cost one read of the memory each.
    """
    bits = torch.atleast_2d(whole.float()).flatten(0, -2).contiguous().view(torch.int32)
    sums = torch.cat([bits.sum(dim, dtype=torch.int32) for dim in (0, 1)])
    return zlib.crc32(sums.numpy().tobytes())
