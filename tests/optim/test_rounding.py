"""Weights that are kept in bf16 alone."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from samestep import InputError
from samestep.config import schema
from samestep.distributed import fill
from samestep.optim import rounding
from samestep.optim.optimizer import Optimizer, Roles
from samestep.optim.scaler import LossScaler

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 26, 9])
BF16 = {"train__precision": "bf16", "train__weight_dtype": "bf16"}
SHAPES = {"matrix": (33, 300), "stack": (3, 5, 7), "vector": (9,)}


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}


def optimizer_of(weights, seed, **settings):
    settings, scaler = schema.Optimizer(clip=None, **settings), LossScaler(torch.device("cpu"), False)
    return Optimizer(weights, settings, scaler, True, roles=Roles(["matrix", "stack"]), rounding_seed=seed)


def step(optimizer, weights, gradients, lr, number):
    for name, weight in weights.items():
        weight.grad_dtype = torch.float32
        weight.grad = torch.empty_like(weight, dtype=torch.float32)
        fill(weight.grad, gradients[name].float())
    optimizer.step(lr, number=number)


def trained(kind, seed=0, steps=(1,), dtype=torch.bfloat16, place=lambda tensor: tensor, factor=1.0):
    weights = {name: nn.Parameter(place(tensor.to(dtype))) for name, tensor in random_tensors(0).items()}
    optimizer = optimizer_of(weights, seed if dtype == torch.bfloat16 else None, kind=kind)
    for number in steps:
        step(optimizer, weights, {name: factor * tensor for name, tensor in random_tensors(1).items()}, 0.01, number)
    return {name: weight.detach() for name, weight in weights.items()}


def assert_is_a_neighbor(rounded, exact):
    """Each element is one of the two bf16 values around the exact one."""
    towards_zero = exact.view(torch.int32) >> 16
    assert set((rounded.view(torch.int16) - towards_zero).unique().tolist()) <= {0, 1}


@pytest.mark.parametrize("kind", ["adamw", "sgd", "adafactor", "muon", "adamw8bit"])
def test_each_optimizer_takes_its_fp32_step_and_rounds_it(kind, monkeypatch):
    monkeypatch.setattr(rounding, "_BUCKET_NUMEL", 200)
    exact, rounded = trained(kind, dtype=torch.float32), trained(kind)
    for name in SHAPES:
        assert_is_a_neighbor(rounded[name], exact[name])
    jobs.assert_identical(trained(kind, factor=math.nan), random_tensors(0))  # a skipped step


def test_updates_far_below_the_spacing_of_bf16_add_up_without_bias():
    weights = {"matrix": nn.Parameter(torch.full((200, 200), 1.5, dtype=torch.bfloat16))}
    optimizer, spacing, steps, chance = optimizer_of(weights, 0, kind="sgd", weight_decay=0), 2**-7, 100, 0.1
    for number in range(steps):
        step(optimizer, weights, {"matrix": torch.ones(200, 200)}, chance * spacing, number)
    moves = (1.5 - weights["matrix"].detach().float()) / spacing
    variance = steps * chance * (1 - chance)  # of a binomial distribution
    assert moves.mean() == pytest.approx(steps * chance, abs=4 * math.sqrt(variance / moves.numel()))
    assert moves.var() == pytest.approx(variance, rel=0.1)
    for dim in (0, 1):  # the elements of a row or a column do not move together
        assert moves.mean(dim).var() == pytest.approx(variance / 200, rel=0.4)


def _sharded_along_each_dimension():
    mesh, results = init_device_mesh("cpu", (2,)), []
    for dim in (0, -1):
        weights = trained("adamw", steps=(1, 2), place=lambda t, d=dim: distribute_tensor(t, mesh, [Shard(d % t.ndim)]))
        results.append({name: weight.full_tensor() for name, weight in weights.items()})
    return results


def test_rounding_depends_on_the_seed_and_the_step_and_not_on_the_sharding():
    for sharded in jobs.on_ranks(2, _sharded_along_each_dimension)[0]:
        jobs.assert_identical(sharded, trained("adamw", steps=(1, 2)))
    for other in (trained("adamw", seed=1), trained("adamw", steps=(2,))):
        assert (other["matrix"] != trained("adamw")["matrix"]).float().mean() > 0.1


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 1, {}),
        ("llama", 2, {"shard": 2, "reshard": False}),
        jobs.slow("llama", 2, {"shard": 2, "reshard": True}),
        jobs.slow("llama", 2, {"replicate": 2}),
        jobs.slow("llama", 1, {"offload": True}),
        jobs.slow("deep", 4, {"tensor": 2, "pipeline": 2}),
        jobs.slow("mixtral", 2, {"expert": 2}),
    ],
)
def test_a_step_has_the_gradients_of_fp32_masters_and_rounds_the_update_of_plain_sgd(setup, family, ranks, layout):
    settings = jobs.KEEP_GRADIENTS | BF16 | {"layout__micro_batch_tokens": 48, "optimizer__lr": 0.125}
    config = setup(DOCUMENTS, family, **settings)
    masters = setup(DOCUMENTS, family, "masters", **settings | {"train__weight_dtype": "fp32"})
    for run in (config, masters):
        run["layout"] |= layout
        jobs.fit(run, ranks)
    gradients, weights = jobs.gradients(config), jobs.stored(config, "model/")
    jobs.assert_identical(gradients, jobs.gradients(masters))
    for name, start in plain.load(config["model"]["name"]).named_parameters():
        assert (weights[name].dtype, gradients[name].dtype) == (torch.bfloat16, torch.float32)
        assert_is_a_neighbor(weights[name], start.detach().bfloat16().float() - 0.125 * gradients[name])


def test_a_resume_is_exact_also_on_other_processes(setup):
    """With one row a step, two processes add only zeros to one's gradients, so every bit has to agree."""
    settings = BF16 | {"train__length": 4, "train__batch_size": 1, "optimizer__clip": None, "optimizer__kind": "sgd"}
    settings |= {
        "optimizer__momentum": 0.5,
        "optimizer__lr": 0.125,
        "schedule__kind": "constant",
        "optimizer__weight_decay": 0,
    }
    whole, moved = (setup(DOCUMENTS, output=name, **settings) for name in ("whole", "moved"))
    jobs.fit(whole)
    jobs.fit(moved, stop_at=1)
    jobs.fit(moved, 2, stop_at=3)
    jobs.fit(moved)
    jobs.assert_identical(jobs.stored(moved), jobs.stored(whole))


