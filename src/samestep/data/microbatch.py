"""Splitting a step's rows into micro-batches for the data-parallel ranks.

The gradient is a sum over documents, so every split gives the same step. Each rank computes the same split from the
documents' lengths alone, without communication. A bitwise run's micro-batches do not depend on the ranks at all.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, zip_longest
from typing import Any

from samestep.types import BatchFormat

#: Documents, or anything else that has a `length`.
MicroBatch = list[Any]
_Unit = Sequence[Any]  # documents that have to stay together

# A bitwise run splits a step as if it had 2, 4 or this many ranks, so that the usual numbers of ranks get equal work.
_MAX_NOMINAL_RANKS = 8
_FIXED_ROWS = 8


@dataclass(frozen=True)
class BatchingConfig:
    """What the layout, the kernels and the objective require of micro-batches."""

    format: BatchFormat
    max_tokens: int  # padding included. A row that is longer gets a micro-batch of its own
    max_rows: int | None = None  # only for `split_by_rows`
    dp_rank: int = 0  # ranks in one tensor, context or pipeline group share it, and get the same micro-batches
    dp_size: int = 1
    keep_rows_together: bool = False  # so that both sides of a pair are next to each other in one micro-batch
    #: Collectives inside the forward pass need every rank to run the same number of micro-batches, even empty ones.
    equal_counts: bool = True
    count_multiple: int = 1  # that number is a multiple of this
    pair_cost: float = 0.0  # attention's work for a pair of tokens, relative to all other work for one token
    token_multiple: int = 1  # a packed micro-batch is padded to a multiple of this with dummy documents
    longest_document: int = 2  # which are at most this long
    #: What running one more padded micro-batch costs, in tokens. If it is known, the split minimizes the total cost.
    overhead_tokens: int | None = None
    #: The split ignores the ranks, and rank r of N gets the micro-batches with the numbers r, r + N, and so on.
    bitwise: bool = False
    rows_alone: bool = False  # with `bitwise`, no two rows share a micro-batch and change each other's rounding

    @property
    def nominal_ranks(self) -> int:
        """How many ranks to size a group of rows for. In a bitwise run the groups must not depend on the layout."""
        return _MAX_NOMINAL_RANKS if self.bitwise else self.dp_size


def split_step(rows: Sequence[Sequence[Any]], config: BatchingConfig, by_rows: bool) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. See `split_by_rows` for `by_rows`."""
    split_among_ranks = split_by_rows if by_rows else split_by_tokens
    if not config.bitwise:
        return split_among_ranks(rows, config)
    units = rows if config.keep_rows_together or by_rows else [[document] for row in rows for document in row]
    if config.rows_alone:
        numbered = list(map(list, units))
    else:
        max_tokens, max_rows = max([config.max_tokens, *map(_tokens, units)]), config.max_rows or _FIXED_ROWS
        needed = max(sum(map(_tokens, rows)) / max_tokens, len(rows) / max_rows if by_rows else 0)
        nominal = replace(config, max_tokens=max_tokens, max_rows=max_rows, dp_size=nominal_ranks_for(needed))
        by_nominal_rank = split_among_ranks(rows, replace(nominal, count_multiple=1))
        numbered = [batch for batches in zip_longest(*by_nominal_rank) for batch in batches if batch]
    return _with_dummies([numbered[rank :: config.dp_size] for rank in range(config.dp_size)], config)


def nominal_ranks_for(batches: float) -> int:
    """The ranks that a bitwise run divides work for, if that work would fill so many `batches`."""
    return next((ranks for ranks in (2, 4) if batches <= ranks), _MAX_NOMINAL_RANKS)


