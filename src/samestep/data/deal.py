"""Dealing a step's documents to ranks and passes.

A step is only a list of documents, so any deal gives the same gradient. Every rank works out the
same deal from the lengths alone, and all get the same number of passes, some perhaps empty.
"""

import heapq
from collections.abc import Sequence

from samestep.data.store import Document
from samestep.types import Form

Pass = list[Document]


def deal(rows: Sequence[Sequence[Document]], ranks: int, capacity: int, form: Form) -> list[list[Pass]]:
    """Each rank's passes. No pass has more than `capacity` tokens, padding included, if no row has."""
    # A lone token, cut off at a row's edge, predicts nothing and is predicted by nothing.
    rows = [[document for document in row if document.length > 1] for row in rows]
    documents = [document for row in rows for document in row]
    if form == "packed":
        return _deal_packed(rows, documents, ranks, capacity)
    hands = [_group(hand, capacity if form == "padded" else 0) for hand in _balance([[d] for d in documents], ranks)]
    passes = max(1, *map(len, hands))
    return [hand + [[] for _ in range(passes - len(hand))] for hand in hands]


def _deal_packed(
    rows: Sequence[Sequence[Document]], documents: list[Document], ranks: int, capacity: int
) -> list[list[Pass]]:
    passes = max(1, -(-_tokens(documents) // (ranks * capacity)))
    while True:
        # Single documents balance best. Rows fill passes to the brim where documents would spill over.
        for units in ([[document] for document in documents], rows):
            piles = _balance(units, ranks * passes)
            if max(map(_tokens, piles)) <= capacity:
                piles.sort(key=_tokens, reverse=True)  # passes that run together take about as long
                return [piles[rank::ranks] for rank in range(ranks)]
        passes += 1


def _tokens(documents: Sequence[Document]) -> int:
    return sum(document.length for document in documents)


def _balance(units: Sequence[Sequence[Document]], count: int) -> list[Pass]:
    """`count` piles, longest unit first, each onto the pile that is lowest."""
    piles: list[Pass] = [[] for _ in range(count)]
    lowest = [(0, pile) for pile in range(count)]
    for unit in sorted(units, key=_tokens, reverse=True):
        height, pile = lowest[0]
        piles[pile].extend(unit)
        heapq.heapreplace(lowest, (height + _tokens(unit), pile))
    return piles


def _group(longest_first: Pass, capacity: int) -> list[Pass]:
    """Padded passes, in which no row is more than half padding."""
    groups: list[Pass] = []
    for document in longest_first:
        width = groups[-1][0].length if groups else 0
        if groups and width * (len(groups[-1]) + 1) <= capacity and 2 * document.length >= width:
            groups[-1].append(document)
        else:
            groups.append([document])
    return groups