def test_another_precision_is_refused(setup):
    with pytest.raises(InputError, match=r"train\.weight_dtype = bf16 needs train\.precision=bf16"):
        jobs.fit(setup(DOCUMENTS, train__weight_dtype="bf16"))


@pytest.mark.slow
def test_the_loss_follows_fp32_masters_where_rounding_to_nearest_does_not(tmp_path, monkeypatch):
    """The demo's model learns the example chats, at a learning rate that is small for bf16. `-s` prints the losses."""
    examples = Path(__file__).parents[2] / "examples"

    def losses(name, weight_dtype):
        config = {
            "output": str(tmp_path / name),
            "model": {"name": str(examples / "demo" / "model"), "init": "random", "tokenizer": "bytes"},
            "data": {"train": str(examples / "chats.jsonl"), "seq_len": 256},
            "train": {"length": 200, "batch_size": 1, "precision": "bf16", "weight_dtype": weight_dtype},
            "optimizer": {"lr": 2e-5},
            "schedule": {"kind": "constant"},
            "layout": {"device": "cpu"},
            "log": {"to": []},
        }
        config["model"]["chat_template"] = "chatml"
        jobs.fit(config)
        means = torch.tensor(jobs.column(config, "loss")).view(4, -1).mean(dim=1)
        print(f"\n{name}: mean losses of each 50 steps", *(f"{mean:.4f}" for mean in means))
        return means

    masters, stochastic = losses("masters", "fp32"), losses("stochastic", "bf16")
    monkeypatch.setattr(rounding, "_noise", lambda *_: 1 << 15)  # half of the spacing, which rounds to nearest
    nearest = losses("nearest", "bf16")
    assert (stochastic - masters).abs().max() < 0.02
    assert nearest[-1] - masters[-1] > 0.2
