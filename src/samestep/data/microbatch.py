"""Dealing a step's documents to ranks and passes.

A step is only a list of documents, so any deal gives the same gradient. Every rank works out the
same deal from the lengths alone, and all get the same number of passes, some perhaps empty.
"""

import heapq
import math
from collections.abc import Callable, Sequence

from samestep.data.token_dataset import Document
from samestep.types import BatchFormat

Pass = list[Document]
_Unit = Sequence[Document]  # that stay together


def deal(
    rows: Sequence[Sequence[Document]],
    ranks: int,
    capacity: int,
    form: BatchFormat,
    multiple: int = 1,
    pair_cost: float = 0,
    whole_rows: bool = False,
) -> list[list[Pass]]:
    """Each rank's passes, a `multiple` of them. None has more than `capacity` tokens, padding included, if no row has.

    `pair_cost` is the work of attention for a pair of tokens, as a share of all the other work for one token.
    With `whole_rows`, a row's documents stay side by side in one pass, whatever padding that takes.
    """

    def cost(documents: Sequence[Document]) -> float:
        return sum(document.length * (1 + pair_cost * document.length / 2) for document in documents)

    # A lone token, cut off at a row's edge, predicts nothing and is predicted by nothing.
    rows = [[document for document in row if document.length > 1] for row in rows]
    loose = rows if whole_rows else [[document] for row in rows for document in row]
    if form != "packed":
        piles = _balance(loose, ranks, cost, math.inf) or []
        dp_size = [_group(pile, capacity if form == "padded" else 0) for pile in piles]
        passes = -(-max(1, *map(len, dp_size)) // multiple) * multiple
        return [dp_rank + [[] for _ in range(passes - len(dp_rank))] for dp_rank in dp_size]
    passes = max(1, -(-sum(map(_tokens, rows)) // (ranks * capacity * multiple))) * multiple
    while True:
        # Single documents balance best. Rows fill passes to the brim where documents would spill over.
        for units in (loose, rows):
            if piles := _balance(units, ranks * passes, cost, capacity) or []:
                full = [[document for unit in pile for document in unit] for pile in piles]
                full.sort(key=cost, reverse=True)  # passes that run together take about as long
                return [full[rank::ranks] for rank in range(ranks)]
        passes += multiple


def _tokens(documents: Sequence[Document]) -> int:
    return sum(document.length for document in documents)


def _longest(documents: Sequence[Document]) -> int:
    return max(document.length for document in documents)


def _balance(
    units: Sequence[_Unit], count: int, cost: Callable[[_Unit], float], capacity: float
) -> list[list[_Unit]] | None:
    """`count` piles, longest unit first, each onto the cheapest pile that has room. None if one finds no room."""
    piles: list[list[_Unit]] = [[] for _ in range(count)]
    cheapest: list[tuple[float, int, int]] = [(0, pile, 0) for pile in range(count)]
    too_full: list[tuple[int, int, float]] = []  # by their tokens; they come back when a unit is short enough
    for tokens, work, at in sorted(((_tokens(unit), cost(unit), -at) for at, unit in enumerate(units)), reverse=True):
        while too_full and too_full[0][0] + tokens <= capacity:
            heapq.heappush(cheapest, heapq.heappop(too_full)[::-1])
        while cheapest and cheapest[0][2] + tokens > capacity:
            heapq.heappush(too_full, heapq.heappop(cheapest)[::-1])
        if not cheapest:
            return None
        spent, pile, filled = cheapest[0]
        piles[pile].append(units[-at])
        heapq.heapreplace(cheapest, (spent + work, pile, filled + tokens))
    return piles


def _group(units: Sequence[_Unit], capacity: int) -> list[Pass]:
    """Padded passes, in which no unit's longest row is more than half padding."""
    groups: list[Pass] = []
    width = 0
    for unit in sorted(units, key=_longest, reverse=True):
        if groups and width * (len(groups[-1]) + len(unit)) <= capacity and 2 * _longest(unit) >= width:
            groups[-1] += unit
        else:
            groups.append(list(unit))
            width = _longest(unit)
    return groups
