"""A user's module with `layout.blocks`: sharded, checkpointed and compiled, against a plain PyTorch loop."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from samestep import Callback, InputError, Trainer
from samestep.models.patterns import matching_blocks

import jobs
import plain


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(2, 2)
        self.register_buffer("offset", torch.randn(5))

    def forward(self, hidden, *, rare):
        Block.calls += 1
        hidden = (self.common(hidden) + self.offset).tanh()
        return hidden + self.rare(hidden) * rare[:, None] if rare.any() else hidden


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.layers = nn.Linear(4, 5), nn.ModuleList([Block(), Block()])
        self.rare, self.head, self.gain = nn.Linear(5, 5), nn.Linear(5, 1), nn.Parameter(torch.tensor(1.5))

    def forward(self, x, rare):
        hidden = self.first(x)
        for layer in self.layers:
            hidden = layer(hidden, rare=rare)
        hidden = hidden + self.rare(hidden) * rare[:, None] if rare.any() else hidden
        return self.head(hidden)[:, 0] * self.gain


def items():
    """In steps of 3 rows, the last leaves a rank without any. Some micro-batches have a count of 0."""
    values = torch.randn(7, 5, generator=torch.Generator().manual_seed(7))
    return [{"in": (row[:4], at == 0), "y": row[4], "scored": at % 3 != 1} for at, row in enumerate(values)]


def squared(model, batch):
    return ((model(*batch["in"]) - batch["y"]).square() * batch["scored"]).sum(), batch["scored"].sum()


def settings(folder, **layout):
    return {
        "output": str(folder),
        "train": {"batch_size": 3, "length": "2 epochs"},
        "optimizer": {"kind": "sgd", "lr": 0.05, "momentum": 0.5, "weight_decay": 0, "clip": None},
        "data": {"shuffle": False},
        "schedule": {"kind": "constant"},
        "layout": {"device": "cpu", "blocks": "layers"} | layout,
        "log": {"to": []},
    }


def reference():
    """The model after the run, and each step's gradients."""
    model, gradients = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for first in (0, 3, 6) * 2:
        total, count = squared(model, torch.utils.data.default_collate(items()[first : first + 3]))
        (total / count).backward()
        gradients.append({name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None})
        optimizer.step()
        optimizer.zero_grad()
    return model, gradients


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_before_update(self, state, gradients):
        self.steps.append({n: (g.full_tensor() if isinstance(g, DTensor) else g).clone() for n, g in gradients.items()})


def train(config, stop_at=None, **parts):
    """Only rank 0 starts with the reference's weights."""
    model, seen = Net(torch.distributed.get_rank() if torch.distributed.is_initialized() else 0), Gradients()
    weights, attributes, stored_elements = list(model.parameters()), copy.copy(vars(model.layers[0])), set()

    def loss(trained, batch):
        weight = trained.layers[1].common.weight
        stored_elements.add(weight.to_local().numel() if isinstance(weight, DTensor) else weight.numel())
        return squared(trained, batch)

    Block.calls = 0
    Trainer(config, model=model, train_data=items(), eval_data=items(), loss=loss, callbacks=[seen], **parts).fit(
        stop_at=stop_at
    )
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert type(model.layers[0]) is Block and vars(model.layers[0]).keys() == attributes.keys()
    return model.state_dict(), seen.steps, max(stored_elements), Block.calls


def scored(batch):
    return batch["scored"].sum()


def train_counting_first(config):
    return train(config, count=scored)


@pytest.mark.parametrize(
    ("ranks", "layout", "function"),
    [
        (1, {"recompute": "full"}, train),
        (2, {"recompute": "selective", "micro_batch_rows": 1}, train),
        (2, {"reshard": False, "micro_batch_rows": 1}, train_counting_first),
        jobs.slow(2, {"compile": True}, train),
    ],
)
def test_every_gradient_is_that_of_plain_pytorch_and_the_module_stays_plain(tmp_path, ranks, layout, function):
    config, (model, gradients) = settings(tmp_path, **layout), reference()
    for weights, steps, stored_elements, calls in jobs.on_ranks(ranks, function, config):
        plain.assert_close(weights, model.state_dict())
        for found, expected in zip(steps, gradients, strict=True):
            assert found.keys() == expected.keys()
            plain.assert_close(found, expected)
        if layout.get("reshard", True):
            assert (stored_elements < 25) == (ranks > 1)
        if ranks == 1:  # each block runs twice in a step, and once for each part of the evaluation
            assert calls == 2 * (2 * 6 + 3)
    total, count = squared(model, torch.utils.data.default_collate(items()))
    assert jobs.column(config, "loss", "eval") == pytest.approx([(total / count).item()], rel=1e-5)


def test_a_sharded_module_resumes_exactly_and_also_without_its_blocks(tmp_path):
    full, resumed, moved = (settings(tmp_path / name) for name in ("full", "resumed", "moved"))
    jobs.on_ranks(2, train, full)
    for config in (resumed, moved):
        jobs.on_ranks(2, train, config, 2)
    jobs.on_ranks(2, train, resumed)
    jobs.assert_identical(jobs.stored(resumed), jobs.stored(full))
    plain.assert_close(train(settings(tmp_path / "moved", blocks=[]))[0], reference()[0].state_dict())


def refusal(config, kind):
    model = Net()

    def loss(given, batch):
        if kind == "closure":
            return squared(given, batch)[0] + model.head.weight.sum(), 1
        return given.layers[torch.distributed.get_rank()](torch.ones(1, 5), rare=torch.ones(1)).sum(), 1

    with pytest.raises(InputError) as caught:
        Trainer(config, model=model, train_data=items(), loss=loss).fit()
    return str(caught.value)


@pytest.mark.parametrize(("kind", "message"), [("closure", "use the model that loss"), ("branch", "different blocks")])
def test_a_loss_that_fsdp_would_get_wrong_stops_every_rank(tmp_path, kind, message):
    assert all(message in text for text in jobs.on_ranks(2, refusal, settings(tmp_path), kind))


def test_blocks_are_named_by_glob_by_class_or_by_their_list(tmp_path, setup):
    model = Net()
    for patterns in (["layers"], ["layers.*"], ["Block"], ["layers.0", "layers.1", "*.common"]):
        assert matching_blocks(model, patterns) == list(model.layers)
    with pytest.raises(InputError, match="matches no submodule; did you mean layers"):
        train(settings(tmp_path, blocks="leyers"))
    with pytest.raises(InputError, match=r"layout\.blocks does not apply with a language model"):
        jobs.fit(setup([{"text": "a b"}], layout__blocks="layers"))
