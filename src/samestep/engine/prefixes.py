"""Decides whether a run computes the prefixes that its documents share only once."""

import numpy as np

from samestep.data.sampler import Sampler
from samestep.models.network import Network
from samestep.parallel.prefixes import SharedPrefixes, Sharing, first_occurrences, is_worthwhile
from samestep.types import SequenceSharding

_MAX_SAMPLED_ROWS = 64


def has_shared_prefixes(sampler: Sampler, batch_size: int) -> bool:
    """Looks at each source's first batch of rows, so that every rank and every resumed run gets the same answer."""
    for source in sampler.sources:
        rows = range(min(len(source.rows), batch_size, _MAX_SAMPLED_ROWS))
        documents = [document.read()[0] for row in rows for document in source.rows.documents(row)]
        if documents and is_worthwhile(first_occurrences(np.concatenate(documents), tuple(map(len, documents)))):
            return True
    return False


def prefix_sharing(network: Network, expected: bool) -> SequenceSharding:
    """An eager run decides for each micro-batch. A compiled run always shares prefixes if they are `expected`."""
    # Dropout has to differ between documents, and a router's load is counted for each document.
    # Beside images or audio, equal token ids do not mean equal inputs.
    if network.random_settings() or network.has_experts or network.routing or network.has_media:
        return SequenceSharding()
    if network.hybrid:  # its recurrent and convolution layers would have to continue from the end of the prefix
        return SequenceSharding()

    def sharing() -> Sharing:
        if not network.kernels.compile:
            return "worthwhile"
        # A CUDA graph would have to be recorded for each pair of lengths, with and without the repeats.
        return "all" if expected and not network.kernels.cuda_graphs else "none"

    return SharedPrefixes(sharing, lambda: network.kernels.token_multiple)
