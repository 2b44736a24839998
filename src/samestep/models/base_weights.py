"""The weights that a run starts from, and a checksum that detects whether they have changed."""

import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from samestep.config.schema import Model
from samestep.models.architecture import Architecture
from samestep.models.pretrained import pretrained_weights
from samestep.models.random_weights import random_weights


def base_weights(architecture: Architecture, spec: Model, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yields the full tensors one at a time. Pretrained embeddings lack the rows of added tokens."""
    if spec.init == "random":
        return random_weights(architecture.meta_model(seed), seed)
    return pretrained_weights(architecture.as_stored().meta_model(seed), spec.source.base)


def checksummed(weights: Iterable[tuple[str, Tensor]], checksum: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields `weights` unchanged, and accumulates their checksum in `checksum`."""
    checksum.zero_()
    for name, tensor in weights:
        checksum += checksum_of(tensor)
        yield name, tensor


def checksum_of(tensor: Tensor) -> int:
    """Returns one tensor's checksum. A model's is their sum, so it is independent of the files' order and format.

    Integer sums of the bits along rows and columns are exact on every machine, and each reads the memory once.
    """
    bits = torch.atleast_2d(tensor.float()).flatten(0, -2).contiguous().view(torch.int32)
    sums = torch.cat([bits.sum(dim, dtype=torch.int32) for dim in (0, 1)])
    return zlib.crc32(sums.cpu().numpy().tobytes())
