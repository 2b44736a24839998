"""Phases, restarts and the batch ramp, against values worked out by hand or by walking the run."""

import logging
import random

import pytest

from samestep import InputError
from samestep.config import Config, Duration, load_config
from samestep.config.load import to_yaml
from samestep.config.recipe import differences, recipe
from samestep.config.schema import Schedule
from samestep.modalities.datasets import Datasets
from samestep.schedule import EpochInfo, Ramp, Timeline, learning_rate
from samestep.types import Progress

TEN_TOKENS_A_ROW = EpochInfo(8, lambda position, tokens: position + -(-tokens // 10))


def rates(ramp=None, **schedule):
    timeline = Timeline(Duration.parse(10), 2, TEN_TOKENS_A_ROW, Progress(), ramp)
    rate = learning_rate(1.0, Schedule(**schedule), timeline)
    return [rate(step) for step in range(1, 11)]


@pytest.mark.parametrize("decay", [4, "40%", "8 rows", "80 tokens", "65 tokens", "1 epoch"])
def test_warm_up_stable_and_decay(decay):
    expected = [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    assert rates(kind="linear", warmup=2, decay=decay, floor=0.2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("decay", "end"), [(4, 8), ("40%", "80%"), ("8 rows", "2 epochs"), ("80 tokens", "160 tokens")]
)
def test_a_decay_that_ends_before_the_run_stays_at_the_floor(decay, end):
    expected = [0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]
    assert rates(kind="linear", warmup=2, decay=decay, decay_end=end, floor=0.2) == pytest.approx(expected)


def test_the_decays_end_may_be_anywhere_and_says_when_steps_are_wasted(caplog):
    assert rates(kind="linear", decay_end=20) == pytest.approx([1 - step / 20 for step in range(10)])
    assert rates(kind="linear", restart_every=2, decay_end=4, floor=0.5) == [1, 0.75, 1, 0.75, *[0.5] * 6]
    assert not caplog.text
    assert rates(kind="linear", decay_end=4) == [1, 0.75, 0.5, 0.25, *[0] * 6]
    assert "the steps after 4 learn nothing" in caplog.text
    assert rates(warmup=2, decay_end=2, floor=0.1) == [0.5, 1, *[0.1] * 8]
    assert "schedule.decay_end is not after the warm-up" in caplog.text


@pytest.mark.parametrize(
    ("lengths", "steps", "rows"),
    [(["2 epochs", 10], 8, 16), (["3 epochs", 10], 10, 20), ([5, "9 rows"], 5, 9), (["1 epoch", "55 tokens", 9], 3, 6)],
)
def test_a_run_ends_at_the_first_of_several_lengths(lengths, steps, rows):
    config = load_config({"train": {"length": lengths}})
    timeline = Timeline.of(config.train.length, 2, TEN_TOKENS_A_ROW, Progress(), None)
    assert (timeline.total_steps, timeline.total_rows) == (steps, rows)
    assert Config.model_validate(config.model_dump(mode="json")) == config
    assert differences(recipe(Config()), recipe(config)) == {"train.length": ["auto", lengths]}


@pytest.mark.parametrize("every", [4, "40%", "8 rows", "80 tokens", "1 epoch"])
def test_cosine_restarts(every):
    cycles = [1, 0.75, 0.25], [1, 0.853553, 0.5, 0.146447], [1, 0.5]
    assert rates(warmup=1, restart_every=every) == pytest.approx([1, *(r for c in cycles for r in c)], rel=1e-5)


def test_phases_in_tokens_follow_the_ramp():
    ramp = Ramp(start=1, length=4, in_steps=True)  # the steps end at rows 1, 2, 3, 4, 6, 8, 10, 12, 14, 16
    assert rates(ramp, kind="linear", warmup="40 tokens", decay="40 tokens") == [0.25, 0.5, 0.75, *[1] * 6, 0.5]
    assert rates(ramp, kind="linear", restart_every="40 tokens") == [1, 0.75, 0.5, 0.25, *[1, 0.5] * 3]


@pytest.mark.parametrize("settings", [{"decay": 9}, {"decay": "1k tokens"}, {"restart_every": 10}])
def test_a_phase_that_does_not_fit_is_announced(caplog, settings):
    with caplog.at_level(logging.WARNING):
        assert rates(warmup=2, **settings) == rates(warmup=2)
    assert f"schedule.{next(iter(settings))}" in caplog.text


def plan_of(data, **train):
    return Datasets(load_config({"data": {"packing": "none", "seq_len": 9, **data}, "train": train})).train


def walk(plan):
    """The progress after each step. Wherever a resume lays the plan out again, the run keeps its length."""
    timeline, trail = plan.timeline, [Progress()]
    while trail[-1].step < timeline.total_steps:
        again = plan.resumed_at(trail[-1]).timeline
        assert (again.total_steps, again.total_rows) == (timeline.total_steps, timeline.total_rows)
        assert again.next_rows(trail[-1]) == timeline.next_rows(trail[-1]) > 0
        trail.append(plan.step(trail[-1], timeline.next_rows(trail[-1]))[1])
    assert trail[-1].rows == timeline.total_rows
    return trail


@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        (3, [2, 4, 6, 8, 8, 8]),
        ("50%", [2, 4, 6, 8, 8, 8]),
        ("12 rows", [2, 3, 4, 6, 8, 8]),
        ("60 tokens", [2, 3, 4, 6, 8, 8]),
        ("0.25 epochs", [2, 3, 4, 6, 8, 8]),
    ],
)
def test_the_batch_grows_evenly(write, length, sizes):
    data = {"train": write("a.jsonl", [{"input_ids": [3] * 5}] * 48)}
    trail = walk(plan_of(data, length=6, batch_size=8, batch_ramp={"start": 2, "length": length}))
    assert [after.rows - trail[at].rows for at, after in enumerate(trail[1:])] == sizes


def test_runs_and_stages_end_where_they_should_under_any_ramp(write):
    draw = random.Random(0)
    files = [write(f"{n}.jsonl", [{"input_ids": [3] * draw.randint(2, 9)} for _ in range(n)]) for n in (7, 12, 19)]

    def duration():
        unit, most = draw.choice([("steps", 12), ("rows", 40), ("tokens", 200)])
        return draw.randint(1, most), unit

    def reached(progress, unit):
        return getattr(progress, unit.replace("steps", "step"))

    for trial in range(60):
        size, lengths = draw.randint(2, 9), [duration() for _ in range(trial % 3 + 1)]
        ramp = {"start": draw.randrange(1, size), "length": "{} {}".format(*duration())}
        stages = [{"train": file, "length": f"{n} {unit}"} for file, (n, unit) in zip(files, lengths, strict=False)]
        if len(stages) == 1:
            plan = plan_of({"train": draw.choice(files)}, length=stages[0]["length"], batch_size=size, batch_ramp=ramp)
        else:
            plan = plan_of({"stages": stages}, batch_size=size, batch_ramp=ramp)
        trail = walk(plan)
        for stage, (amount, unit) in enumerate(lengths):
            steps = [at for at, before in enumerate(trail[:-1]) if before.stage == stage]
            began, last_began, ended = (reached(trail[at], unit) for at in (steps[0], steps[-1], steps[-1] + 1))
            assert last_began - began < amount <= ended - began
            assert unit == "tokens" or ended - began == amount


def test_a_share_of_stages_needs_the_runs_length(write):
    stages = [{"train": write("a.jsonl", [{"input_ids": [3, 4]}]), "length": 4}] * 2
    with pytest.raises(InputError, match=r"needs a train\.length"):
        plan_of({"stages": stages}, batch_ramp={"length": "10%"})


def test_a_config_from_before_these_keys_is_the_same_recipe():
    stored = {
        "model": {"name": "a/b", "init": "pretrained", "overrides": {}, "freeze": [], "lora": None},
        "train": {"length": "auto", "batch_size": 16, "precision": "auto", "max_skipped_steps": 20},
        "optimizer": {"kind": "adamw", "lr": "auto", "betas": [0.9, 0.95], "momentum": 0.0, "clip": 1.0},
        "schedule": {"kind": "cosine", "warmup": 0, "floor": 0.0},
    }
    assert differences(recipe(Config.model_validate(stored)), recipe(load_config({"model": {"name": "a/b"}}))) == {}


def test_the_new_sections_survive_being_written(write):
    keys = ["train.batch_ramp.length=1M tokens", "schedule.decay=10%", "optimizer.groups=[{match: head, lr: 1e-3}]"]
    config = load_config(None, [*keys, "model.lora.rank=4"])
    assert load_config(write("saved.yaml", to_yaml(config))) == config == load_config(config)
