"""Mixtures, stages and streams."""

import gzip
import json
import logging
import os
import random
from collections import Counter
from fractions import Fraction
from functools import partial
from itertools import pairwise

import pyarrow
import pyarrow.parquet
import pytest
import torch

from samestep import InputError
from samestep.config import load_config
from samestep.data.loader import Feed, Loader
from samestep.data.microbatch import BatchingConfig
from samestep.data.mixture import taken
from samestep.data.steps import training_steps
from samestep.data.tokenizing import RecordTokenizer
from samestep.distributed import World
from samestep.modalities.datasets import Datasets
from samestep.types import Progress

import jobs
import plain


def numbered(first, count, length=3):
    return [{"input_ids": [n] * length} for n in range(first, first + count)]


def plan_of(length="auto", batch=4, **data):
    config = {"data": {"packing": "none", "seq_len": 8, **data}, "train": {"length": length, "batch_size": batch}}
    return Datasets(load_config(config)).train


def walk(plan, progress=None):
    """Each step's tokens, row by row, and the progress after it, as a checkpoint would keep it."""
    progress, timeline, steps = progress or Progress(), plan.timeline, []
    plan.seek(progress)
    while progress.step < timeline.total_steps:
        rows, progress = plan.step(progress, timeline.next_rows(progress))
        tokens = [[token for document in row for token in document.read()[0].tolist()] for row in rows]
        steps.append((tokens, Progress(**json.loads(json.dumps(vars(progress))))))
    return steps


def firsts(steps):
    return [row[0] for rows, _ in steps for row in rows]


def test_weights_hold_in_every_stretch():
    draw = random.Random(0)
    for _ in range(100):
        weights = [Fraction(draw.randint(1, 1000), 7) for _ in range(draw.randint(1, 8))]
        start, length = draw.randrange(10**12), draw.randint(1, 40)
        counts = [taken(weights, start + n) for n in range(length + 1)]
        for before, after in pairwise(counts):
            assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0] * (len(weights) - 1) + [1]
        for weight, first, last in zip(weights, counts[0], counts[-1], strict=True):
            assert abs(last - first - length * weight / sum(weights)) <= (len(weights) - 1).bit_length()


def test_each_source_of_a_mixture_goes_through_its_own_epochs(write):
    train = [
        {"path": write("a.jsonl", numbered(0, 6)), "weight": 0.75},
        {"path": write("b.jsonl", numbered(100, 10)), "weight": 0.25},
    ]
    steps = walk(plan_of(20, train=train))
    assert all([row[0] < 100 for row in rows].count(True) == 3 and len(rows) == 4 for rows, _ in steps)
    a, b = ([n for n in firsts(steps) if (n < 100) == small] for small in (True, False))
    epochs = [a[at : at + 6] for at in range(0, 60, 6)]
    assert all(sorted(epoch) == list(range(6)) for epoch in epochs) and len(set(map(tuple, epochs))) > 7
    assert sorted(b[:10]) == sorted(b[10:]) == list(range(100, 110))


@pytest.mark.parametrize("stream", [False, True])
def test_any_number_of_ranks_gets_each_row_once_an_epoch(write, stream):
    draw = random.Random(0)
    for _ in range(8):
        sizes, ranks, batch = [draw.randint(1, 12) for _ in range(3)], draw.randint(1, 7), draw.randint(1, 9)
        files = [write(f"{n}.jsonl", numbered(100 * n, size)) for n, size in enumerate(sizes)]
        train = [{"path": file, "weight": size} for file, size in zip(files, sizes, strict=True)]
        seen = Counter()
        for rank in range(ranks):
            plan = plan_of(f"{2 * sum(sizes)} rows", batch, train=train, stream=stream, stream_block=5)
            loader = Loader(World(torch.device("cpu"), rank, ranks), BatchingConfig("packed", 8, None, rank, ranks))
            for step in loader.steps(Feed(partial(training_steps, plan, Progress()))):
                seen.update(token for each in step.batches for token in each.target_ids.tolist())
        assert seen == {100 * n + row: 2 * 2 for n, size in enumerate(sizes) for row in range(size)}


