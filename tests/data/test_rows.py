"""Seeded property tests of the index arithmetic: selection, packing, order, micro-batches and durations."""

import math
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from samestep import InputError
from samestep.config import Duration, load_config
from samestep.config.schema import Schedule
from samestep.data import rows as rows_module
from samestep.data import selection
from samestep.data.cached_dataset import CachedDataset
from samestep.data.encoder import Encoder
from samestep.data.locations import File
from samestep.data.permutation import permute
from samestep.data.readers.base import Reading
from samestep.data.rows import RowRules, Rows
from samestep.data.sampler import Sampler, Stage
from samestep.data.sources import IndexedSource
from samestep.data.token_dataset import Document
from samestep.modalities.datasets import Datasets
from samestep.schedule import EpochInfo, Timeline, learning_rate
from samestep.types import Progress

import building


@pytest.fixture
def dataset_of(write):
    """Every token is its own position in the dataset, which exposes a lost or repeated one."""

    def dataset_of(lengths, weights=None):
        ends = np.cumsum(lengths).tolist()
        records = [{"input_ids": list(range(end - n, end))} for end, n in zip(ends, lengths, strict=True)]
        if weights is not None:
            records = [record | {"weights": [weights[i] for i in record["input_ids"]]} for record in records]
        return CachedDataset([File(write("ids.jsonl", records))], Reading(), Encoder(None))

    return dataset_of


@pytest.mark.parametrize("packing", ["concat", "whole", "none"])
@pytest.mark.parametrize("overlong", ["cut", "split", "drop"])
def test_rows_hold_each_kept_token_once(dataset_of, monkeypatch, packing, overlong):
    monkeypatch.setattr(selection, "_SCAN_TOKENS", 37)
    monkeypatch.setattr(rows_module, "_BATCH_RECORDS", 7)
    draw = random.Random(f"{packing}{overlong}")
    for trial in range(15):
        lengths, seq_len = [draw.randrange(30) for _ in range(draw.randint(1, 25))], draw.randint(2, 20)
        weights = [int(trial % 2 == 0 or draw.random() < 0.3) for _ in range(sum(lengths))]
        rows = Rows(dataset_of(lengths, weights if trial % 2 else None), RowRules(seq_len, packing, overlong))

        expected, dropped = [], 0
        for end, length in zip(np.cumsum(lengths).tolist(), lengths, strict=True):
            pieces = [range(end - length, end)]
            if packing != "concat" and length > seq_len:
                split = [pieces[0][at : at + seq_len] for at in range(0, length, seq_len)]
                pieces = {"cut": split[:1], "split": split, "drop": []}[overlong]
            pieces = [piece for piece in pieces if any(weights[i] for i in piece[1:])]
            expected, dropped = expected + pieces, dropped + (not pieces)
        assert [range(at, at + n) for at, n, *_ in rows.examples()] == expected
        assert rows.counts.target_tokens == sum(weights[i] for piece in expected for i in piece[1:])
        assert (rows.counts.dropped, rows.counts.tokens + rows.counts.lost_tokens) == (dropped, sum(lengths))

        content = [[range(at, at + n) for at, n, *_ in rows.documents(row)] for row in range(len(rows))]
        sizes = [sum(map(len, row)) for row in content]
        assert sorted(i for row in content for piece in row for i in piece) == [i for piece in expected for i in piece]
        assert sizes == rows.lengths(np.arange(len(rows))).tolist()
        assert max(sizes, default=0) == rows.longest_row <= seq_len
        if packing == "concat":
            assert set(sizes[:-1]) <= {seq_len}
            assert all(any(p[0] in e and p[-1] in e for e in expected) for row in content for p in row)
        else:
            assert Counter(piece for row in content for piece in row) == Counter(expected)
            assert packing == "whole" or all(len(row) == 1 for row in content)


def test_best_fit_packing_wastes_little(dataset_of):
    lengths = np.random.default_rng(0).lognormal(3.5, 1.1, 2000).astype(int).clip(2, 256).tolist()
    assert len(Rows(dataset_of(lengths), RowRules(256, "whole"))) <= 1.01 * sum(lengths) / 256 + 1


