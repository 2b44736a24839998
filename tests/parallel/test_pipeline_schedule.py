"""The pipeline schedule and the division of work among ranks, without a model."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from samestep.parallel.context import zigzag
from samestep.parallel.pipeline_schedule import (
    Action,
    Communication,
    ScheduleConfig,
    balance,
    in_flight,
    rank_schedule,
    simulate,
)

import building

CONFIGS = [
    ScheduleConfig(ranks, chunks, batches, backward, defer)
    for ranks, chunks in itertools.product((2, 3, 4, 6), (1, 2, 3))
    for batches in (1, ranks, 2 * ranks, 3 * ranks)
    for backward, defer in ((False, False), (True, False), (True, True))
]


def test_no_rank_blocks_even_if_every_message_waits_for_its_peer():
    for config in CONFIGS:
        queues = [list(rank_schedule(config, rank)) for rank in range(config.ranks)]
        posted, done = [set() for _ in queues], set()
        while any(queues):
            moved = False
            for rank, queue in enumerate(queues):
                if queue and isinstance(event := queue[0], Communication):
                    assert {action.dependency for action in event.sends} <= done
                    moved |= not posted[rank] >= {*event.sends, *event.receives}
                    posted[rank] |= {*event.sends, *event.receives}
                    peers = [(w, w.stage) for w in event.sends] + [(w, w.dependency.stage) for w in event.receives]
                    if not all(action in posted[stage % config.ranks] for action, stage in peers):
                        continue
                elif queue:
                    has_input = (
                        event.kind != "backward_weight" and 0 <= event.dependency.stage < config.ranks * config.chunks
                    )
                    assert not has_input or event in posted[rank]
                    before = {"backward": "forward", "backward_weight": "backward"}.get(event.kind)
                    assert not before or event._replace(kind=before) in done
                    done.add(event)
                if queue:
                    moved = bool(queue.pop(0))
            assert moved, config
        assert len(done) == config.ranks * config.chunks * config.batches * (1 + config.backward + config.defer_weights)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_bubbles_and_the_activations_are_the_documented_ones(ranks):
    def idle(chunks, defer):
        spans = simulate(ScheduleConfig(ranks, chunks, 4 * ranks, True, defer))
        return (max(span.stop for span in spans.values()) - 3 * chunks * 4 * ranks) / (3 * chunks)  # in micro-batches

    assert idle(1, False) == ranks - 1
    assert idle(2, False) == (ranks - 1) / 2
    assert idle(1, True) == (ranks - 1) / 3
    for chunks, defer, rank in itertools.product((1, 2), (False, True), range(ranks)):
        order = [
            e
            for e in rank_schedule(ScheduleConfig(ranks, chunks, 4 * ranks, True, defer), rank)
            if isinstance(e, Action)
        ]
        held = itertools.accumulate(
            {"forward": 1, "backward_weight" if defer else "backward": -1}.get(w.kind, 0) for w in order
        )
        assert max(held) <= in_flight(ranks, chunks)


def test_stages_are_as_even_as_any_cut_makes_them():
    draw = random.Random(0)
    for _ in range(200):
        costs, head = [draw.randint(1, 9) for _ in range(draw.randint(1, 9))], draw.randint(0, 20)
        stages = draw.randint(1, len(costs))

        def costliest(spans, costs=costs, head=head):
            return max(sum(costs[i] for i in span) + head * (span.stop == len(costs)) for span in spans)

        cuts = itertools.combinations(range(1, len(costs)), stages - 1)
        best = min(costliest([range(a, b) for a, b in itertools.pairwise([0, *cut, len(costs)])]) for cut in cuts)
        spans = balance(costs, head, stages)
        assert ([i for span in spans for i in span], len(spans), all(spans)) == (list(range(len(costs))), stages, True)
        assert costliest(spans) == best


def test_zigzag_gives_each_rank_the_same_tokens_and_work():
    draw = random.Random(0)
    for _ in range(200):
        ranks, lengths = draw.randint(2, 8), [draw.randint(1, 300) for _ in range(draw.randint(1, 6))]
        lengths.append(ranks - sum(lengths) % ranks)
        places = zigzag(tuple(lengths), ranks)
        assert sorted(places.flatten()) == list(range(sum(lengths)))
        assert (np.diff(places) > 0).all()
        work = np.concatenate([np.arange(length) for length in lengths])[places].sum(axis=1)
        assert work.max() - work.min() <= 2 * sum(lengths)  # a rank has at most two of a document's leftovers


def test_documents_are_balanced_by_their_cost():
    def pairs(pair_cost):
        rows = [[SimpleNamespace(length=length)] for length in (4000, 4000, *[1000] * 8, *[100] * 80)]
        by_rank = building.split(rows, 3, 16384, "packed", pair_cost=pair_cost)
        costs = [sum(d.length * (1 + d.length / 2000) for each in batches for d in each) for batches in by_rank]
        return max(costs) / min(costs)

    assert pairs(1 / 1000) < 1.01
    assert pairs(0) > 1.3


@pytest.mark.parametrize("form", ["packed", "padded", "single"])
def test_a_pipeline_gets_a_multiple_of_its_ranks_in_micro_batches(form):
    draw = random.Random(0)
    for _ in range(100):
        rows = [[SimpleNamespace(length=draw.randint(2, 32)) for _ in range(2)] for _ in range(draw.randint(1, 20))]
        multiple = draw.randint(1, 4)
        by_rank = building.split(rows, draw.randint(1, 4), 64, form, multiple, pair_cost=draw.random())
        assert {len(batches) % multiple for batches in by_rank} == {0}
        assert sorted(id(d) for batches in by_rank for each in batches for d in each) == sorted(
            id(d) for r in rows for d in r
        )
        assert max(sum(d.length for d in each) for batches in by_rank for each in batches) <= 64
