"""An objective from outside the package, with an option of its own, against plain PyTorch."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import samestep
from samestep import InputError, Trainer
from samestep.config import load_config
from samestep.config.registry import REGISTERED
from samestep.types import Needs

import jobs
import plain
from layouts import configure, named, processes

PLUGIN = Path(__file__).parents[2] / "examples" / "hinge_loss.py"
_DOCUMENTS = [document["input_ids"] for document in plain.documents([9, 14, 5, 20, 11, 7, 16, 4, 12, 18, 6, 10])]
PAIRS = [
    {"prompt": a[:3], "chosen": a[3:], "rejected": b} for a, b in zip(_DOCUMENTS[::2], _DOCUMENTS[1::2], strict=True)
]


@pytest.fixture(autouse=True)
def hinge(monkeypatch):
    monkeypatch.setitem(REGISTERED, "objective", {})
    return runpy.run_path(str(PLUGIN))["Hinge"]


def plain_gaps(model):
    def mean_logprob(record, side):
        ids, start = torch.tensor(record["prompt"] + record[side]), len(record["prompt"])
        return -F.cross_entropy(model(input_ids=ids[None]).logits[0, start - 1 : -1], ids[start:])

    return torch.stack([mean_logprob(pair, "chosen") - mean_logprob(pair, "rejected") for pair in PAIRS])


def test_the_example_is_short():
    assert len(PLUGIN.read_text().splitlines()) < 40


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tensor": 2, "pipeline": 2},
        jobs.slow({"tensor": 2, "sequence_parallel": False}),
        jobs.slow({"pipeline": 2, "pipeline_schedule": "zero_bubble"}),
        jobs.slow({"context": 2, "shard": 2, "reshard": True}),
        jobs.slow({"compile": True}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs(setup, model_of, layout):
    model = plain.load(model_of("llama"))
    gaps = plain_gaps(model)
    margin = gaps.sort().values[2:4].mean().item()  # half of the pairs are past it, and have no gradient
    loss = (margin - gaps).clamp(min=0).mean()
    loss.backward()
    config = configure(setup, "llama", layout, PAIRS, objective__kind="hinge", objective__margin=margin)
    jobs.fit(config | {"plugins": [str(PLUGIN)]}, processes(layout))
    plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})
    (record,) = jobs.records(config)
    assert record["loss"] == pytest.approx(loss.item(), rel=2e-5)
    assert record["pair_accuracy"] == pytest.approx((gaps > 0).float().mean().item())


def test_an_option_is_checked_and_belongs_to_the_recipe(setup):
    assert load_config({"objective": {"kind": "hinge"}}).objective.options == {"margin": 1.0}
    for objective, message in [
        ({"kind": "hinge", "margin": "wide"}, "objective.margin = 'wide': should be a number"),
        ({"kind": "hinge", "magrin": 2}, "objective.magrin = 2: unknown key; did you mean objective.margin"),
        ({"kind": "hinge", "width": 2}, "unknown key; the keys here are kind, margin"),
        ({"kind": "hinge", "beta": 0.3}, "beta is for the kind"),
        ({"width": 2}, "objective.width = 2: unknown key"),
    ]:
        with pytest.raises(InputError, match=message):
            load_config({"objective": objective})
    config = setup(PAIRS, objective__kind="hinge", train__length=2)
    jobs.fit(config, stop_at=1)
    with pytest.raises(InputError, match=r"objective.margin: 1.0 -> 2.0"):
        jobs.fit(config | {"objective": {"kind": "hinge", "margin": 2}})


def test_an_option_may_have_the_name_of_a_built_in_objectives_key(hinge):
    samestep.register.objective("scaled", lambda beta: hinge(beta), options={"beta": 2.0})
    assert load_config({"objective": {"kind": "scaled"}}).objective.options == {"beta": 2.0}
    assert load_config({"objective": {"kind": "scaled", "beta": 0.1}}).objective.options == {"beta": 0.1}


def test_needs_that_cannot_be_seen_before_the_data_is_read_are_refused(setup, hinge):
    samestep.register.objective("hidden", lambda: hinge(1.0))
    with pytest.raises(InputError, match="register its class"):
        jobs.fit(setup(plain.documents([5]), objective__kind="hidden"))


def test_a_plugin_gets_the_references_log_probabilities_and_verify_covers_it(setup, hinge):
    class Relative(hinge):
        needs = Needs(pairs=True, reference=True, dropout=False)

        def __call__(self, batch, head):
            ratios = batch.sum_per_document(head.logprobs()) - batch.per_document["reference"]
            return (ratios[0::2] - ratios[1::2] - self.margin).square().sum().float(), {}

    samestep.register.objective("relative", Relative, options={"margin": 0.5})
    verdict = Trainer(setup(PAIRS, objective__kind="relative", layout__micro_batch_tokens=64)).verify()
    assert verdict.agrees
    (first, _), (second, _) = verdict.losses
    assert first == pytest.approx(0.25, abs=1e-4) and second != pytest.approx(first, rel=1e-3)


def test_a_count_may_be_a_number_and_a_metric_must_be_a_pair(setup, hinge):
    class Plain(hinge):
        def count(self, batch):
            return batch.documents // 2

        def __call__(self, batch, head):
            loss = head.logprobs().square().sum()
            return loss, {"size": loss.detach()} if self.margin else {}

    samestep.register.objective("plain", Plain, options={"margin": 0.0})
    assert Trainer(setup(PAIRS, objective__kind="plain")).verify()
    with pytest.raises(InputError, match="metric size should be a pair"):
        jobs.fit(setup(PAIRS, objective__kind="plain", objective__margin=1))