def test_long_records_are_reported_or_refused(write, caplog):
    records = [{"input_ids": [1] * 6, "labels": [-100] * n + [1] * (6 - n)} for n in (1, 5)]

    def prepare(records, **data):
        return (
            Datasets(load_config({"data": {"train": write("a.jsonl", records), "seq_len": 4, **data}}))
            .train.sources[0]
            .rows
        )

    assert (prepare(records).counts.cut, prepare(records).counts.dropped) == (1, 1)
    assert "1 cut, being longer than data.seq_len = 4; 1 dropped, being longer" in caplog.text
    assert "8 tokens (66.7%) are left out" in caplog.text
    with pytest.raises(InputError, match=r"has a target left within data\.seq_len = 4"):
        prepare(records[1:])
    with pytest.raises(InputError, match=r"line 1: 6 tokens are more than data\.seq_len"):
        prepare(records, overlong="error")


def test_a_held_out_split_is_seeded_and_keeps_duplicates_together(write):
    path = write("a.jsonl", [{"input_ids": [n % 100, 7]} for n in range(200)])

    def parts(seed):
        inputs = Datasets(load_config({"seed": seed, "data": {"train": path, "eval": 0.1, "test": 0.2}}))
        sets = inputs.train.sources[0].rows, *inputs.eval["eval"], *inputs.test["test"]
        return [Counter(int(rows.dataset.tokens[at]) for at, *_ in rows.examples()) for rows in sets]

    train, held, test = parts(0)
    assert [len(train), len(held), len(test)] == [70, 10, 20]
    assert train + held + test == Counter(list(range(100)) * 2)
    assert held != parts(1)[1]


def test_the_permutation_is_a_bijection_with_an_inverse():
    draw = random.Random(0)
    for size in [1, 2, 3, 4, 16, 17, *(draw.randrange(1, 5000) for _ in range(40))]:
        key, everything = draw.getrandbits(63), np.arange(size)
        shuffled = permute(everything, size, key)
        assert np.array_equal(np.sort(shuffled), everything)
        assert np.array_equal(permute(shuffled, size, key, inverse=True), everything)


