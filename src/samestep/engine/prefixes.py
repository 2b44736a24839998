"""Deciding whether a run computes the prefixes that its documents share only once."""

import numpy as np

from samestep.data.sampler import Sampler
from samestep.models.network import Network
from samestep.models.structure import random_settings
from samestep.parallel.prefixes import SharedPrefixes, Sharing, first_occurrences, is_worthwhile
from samestep.types import SequenceSharding

_MOST_SAMPLED_ROWS = 64


def has_shared_prefixes(plan: Sampler, batch_size: int) -> bool:
    """Judged by a batch of each source's first rows, so that every rank and every resume finds the same."""
    for source in plan.sources:
        rows = range(min(len(source.rows), batch_size, _MOST_SAMPLED_ROWS))
        documents = [document.read()[0] for row in rows for document in source.rows.documents(row)]
        if documents and is_worthwhile(first_occurrences(np.concatenate(documents), tuple(map(len, documents)))):
            return True
    return False


def prefix_sharing(network: Network, expected: bool) -> SequenceSharding:
    """Uncompiled, each micro-batch decides for itself. Compiled, all of them share if that is `expected` to pay."""
    # Dropout has to differ between documents, and a router's load is counted for each document.
    if random_settings(network.model) or network.has_experts or network.routing:
        return SequenceSharding()

    def sharing() -> Sharing:
        if not network.kernels.compile:
            return "worthwhile"
        # A CUDA graph would have to be recorded for each pair of lengths, with and without the repeats.
        return "all" if expected and not network.kernels.cuda_graphs else "none"

    return SharedPrefixes(sharing, lambda: network.kernels.token_multiple)
