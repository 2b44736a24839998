import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jobs
import plain

TRAIN = plain.documents([41, 3, 17, 48], seed=1)
HELD_OUT = plain.documents([33, 2, 48, 11, 20], seed=2)


def expected(folder, documents):
    with torch.no_grad():
        loss, accuracy = plain.loss_of(plain.load(folder), documents)
    targets = sum(weight > 0 for document in documents for weight in document["weights"])
    return {"loss": loss.item(), "perplexity": math.exp(loss), "accuracy": accuracy, "target_tokens": targets}


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_each_row_counts_once(setup, write, family, ranks):
    settings = {"layout__micro_batch_tokens": 48, "objective__average": "document"}
    config = setup(TRAIN, family, data__eval=write("held.jsonl", HELD_OUT), **settings)
    (record,) = jobs.evaluate(config, ranks)
    figures = expected(config["model"]["name"], HELD_OUT)
    assert [record.pop(key) for key in ("kind", "step", "set")] == ["eval", 0, "eval"]
    alone = [expected(config["model"]["name"], [document])["loss"] for document in HELD_OUT]
    figures["loss_per_document"] = sum(alone) / len(alone)
    assert record == pytest.approx(figures, rel=2e-5)


def test_max_rows_takes_the_same_rows_on_any_layout(setup, write):
    documents = plain.documents([12] * 150, masked=False)
    config = setup(TRAIN, data__eval=write("held.jsonl", documents), eval__max_rows=70)
    (one,), (two,) = jobs.evaluate(config), jobs.evaluate(config, 2)
    assert one["target_tokens"] == two["target_tokens"] == 70 * 11
    assert two["loss"] == pytest.approx(one["loss"], rel=2e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sets_are_evaluated_when_due_and_training_does_not_notice(setup, write, ranks):
    sets = [write("a.jsonl", HELD_OUT[:2]), {"path": write("b.jsonl", HELD_OUT[2:]), "name": "long"}]
    common = {"train__length": 5, "train__batch_size": 2}
    config = setup(TRAIN, data__eval=sets, data__test=write("t.jsonl", HELD_OUT), eval__every="1 epoch", **common)
    without = setup(TRAIN, output="without", **common)
    jobs.fit(config, ranks)
    jobs.fit(without, ranks)
    jobs.assert_identical(jobs.stored(config), jobs.stored(without))

    records = jobs.records(config, "eval")
    due = [(step, name) for step in (2, 4, 5) for name in ("a", "long")]
    assert [(record["step"], record["set"]) for record in records] == [*due, (5, "test")]
    assert records[-1]["loss"] == pytest.approx(expected(f"{config['output']}/model", HELD_OUT)["loss"], rel=2e-5)
    assert [r["loss"] for r in jobs.evaluate(config)] == pytest.approx([r["loss"] for r in records[-3:-1]], rel=2e-5)


def test_tensorboard_is_written_at_log_every_and_mfu_follows_its_formula(setup):
    log = {"log__to": ["tensorboard"], "log__every": 2, "log__peak_tflops": 0.01}
    config = setup(TRAIN, train__length=5, data__test=0.25, **log)
    jobs.fit(config)
    events = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    losses = jobs.column(config, "loss")
    assert {e.step: e.value for e in events.Scalars("train/loss")} == pytest.approx(
        {s: losses[s - 1] for s in (1, 2, 4, 5)}
    )
    assert [event.step for event in events.Scalars("eval/test/loss")] == [5]

    record = jobs.records(config)[0]
    lengths = [41, 3, 17, 48]
    lengths.remove(sum(lengths) - record["tokens"])
    select_block_tokens = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48)
    flops = 6 * select_block_tokens * record["tokens"] + 6 * 32 * 101 * record["target_tokens"]
    flops += 12 * 2 * 32 * sum(n * (n + 1) / 2 for n in lengths)
    assert record["mfu"] == pytest.approx(flops / (record["tokens"] / record["tokens_per_s"]) / 0.01e12)