def test_a_batch_is_drawn_from_everywhere():
    for key in range(20):
        batch = permute(np.arange(1024) + 1024 * key, 10**6, key)
        assert 0.43 < (batch % 2).mean() < 0.57
        assert np.bincount(batch // 10**5).min() > 60
    firsts = Counter(int(permute(np.array([0]), 5, key)[0]) for key in range(1000))
    assert min(firsts[row] for row in range(5)) > 150


def test_the_order_is_part_of_the_checkpoint_format(dataset_of):
    source = IndexedSource("", dataset_of([2] * 8), RowRules(2, "none"), seed=0, shuffle=True)
    assert [[row[0].start // 2 for row in source.take(8 * epoch, 8, 0)] for epoch in (0, 1)] == [
        [5, 1, 0, 7, 3, 4, 2, 6],
        [2, 1, 7, 4, 0, 5, 6, 3],
    ]


@pytest.mark.parametrize("form", ["packed", "padded", "single"])
def test_micro_batches_have_each_document_once_and_none_overflows(form):
    draw = random.Random(form)
    for _ in range(200):
        rows = [
            [Document(100 * r + d, draw.randint(2, 16), None) for d in range(draw.randint(1, 4))]
            for r in range(draw.randint(1, 20))
        ]
        ranks, capacity = draw.randint(1, 9), draw.randint(64, 200)
        by_rank = building.split(rows, ranks, capacity, form)
        assert len(by_rank) == ranks and len({len(batches) for batches in by_rank}) == 1
        passes = [each for batches in by_rank for each in batches if each]
        assert sorted(d for each in passes for d in each) == [d for row in rows for d in row]
        for lengths in ([document.length for document in each] for each in passes):
            assert (sum(lengths) if form == "packed" else len(lengths) * max(lengths)) <= capacity
            assert form != "single" or len(lengths) == 1


def test_full_rows_take_no_more_micro_batches_than_they_must():
    draw = random.Random(0)
    cuts = [[0, *sorted(draw.sample(range(2, 510, 2), 4)), 512] for _ in range(16)]
    rows = [[Document(512 * r + a, b - a, None) for a, b in pairwise(c)] for r, c in enumerate(cuts)]
    assert [len(batches) for batches in building.split(rows, 2, 2048, "packed")] == [2, 2]


@pytest.mark.parametrize("packing", ["concat", "none"])
def test_a_duration_ends_at_the_first_step_that_reaches_it(dataset_of, packing):
    draw = random.Random(packing)
    for trial in range(30):
        datasets = [dataset_of([draw.randint(2, 9) for _ in range(draw.randint(1, 20))]) for _ in range(trial % 3 + 1)]
        sources = [IndexedSource("", dataset, RowRules(9, packing), trial, shuffle=True) for dataset in datasets]
        every_row = sorted(
            source.rows.documents(row, at)[0][::3] for at, source in enumerate(sources) for row in range(source.size)
        )
        size = len(every_row)
        amount, unit = draw.choice([(draw.randint(1, 400), "tokens"), (draw.randint(1, 50), "rows"), (2.5, "epochs")])
        plan = Sampler(
            sources, [Stage(list(range(len(sources))), None)], Duration.parse(f"{amount} {unit}"), draw.randint(1, 7)
        )
        timeline, goal = plan.timeline, math.ceil(amount * size) if unit == "epochs" else amount

        progress, seen, epoch_ends = Progress(), [], []
        while (progress.tokens if unit == "tokens" else progress.rows) < goal:
            assert plan.resumed_at(progress).timeline.total_steps == timeline.total_steps
            before, (rows, progress) = progress, plan.step(progress, timeline.next_rows(progress))
            seen += [row[0][::3] for row in rows]  # (start, source)
            epoch_ends += [progress.rows] * timeline.due(Duration.parse("1 epoch"), before, progress)
        assert (progress.step, progress.rows) == (timeline.total_steps, timeline.total_rows)
        assert unit == "tokens" or len(seen) == goal
        assert epoch_ends == list(range(size, len(seen) + 1, size))
        assert all(sorted(seen[end - size : end]) == every_row for end in epoch_ends)


@pytest.mark.parametrize("packing", ["concat", "none"])
def test_dropping_the_last_step_leaves_the_full_steps_as_they_were(dataset_of, packing):
    def walk(sampler, progress):
        while progress.step < sampler.timeline.total_steps:
            rows, progress = sampler.step(progress, sampler.timeline.next_rows(progress))
            yield [[document[:4] for document in row] for row in rows], progress

    draw = random.Random(packing)
    for trial in range(12):
        datasets = [dataset_of([draw.randint(5, 9) for _ in range(draw.randint(8, 20))]) for _ in range(trial % 3 + 1)]
        sources = [IndexedSource("", dataset, RowRules(9, packing), trial, shuffle=True) for dataset in datasets]
        arguments = sources, [Stage(list(range(len(sources))), None)], Duration.parse("3 epochs"), draw.randint(1, 5)
        dropping = Sampler(*arguments, drop_last=True)
        steps = list(walk(dropping, Progress()))
        full = [rows for rows, _ in walk(Sampler(*arguments), Progress()) if len(rows) == arguments[3]]
        assert [rows for rows, _ in steps] == full
        assert (steps[-1][1].epoch, steps[-1][1].rows) == (3, len(full) * arguments[3])
        at = draw.randrange(len(steps))
        assert list(walk(dropping.resumed_at(steps[at][1]), steps[at][1])) == steps[at + 1 :]
        assert dropping.until(Duration.parse(f"{steps[at][1].tokens} tokens")).timeline.total_steps == at + 1


@pytest.mark.parametrize(
    ("kind", "decay"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("sqrt", [1, 0.5, 0.292893, 0.133975]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
    ],
)
@pytest.mark.parametrize("warmup", [4, "50%", "8 rows", "0.4 epochs"])
def test_learning_rate_schedules_have_their_known_values(kind, decay, warmup):
    timeline = Timeline(Duration.parse(8), 2, EpochInfo(20, None), Progress())
    rate = learning_rate(2.0, Schedule(kind=kind, warmup=warmup, floor=0.1), timeline)
    assert [rate(step) for step in range(1, 9)] == pytest.approx(
        [0.5, 1, 1.5, 2, *(0.2 + 1.8 * d for d in decay)], rel=1e-5
    )