@pytest.mark.parametrize(
    ("length", "lengths"),
    [
        ("auto", [2, 3, 1]),
        (6, [2, "36 tokens", None]),
        ("72 tokens", ["33%", "50%", "17%"]),
        ("auto", ["8 rows", "25 tokens", "4 rows"]),
    ],
)
def test_stages_follow_each_other_and_a_source_goes_on_where_it_was(write, length, lengths):
    a, b = write("a.jsonl", numbered(0, 18)), write("b.jsonl", numbered(100, 6))
    mixtures = [a, [{"path": a, "weight": 1}, {"path": b, "weight": 1}], a]
    steps = walk(
        plan_of(length, stages=[{"train": train, "length": n} for train, n in zip(mixtures, lengths, strict=True)])
    )
    assert [sum(row[0] >= 100 for row in rows) for rows, _ in steps] == [0, 0, 2, 2, 2, 0]
    assert [progress.stage for _, progress in steps] == [0, 1, 1, 1, 2, 2]
    assert sorted(firsts(steps)) == [*range(18), *range(100, 106)]


@pytest.mark.parametrize(
    ("length", "lengths", "message"),
    [
        (20, [2, 3], "add up to 5"),
        (2, [2, None], "reach the last stage after 2"),
        ("auto", ["50%", "50%"], "needs a train.length"),
        (9, [None, 2], "length is missing"),
        ("auto", [2, None], "give the last stage a length"),
    ],
)
def test_stages_that_do_not_make_a_run(write, length, lengths, message):
    with pytest.raises(InputError, match=message):
        plan_of(length, stages=[{"train": write("a.jsonl", numbered(0, 9)), "length": n} for n in lengths])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("normalize", ["sum", "count"])
def test_a_mixed_step_is_plain_pytorchs_and_each_source_is_logged(setup, write, ranks, normalize):
    web, chat = plain.documents([41, 3, 17], seed=1), plain.documents([26, 9], seed=2)
    train = [write("web.jsonl", web), {"path": write("x.jsonl", chat), "name": "chat"}]
    config = setup(web + chat, data__train=train, objective__normalize=normalize, **jobs.KEEP_GRADIENTS)
    jobs.fit(config, ranks)
    (record,) = jobs.records(config)

    def mean_weight(documents):
        weights = [weight for document in documents for weight in document["weights"] if weight]
        return sum(weights) / len(weights) if normalize == "count" else 1

    for name, documents in {"/web": web, "/chat": chat, "": web + chat}.items():
        loss, _, gradients = plain.step(config["model"]["name"], documents)
        assert record[f"loss{name}"] == pytest.approx(loss * mean_weight(documents), rel=2e-5)
        assert record[f"tokens{name}"] == sum(len(document["input_ids"]) for document in documents)
    plain.assert_close(jobs.gradients(config), {name: g * mean_weight(web + chat) for name, g in gradients.items()})


@pytest.mark.parametrize(("after", "steps"), [("stage", [7, 9]), ("epoch", [6, 9]), ("file", [2, 5, 6, 8, 9])])
def test_checkpoints_after_stages_files_and_epochs(setup, write, tmp_path, after, steps):
    for name, size in {"first/a": 3, "first/b": 6, "second": 2}.items():
        write(f"{name}.jsonl", numbered(3, size))
    stages = [{"train": tmp_path / "first", "length": 7}, {"train": tmp_path / "second.jsonl", "length": 2}]
    settings = {"data__stages": stages, "data__shuffle": False, "checkpoint__after": after, "checkpoint__keep": None}
    config = setup([], data__train=None, train__batch_size=2, **settings)
    jobs.fit(config)
    saved = [int(name[5:]) for name in sorted(os.listdir(tmp_path / "run" / "checkpoints"))]
    assert saved == steps
    assert jobs.column(config, "stage") == [0] * 7 + [1] * 2


def test_a_changed_recipe_neither_skips_nor_repeats_rows(write):
    a, b, c = (write(f"{n}.jsonl", numbered(n, 60)) for n in (0, 100, 200))

    def changed(first, steps, second):
        before = walk(first)[:steps]
        return before, walk(second.resumed_at(before[-1][1]), before[-1][1])

    def mixed(*weights):
        train = [{"path": path, "weight": weight} for path, weight in zip((a, b, c), weights, strict=False)]
        return plan_of(20, train=train, shuffle=False)

    before, after = changed(mixed(1, 1), 10, mixed(2, 1, 1))
    assert sorted(firsts(before + after)) == [*range(40), *range(100, 130), *range(200, 210)]
    assert changed(mixed(2, 5), 7, mixed(2, 5))[1] == walk(mixed(2, 5))[7:]

    def staged(length, batch, *lengths):
        stages = [{"train": path, "length": n} for path, n in zip((a, b), lengths, strict=True)]
        return plan_of(length, batch, stages=stages, shuffle=False)

    before, after = changed(staged(10, 2, "50%", "50%"), 8, staged(20, 2, "50%", "50%"))
    assert firsts(before + after) == [*range(10), *range(100, 130)]
    before, after = changed(staged("auto", 2, 5, 5), 3, staged("auto", 4, 5, 5))
    assert (len(before + after), firsts(before + after)) == (10, [*range(14), *range(100, 120)])