def split_by_tokens(rows: Sequence[Sequence[Any]], config: BatchingConfig) -> list[list[MicroBatch]]:
    """Each rank's micro-batches, balanced by their estimated work."""
    ranks, multiple = config.dp_size, config.count_multiple

    def cost(documents: _Unit) -> float:
        return sum(document.length * (1 + config.pair_cost * document.length / 2) for document in documents)

    # A lone token, cut off at the edge of a row, predicts nothing and is predicted by nothing.
    rows = [[document for document in row if document.length > 1 or config.keep_rows_together] for row in rows]
    finest = rows if config.keep_rows_together else [[document] for row in rows for document in row]
    if config.format != "packed":
        shares = _balance(finest, ranks, cost, math.inf) or []
        return _with_dummies([_padded(sorted(share, key=_longest, reverse=True), config) for share in shares], config)
    count = max(1, -(-sum(map(_tokens, rows)) // (ranks * config.max_tokens * multiple))) * multiple
    while True:
        # Single documents balance best. Entire rows fill a micro-batch exactly where documents would not fit.
        for units in (finest, rows):
            if bins := _balance(units, ranks * count, cost, config.max_tokens):
                batches = [[document for unit in contents for document in unit] for contents in bins]
                batches.sort(key=cost, reverse=True)  # so that those which run at the same time take about as long
                return [batches[rank::ranks] for rank in range(ranks)]
        count += multiple


def split_by_rows(rows: Sequence[Sequence[Any]], config: BatchingConfig) -> list[list[MicroBatch]]:
    """Each rank's micro-batches, with about the same number of rows on every rank.

    This is for rows whose work does not follow from their length, such as a clip or a user's item. Rows share a
    micro-batch only if their documents have the same `kind`, because not every processor can mix kinds of media.
    """

    def fits(batch: list[_Unit], row: _Unit) -> bool:
        return len(batch) < (config.max_rows or math.inf) and batch[0][0].kind == row[0].kind

    ordered = sorted(rows, key=lambda row: (-row[0].kind, -_longest(row)))
    by_rank = [_group(ordered[rank :: config.dp_size], config, fits) for rank in range(config.dp_size)]
    return _with_dummies(by_rank, config)


def _with_dummies(by_rank: list[list[MicroBatch]], config: BatchingConfig) -> list[list[MicroBatch]]:
    multiple = config.count_multiple
    count = -(-max(1, *map(len, by_rank)) // multiple) * multiple if config.equal_counts else 0
    return [batches + [[] for _ in range(count - len(batches))] for batches in by_rank]


def _tokens(documents: _Unit) -> int:
    return sum(document.length for document in documents)


def _longest(documents: _Unit) -> int:
    return max(document.length for document in documents)


def _padded(units: Sequence[_Unit], config: BatchingConfig) -> list[MicroBatch]:
    """`units` are sorted with the longest first."""
    if config.overhead_tokens is None:
        return _group(units, config, _is_little_padding)
    widths, documents = list(map(_longest, units)), [0, *accumulate(map(len, units))]
    cuts = [index for index in range(len(units)) if not index or widths[index] < widths[index - 1]]
    cheapest: dict[int, tuple[int, list[int]]] = {0: (0, [0])}  # the cost of the units before a cut, and their cuts

    def cost(start: int, end: int) -> int:
        tokens = widths[start] * (documents[end] - documents[start])
        return cheapest[start][0] + tokens + (config.overhead_tokens or 0) * -(-tokens // config.max_tokens)

    for end in [*cuts, len(units)][1:]:
        total, start = min((cost(start, end), start) for start in cheapest)
        cheapest[end] = total, [*cheapest[start][1], end]
    parts = (units[start:end] for start, end in pairwise(cheapest[len(units)][1]))
    return [batch for part in parts for batch in _group(part, config, lambda batch, unit: True)]


def _is_little_padding(batch: list[_Unit], unit: _Unit) -> bool:
    """Whether the unit's longest document would be at most half padding in this micro-batch."""
    return 2 * _longest(unit) >= _longest(batch[0])


def _balance(
    units: Sequence[_Unit], count: int, cost: Callable[[_Unit], float], capacity: float
) -> list[list[_Unit]] | None:
    """Fill `count` bins: the longest unit goes first, into the cheapest bin with room. None if a unit finds no room."""
    bins: list[list[_Unit]] = [[] for _ in range(count)]
    cheapest: list[tuple[float, int, int]] = [(0, index, 0) for index in range(count)]  # (cost, bin, tokens)
    too_full: list[tuple[int, int, float]] = []  # ordered by tokens; a bin comes back when a unit is short enough
    for tokens, work, at in sorted(((_tokens(unit), cost(unit), -at) for at, unit in enumerate(units)), reverse=True):
        while too_full and too_full[0][0] + tokens <= capacity:
            heapq.heappush(cheapest, heapq.heappop(too_full)[::-1])
        while cheapest and cheapest[0][2] + tokens > capacity:
            heapq.heappush(too_full, heapq.heappop(cheapest)[::-1])
        if not cheapest:
            return None
        spent, index, filled = cheapest[0]
        bins[index].append(units[-at])
        heapq.heapreplace(cheapest, (spent + work, index, filled + tokens))
    return bins


def _group(
    units: Sequence[_Unit], config: BatchingConfig, fits: Callable[[list[_Unit], _Unit], bool]
) -> list[MicroBatch]:
    """Micro-batches of consecutive units. The first unit of each is its longest."""

    def size(unit: _Unit) -> int:
        return _tokens(unit) if config.format == "packed" else len(unit) * _longest(batches[-1][0])

    batches: list[list[_Unit]] = []
    tokens = 0  # in the last micro-batch, with its padding
    for unit in units:
        has_room = batches and config.format != "single" and tokens + size(unit) <= config.max_tokens
        if has_room and fits(batches[-1], unit):
            batches[-1].append(unit)
        else:
            batches.append([unit])
            tokens = 0
        tokens += size(unit)
    return [[document for unit in batch for document in unit] for batch in batches]
