"""What each pipeline rank does in a step, and in which order. Pure functions of the counts.

Rank r runs the stages r, r + ranks, and so on. Each rank's order is the usual 1F1B one: some forward
passes, then one forward and one backward in turn. The orders are played through once on a common
clock, and every rank posts its messages in that clock's order. So two ranks always reach a message
in the same order, and none can block another, even where sends are not buffered.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple


class Work(NamedTuple):
    kind: Literal["forward", "backward", "weights"]  # the last: the weights' gradients that a backward pass put off
    stage: int
    batch: int

    @property
    def needs(self) -> "Work":
        """The work of the neighbouring stage whose result this takes, if there is such a stage."""
        return self._replace(stage=self.stage + (-1 if self.kind == "forward" else 1))


class Messages(NamedTuple):
    """Each is named by the work that takes it."""

    sends: tuple[Work, ...]
    receives: tuple[Work, ...]


@dataclass(frozen=True)
class Shape:
    ranks: int
    chunks: int  # stages per rank
    batches: int  # with several chunks: at most the ranks, or a multiple of them
    backward: bool = True
    defer_weights: bool = False


@lru_cache(maxsize=16)
def timetable(shape: Shape, rank: int) -> list[Work | Messages]:
    spans = clock(shape)
    sends: dict[int, list[Work]] = {}
    receives: dict[int, list[Work]] = {}
    for work in sorted(spans):
        if work.kind != "weights" and work.needs in spans:
            ready = spans[work.needs].stop
            if work.stage % shape.ranks == rank:
                receives.setdefault(ready, []).append(work)
            if work.needs.stage % shape.ranks == rank:
                sends.setdefault(ready, []).append(work)
    timed: dict[tuple[int, int], Work | Messages] = {
        (time, 0): Messages(tuple(sends.get(time, ())), tuple(receives.get(time, ()))) for time in sends | receives
    }
    timed |= {(span.start, 1): work for work, span in spans.items() if work.stage % shape.ranks == rank}
    return [timed[time] for time in sorted(timed)]


def clock(shape: Shape) -> dict[Work, range]:
    """When each work runs, if a forward pass takes 1 and a whole backward pass 2."""
    waiting = [_order(shape, rank)[::-1] for rank in range(shape.ranks)]
    free, stages = [0] * shape.ranks, range(shape.ranks * shape.chunks)
    spans: dict[Work, range] = {}
    while any(waiting):
        done = len(spans)
        for rank, order in enumerate(waiting):
            while order:
                work = order[-1]
                alone = work.kind == "weights" or work.needs.stage not in stages
                if not alone and work.needs not in spans:
                    break
                start = free[rank] if alone else max(free[rank], spans[work.needs].stop)
                free[rank] = start + (2 if work.kind == "backward" and not shape.defer_weights else 1)
                spans[order.pop()] = range(start, free[rank])
        assert len(spans) > done, f"no order exists for {shape}"
    return spans


def in_flight(ranks: int, chunks: int, rank: int = 0) -> int:
    """The most forward passes of stages whose activations a rank holds."""
    return ranks - rank if chunks == 1 else 2 * (ranks - rank - 1) + (chunks - 1) * ranks + 1


def _order(shape: Shape, rank: int) -> list[Work]:
    rounds = [range(first, min(first + shape.ranks, shape.batches)) for first in range(0, shape.batches, shape.ranks)]
    stages = range(rank, shape.ranks * shape.chunks, shape.ranks)
    forwards = [Work("forward", stage, batch) for batches in rounds for stage in stages for batch in batches]
    if not shape.backward:
        return forwards
    backwards = [Work("backward", stage, batch) for batches in rounds for stage in stages[::-1] for batch in batches]
    weights = [work._replace(kind="weights") for work in backwards] if shape.defer_weights else []
    ahead = in_flight(shape.ranks, shape.chunks, rank) - 1
    order = forwards[:ahead]
    for turn, backward in enumerate(backwards):
        order += [*forwards[ahead + turn : ahead + turn + 1], backward]
        # Later ranks hold fewer activations, so they can afford to put more off and hand gradients back sooner.
        if weights and turn >= rank:
            order.append(weights.pop(0))
    return order + weights


def balance(costs: Sequence[float], output_layer: float, stages: int) -> list[range]:
    """Consecutive blocks for each stage, at least one, as even as they get. The last also has the output layer."""
    ends = [0.0, *accumulate(costs)]
    ends[-1] += output_layer
    # By the blocks taken: (the dearest stage, the sum of squares to settle ties, the stages).
    best: dict[int, tuple[float, float, list[range]]] = {0: (0.0, 0.0, [])}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (
                    (
                        max(worst, ends[end] - ends[start]),
                        squares + (ends[end] - ends[start]) ** 2,
                        [*cut, range(start, end)],
                    )
                    for start, (worst, squares, cut) in best.items()
                    if start < end
                ),
                key=lambda option: option[:2],
            )
            for end in range(stage, len(costs) + 1)
        }
    return best[len(costs)][2]
