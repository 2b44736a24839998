"""The pipeline schedule: what each rank does in a step, and in which order.

Rank r runs the stages r, r + ranks, and so on, in 1F1B order: some warmup forward passes, then one forward and one
backward in turn. The bubble lasts as long as (ranks - 1) / chunks micro-batches, or (ranks - 1) / 3 with deferred
weight gradients. All ranks' orders are simulated on a common clock, and each rank posts its messages in that clock's
order. So two ranks always reach their messages in the same order, and cannot deadlock even with unbuffered sends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple


class Action(NamedTuple):
    kind: Literal["forward", "backward", "backward_weight"]  # the last computes deferred weight gradients
    stage: int
    batch: int

    @property
    def dependency(self) -> "Action":
        """The neighboring stage's action whose result this one needs, if there is such a stage."""
        return self._replace(stage=self.stage + (-1 if self.kind == "forward" else 1))


class Communication(NamedTuple):
    """Messages that are posted together. Each is identified by the action that consumes it."""

    sends: tuple[Action, ...]
    receives: tuple[Action, ...]


@dataclass(frozen=True)
class ScheduleConfig:
    ranks: int
    chunks: int  # stages per rank
    batches: int  # with several chunks, at most `ranks` or a multiple of it
    backward: bool = True
    defer_weights: bool = False


@lru_cache(maxsize=16)
def rank_schedule(config: ScheduleConfig, rank: int) -> list[Action | Communication]:
    spans = simulate(config)
    sends: dict[int, list[Action]] = {}
    receives: dict[int, list[Action]] = {}
    for action in sorted(spans):
        if action.kind != "backward_weight" and action.dependency in spans:
            ready = spans[action.dependency].stop
            if action.stage % config.ranks == rank:
                receives.setdefault(ready, []).append(action)
            if action.dependency.stage % config.ranks == rank:
                sends.setdefault(ready, []).append(action)
    timed: dict[tuple[int, int], Action | Communication] = {
        (time, 0): Communication(tuple(sends.get(time, ())), tuple(receives.get(time, ()))) for time in sends | receives
    }
    timed |= {(span.start, 1): action for action, span in spans.items() if action.stage % config.ranks == rank}
    return [timed[time] for time in sorted(timed)]


def simulate(config: ScheduleConfig) -> dict[Action, range]:
    """Returns when each action runs, if a forward pass takes 1 unit of time and a full backward pass 2."""
    waiting = [_order(config, rank)[::-1] for rank in range(config.ranks)]
    free_at, stages = [0] * config.ranks, range(config.ranks * config.chunks)
    spans: dict[Action, range] = {}
    while any(waiting):
        scheduled = len(spans)
        for rank, order in enumerate(waiting):
            while order:
                action = order[-1]
                independent = action.kind == "backward_weight" or action.dependency.stage not in stages
                if not independent and action.dependency not in spans:
                    break
                start = free_at[rank] if independent else max(free_at[rank], spans[action.dependency].stop)
                free_at[rank] = start + (2 if action.kind == "backward" and not config.defer_weights else 1)
                spans[order.pop()] = range(start, free_at[rank])
        assert len(spans) > scheduled, f"no order exists for {config}"
    return spans


def in_flight(ranks: int, chunks: int, rank: int = 0) -> int:
    """Returns the largest number of forward passes whose activations a rank holds at once."""
    return ranks - rank if chunks == 1 else 2 * (ranks - rank - 1) + (chunks - 1) * ranks + 1


def _order(config: ScheduleConfig, rank: int) -> list[Action]:
    rounds = [range(config.batches)[first : first + config.ranks] for first in range(0, config.batches, config.ranks)]
    stages = range(rank, config.ranks * config.chunks, config.ranks)
    forwards = [Action("forward", stage, batch) for batches in rounds for stage in stages for batch in batches]
    if not config.backward:
        return forwards
    backwards = [Action("backward", stage, batch) for batches in rounds for stage in stages[::-1] for batch in batches]
    weights = [action._replace(kind="backward_weight") for action in backwards] if config.defer_weights else []
    warmup = in_flight(config.ranks, config.chunks, rank) - 1
    order = forwards[:warmup]
    for turn, backward in enumerate(backwards):
        order += [*forwards[warmup + turn : warmup + turn + 1], backward]
        # Later ranks hold fewer activations, so they can defer more, and send their input gradients back sooner.
        if weights and turn >= rank:
            order.append(weights.pop(0))
    return order + weights


def balance(costs: Sequence[float], output_layer: float, stages: int) -> list[range]:
    """Splits the blocks into stages so that the costliest stage is cheapest. The last also has the output layer."""
    ends = [0.0, *accumulate(costs)]
    ends[-1] += output_layer
    # For each number of blocks assigned so far: the highest stage cost, the sum of squares to break ties, the stages.
    best: dict[int, tuple[float, float, list[range]]] = {0: (0.0, 0.0, [])}
    for stage in range(1, stages + 1):
        previous, best = best, {}
        for end in range(stage, len(costs) + 1):
            options = []
            for start, (worst, squares, spans) in previous.items():
                if start < end:
                    cost = ends[end] - ends[start]
                    options.append((max(worst, cost), squares + cost**2, [*spans, range(start, end)]))
            best[end] = min(options, key=lambda option: option[:2])
    return best[len(costs)][2]
