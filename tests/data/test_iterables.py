"""An iterable's own state_dict, with which a resumed run does not read it again."""

import logging
import random
from contextlib import suppress

import pytest
import torch

from samestep import Callback, Trainer
from samestep.config import load_config
from samestep.data.items import ItemDataset, ItemSampler
from samestep.types import Progress

import jobs


class Numbers:
    """Ten random numbers in each epoch. Its generator runs on across epochs, so only its state can resume it."""

    def __init__(self, earliest=0):
        self.draw, self.given, self.is_over, self.earliest = random.Random(0), 0, False, earliest

    def __iter__(self):
        for _ in range(10 - self.given % 10 if not self.is_over else 0):
            assert self.given >= self.earliest, "it is read again"
            self.given += 1
            self.is_over = self.given % 10 == 0
            yield self.draw.random()
        self.is_over = False

    def state_dict(self):
        return {"draw": self.draw.getstate(), "given": torch.tensor(self.given), "is_over": self.is_over}

    def load_state_dict(self, state):
        self.draw.setstate(state["draw"])
        self.given, self.is_over = int(state["given"]), state["is_over"]


class Sized(Numbers):
    def __len__(self):
        return 10


def steps_of(dataset, start=None, **train):
    sampler = ItemSampler(load_config({"train": {"length": 9} | train}), ItemDataset("train_data", dataset), Progress())
    return [([row[0].value for row in step.rows], step.progress) for step in sampler.steps(start or Progress())]


@pytest.mark.parametrize(("kind", "drop_last"), [(Numbers, False), (Sized, False), (Sized, True)])
@pytest.mark.parametrize("batch_size", [1, 4, 5])
def test_every_step_is_resumed_from_the_state_without_reading_an_earlier_item(kind, drop_last, batch_size):
    train = {"batch_size": batch_size, "drop_last": drop_last}
    steps, draw = steps_of(kind(), **train), random.Random(0)
    kept = 10 - drop_last * (10 % batch_size)
    expected = [value for at, value in enumerate(draw.random() for _ in range(60)) if at % 10 < kept]
    assert [item for items, _ in steps for item in items] == expected[: steps[-1][1].rows]
    assert all(progress.epoch == progress.rows // kept for _, progress in steps)
    for at, (_, progress) in enumerate(steps):
        resumed = steps_of(kind(earliest=progress.rows), progress, **train)
        assert [(items, now.epoch) for items, now in resumed] == [(items, now.epoch) for items, now in steps[at + 1 :]]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stream_of_datasets_resumes_exactly_although_its_state_lacks_the_shuffle_buffer(shuffled, caplog):
    stream = pytest.importorskip("datasets").Dataset.from_dict({"x": list(range(20))}).to_iterable_dataset(2)
    stream = stream.shuffle(seed=0, buffer_size=5) if shuffled else stream
    steps = steps_of(stream, batch_size=4)
    with caplog.at_level(logging.INFO):
        for at in (1, 4, 6):
            resumed = steps_of(stream, steps[at][1], batch_size=4)
            assert [items for items, _ in resumed] == [items for items, _ in steps[at + 1 :]]
    assert ("because its state_dict leads to another item" in caplog.text) == shuffled
    assert [items for items, _ in steps_of(stream, batch_size=4)] == [items for items, _ in steps]


@pytest.mark.parametrize(("state", "said"), [(lambda: 0, "cannot be saved"), (random.Random(), "cannot be loaded")])
def test_a_state_that_cannot_be_saved_or_safely_loaded_is_named_and_the_items_are_read_again(state, said, caplog):
    class Odd:
        def __iter__(self):
            return iter(range(50))

        def state_dict(self):
            return {"odd": state}

        def load_state_dict(self, saved):
            assert saved["odd"].__class__ is state.__class__

    with caplog.at_level(logging.INFO):
        assert steps_of(Odd(), steps_of(Odd(), batch_size=2)[2][1], batch_size=2)[0][0] == [6, 7]
    assert said in caplog.text


class Dies(Callback):
    def on_step_start(self, state):
        if state.step == 5:
            raise ZeroDivisionError


def loss(model, batch):
    return (model(batch.float()[:, None]) - 1).square().sum(), len(batch)


def train(folder, earliest=0, callbacks=(), **layout):
    torch.manual_seed(0)
    config = {"output": str(folder), "train": {"length": 8, "batch_size": 4}, "checkpoint": {"every": 3}}
    config |= {"layout": {"device": "cpu", **layout}, "log": {"to": []}}
    with suppress(ZeroDivisionError):
        Trainer(config, model=torch.nn.Linear(1, 1), train_data=Numbers(earliest), loss=loss, callbacks=callbacks).fit()
    return jobs.column(config, "loss")


@pytest.mark.usefixtures("no_recovery")
def test_the_state_is_that_of_the_saved_step_although_a_worker_has_read_further(tmp_path):
    assert len(train(tmp_path / "killed", callbacks=[Dies()], loader_workers=1, prefetch_steps=4)) == 5
    resumed, _ = jobs.on_ranks(2, train, tmp_path / "killed", 12)
    assert resumed == pytest.approx(train(tmp_path / "unbroken"), rel=1e-6)


def test_a_map_style_dataset_drops_other_items_in_each_epoch():
    kept, dropped = (steps_of(range(10), batch_size=4, length="3 epochs", drop_last=drop) for drop in (False, True))
    assert [items for items, _ in dropped] == [items for items, _ in kept if len(items) == 4]
    assert [progress.epoch for _, progress in dropped] == [0, 1, 1, 2, 2, 3]