def stream_files(write, tmp_path, kind):
    """Three files of 40 documents in all, in which every token is another."""
    draw, tokens = random.Random(0), iter(range(1000))
    records = [{"input_ids": [next(tokens) for _ in range(draw.randint(2, 7))]} for _ in range(40)]
    for number, part in enumerate((records[:17], records[17:19], records[19:])):
        lines = "".join(json.dumps(record) + "\n" for record in part)
        cells = "A title\ninput_ids\n" + "".join(f'"{record["input_ids"]}"\n' for record in part)
        contents = {"jsonl": lines, "jsonl.gz": gzip.compress(lines.encode()), "json": json.dumps(part), "csv": cells}
        path = write(f"stream/{number}.{kind}", contents.get(kind, ""))
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), path, row_group_size=5)
    return {"train": tmp_path / "stream", "stream": True, "stream_block": 7}, records


@pytest.mark.parametrize(
    ("kind", "packing"),
    [
        pytest.param(kind, packing, marks=[pytest.mark.slow] * (at % 3 != turn))  # CI has each kind and each packing
        for at, kind in enumerate(["jsonl", "csv", "parquet", "jsonl.gz", "json"])
        for turn, packing in enumerate(["whole", "concat", "none"])
    ],
)
def test_a_shuffled_stream_resumes_at_any_step(write, tmp_path, caplog, kind, packing):
    data, records = stream_files(write, tmp_path, kind)
    steps = walk(plan_of(30, 3, **data, packing=packing))
    seen = [token for rows, _ in steps for row in rows for token in row]
    if packing == "concat":  # all rows are full, and only a lone token at a block's end is lost
        assert len(seen) == 30 * 3 * 8
        assert max(Counter(seen).values()) <= 5
        assert all(Counter(seen)[token] >= 3 for record in records for token in record["input_ids"][:-1])
    else:
        everything = [token for record in records for token in record["input_ids"]]
        first, second = seen[: len(everything)], seen[len(everything) : 2 * len(everything)]
        assert sorted(first) == sorted(second) == everything and everything != first != second

    with caplog.at_level(logging.INFO, "samestep"):
        for at in range(1, 30):
            assert walk(plan_of(30, 3, **data, packing=packing), steps[at - 1][1]) == steps[at:]
    assert ("records are read again" in caplog.text) == (kind in ("jsonl.gz", "json"))


def test_a_stream_that_can_seek_tokenises_nothing_old_again(write, monkeypatch):
    data = {"train": write("a.jsonl", numbered(0, 1000)), "stream": True, "stream_block": 10, "shuffle": False}
    _, progress = walk(plan_of(200, **data))[-1]
    plan, lines, tokenize = plan_of(201, **data), [], RecordTokenizer.__call__
    monkeypatch.setattr(
        RecordTokenizer, "__call__", lambda self, chunk: lines.append(chunk[0][1].line) or tokenize(self, chunk)
    )
    assert firsts(walk(plan, progress)) == [800, 801, 802, 803]
    assert min(lines) == 791


def test_a_streamed_run_goes_on_with_other_processes(setup, write):
    documents = [{"input_ids": d["input_ids"]} for d in plain.documents([41, 3, 17, 48, 2, 26, 9, 30, 12, 21] * 2)]
    settings = {"data__stream": True, "data__stream_block": 6, "data__packing": "auto", "train__length": "900 tokens"}
    unbroken, moved = (
        setup(documents, output=name, train__batch_size=3, optimizer__eps=1e-4, **settings) for name in "ab"
    )
    jobs.fit(unbroken)
    for ranks, stop_at in [(2, 2), (3, 5), (1, None)]:
        jobs.fit(moved, ranks, stop_at=stop_at)
    assert jobs.column(moved, "tokens") == [144] * 7
    assert jobs.column(moved, "loss") == pytest.approx(jobs.column(unbroken, "loss"), rel=2e-5)


@pytest.mark.parametrize(
    ("length", "data", "message"),
    [
        ("auto", {}, "steps, rows or tokens, not epochs"),
        ("9 tokens", {}, "uneven rows"),
        (5, {"eval": 0.1}, "share cannot be taken"),
        (5, {"seq_len": 2, "overlong": "drop"}, "no record of the stream"),
    ],
)
def test_what_a_stream_cannot_do(write, length, data, message):
    with pytest.raises(InputError, match=message):
        walk(plan_of(length, train=write("a.jsonl", numbered(0, 9)), stream=True, **data))
