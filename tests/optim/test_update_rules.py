"""Muon, Adafactor, 8-bit AdamW, groups, spikes and learning-rate scaling, against torch and torchao."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from samestep import InputError
from samestep.config import load_config, schema
from samestep.distributed import fill
from samestep.optim.optimizer import Optimizer, Roles
from samestep.optim.scaler import LossScaler

import jobs
import plain

CPU = torch.device("cpu")
DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 30, 12])
SHAPES = {"wide": (17, 512), "tall": (300, 15), "thin": (1, 4097), "stack": (3, 5, 300), "vector": (7,)}


def random_tensors(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def optimizer_of(weights, dtype=torch.float32, **settings):
    def norm(gradients):
        return torch.cat([full_tensor(g).double().flatten() for g in gradients.values()]).norm().float()

    roles = Roles(matrices=weights.keys() - {"vector"})
    return Optimizer(weights, schema.Optimizer(**settings), LossScaler(CPU, False), True, norm, roles, dtype)


def full_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weight_changes(
    kind, place=lambda name, tensor: tensor, shapes=SHAPES, dtype=torch.float32, skip_at=None, **settings
):
    """How far three steps move each weight, and the state after them."""
    start = random_tensors(0, shapes)
    weights = {name: nn.Parameter(place(name, tensor.clone())) for name, tensor in start.items()}
    optimizer = optimizer_of(weights, dtype, kind=kind, **settings)
    for step in (1, 2, 3):
        for factor in [math.nan, 1.0] if step == skip_at else [1.0]:
            for name, gradient in random_tensors(step, shapes).items():
                weights[name].grad = torch.empty_like(weights[name])
                fill(weights[name].grad, gradient * factor)
            optimizer.step(0.1)
    state = {name: full_tensor(tensor) for name, tensor in optimizer.tensors().items()}
    return {name: full_tensor(weights[name]) - start[name] for name in start}, state


def reference_changes(make, shapes):
    start = random_tensors(0, shapes)
    weights = {name: nn.Parameter(tensor.clone()) for name, tensor in start.items()}
    optimizers = [make(weight, weight_decay=0.1 * (weight.ndim > 1)) for weight in weights.values()]
    for step in (1, 2, 3):
        for name, gradient in random_tensors(step, shapes).items():
            weights[name].grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    return {name: weights[name].detach() - start[name] for name in start}


def test_adafactor_matches_torch():
    expected = reference_changes(lambda weight, **decay: torch.optim.Adafactor([weight], lr=0.1, **decay), SHAPES)
    plain.assert_close(weight_changes("adafactor", clip=None)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_torch_to_the_rounding_of_bf16(dtype):
    def make(weight, **decay):
        if weight.ndim == 1:
            return torch.optim.AdamW([weight], lr=0.1, betas=(0.9, 0.95), **decay)
        return torch.optim.Muon([weight], lr=0.1, adjust_lr_fn="match_rms_adamw", **decay)

    shapes = {name: SHAPES[name] for name in ("wide", "tall", "vector")}
    plain.assert_close(
        weight_changes("muon", shapes=shapes, dtype=dtype, clip=None)[0],
        reference_changes(make, shapes),
        within=8 * 2**-8,
    )


def test_muon_maps_each_experts_singular_values_through_its_polynomial():
    weight, gradient = (
        nn.Parameter(torch.zeros(3, 5, 300)),
        random_tensors(1)["stack"] * torch.tensor([1, 9, 0.1]).view(3, 1, 1),
    )
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    weight.grad = gradient
    optimizer_of({"stack": weight}, kind="muon").step(0.1)
    expected = -0.1 * 0.2 * 300**0.5 * left @ values.diag_embed() @ right
    plain.assert_close({"stack": weight.detach()}, {"stack": expected.float()})


def test_8_bit_adamw_matches_torchao_where_their_blocks_are_the_same():
    theirs = pytest.importorskip("torchao.optim").AdamW8bit
    shapes = {name: SHAPES[name] for name in ("wide", "vector")}
    with torch.compiler.set_stance("force_eager"):
        expected = reference_changes(
            lambda weight, **decay: theirs([weight], lr=0.1, betas=(0.9, 0.95), **decay), shapes
        )
    found, state = weight_changes("adamw8bit", shapes=shapes, clip=None)
    plain.assert_close(found, expected)
    assert sum(t.nbytes for name, t in state.items() if "wide" in name) == 2 * 17 * (512 + 2 * 4) + 4


def test_8_bit_adamw_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.optim.quant_utils", None)
    with pytest.raises(InputError, match=r"pip install 'samestep\[torchao\]'"):
        weight_changes("adamw8bit")


def shard_in_every_way(kinds):
    """Nested, uneven and empty shards, on two meshes."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    results = []
    for dims in [(0, 0), (-1, -2), (-1, -1), (None, 0), (0, -1), (-2,)]:

        def place(name, tensor, dims=dims):
            placements = [Replicate() if dim is None else Shard(dim % tensor.ndim) for dim in dims]
            if name == "tall" or len(dims) == 1:
                return distribute_tensor(tensor, mesh["inner"], placements[-1:], src_data_rank=None)
            return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

        results += [(kind, *weight_changes(kind, place, skip_at=2)) for kind in kinds]
    return results


def test_the_update_and_the_state_do_not_depend_on_the_sharding():
    pytest.importorskip("torchao")
    alone = {kind: weight_changes(kind) for kind in ("muon", "adafactor", "adamw8bit")}
    for of_rank in jobs.on_ranks(4, shard_in_every_way, list(alone)):
        for kind, change, state in of_rank:
            plain.assert_close(change, alone[kind][0])
            for name, tensor in alone[kind][1].items():
                plain.assert_close({name: state[name].float()}, {name: tensor.float()})


@pytest.mark.parametrize("skip_at", [1, 3])
@pytest.mark.parametrize("kind", ["muon", "adafactor", "adamw8bit"])
def test_a_skipped_step_changes_nothing(kind, skip_at):
    if kind == "adamw8bit":
        pytest.importorskip("torchao")
    for found, expected in zip(weight_changes(kind, skip_at=skip_at), weight_changes(kind), strict=True):
        jobs.assert_identical(found, expected)


@pytest.mark.parametrize("kind", ["muon", "adafactor", "adamw8bit"])
def test_a_step_reads_nothing_on_the_host(kind):
    """Meta tensors have no values, so any read raises."""
    if kind == "adamw8bit":
        pytest.importorskip("torchao")
    meta = torch.device("meta")
    weight = nn.Parameter(torch.empty(17, 512, device=meta))
    settings = schema.Optimizer(kind=kind, skip_spikes=3, lr_at_targets=100)
    optimizer = Optimizer({"w": weight}, settings, LossScaler(meta, True), True, lambda g: g["w"].norm(), Roles({"w"}))
    weight.grad = torch.empty_like(weight)
    metrics = optimizer.step(0.1, torch.empty((), device=meta))
    assert {name: t.device for name, t in metrics.items()} == dict.fromkeys(["grad_norm", "spike", "lr"], meta)


def test_a_spike_is_judged_by_the_median_and_a_lasting_rise_is_accepted():
    weight = nn.Parameter(torch.zeros(1))
    scaler = LossScaler(CPU, enabled=True)
    optimizer = Optimizer({"w": weight}, schema.Optimizer(kind="sgd", skip_spikes=3, clip=None), scaler, True)
    norms = [1, 50, 0, 0, *[1] * 30, 2.9, 3.1, math.inf, 1, *[10] * 20]
    spikes = []
    for norm in norms:
        weight.grad = torch.tensor([norm]) * scaler.scale
        spikes.append(bool(optimizer.step(1.0)["spike"]))
    assert spikes == [False] * 35 + [True, False, False] + [True] * 17 + [False] * 3
    assert weight.item() == pytest.approx(-(51 + 30 + 2.9 + 1 + 30))
    assert scaler.scale == 2048  # halved by the overflow alone


def test_a_spike_is_skipped_on_every_rank_and_after_a_resume(setup):
    usual, spike = DOCUMENTS[:1] * 8, {"input_ids": [5, 6, 7], "weights": [0, 100, 100]}
    common = {"train__batch_size": 1, "data__shuffle": False, "schedule__kind": "constant"}
    common |= {"objective__normalize": "count", "optimizer__lr": 1e-3}
    config = setup([*usual, spike, DOCUMENTS[0]], optimizer__skip_spikes=5, **common)
    clean = setup([*usual, DOCUMENTS[0]], output="clean", **common)
    jobs.fit(config, 2, stop_at=8)
    assert jobs.fit(config, 2).skipped_steps == 1
    jobs.fit(clean, 2)
    marked = [record for record in jobs.records(config) if record.keys() & {"skipped", "spike"}]
    assert [(r["step"], r["skipped"], r["spike"], r["grad_norm"] > 100) for r in marked] == [(9, True, True, True)]
    for part in ("model/", "optimizer/"):
        jobs.assert_identical(jobs.stored(config, part), jobs.stored(clean, part))


@pytest.mark.parametrize(("kind", "ranks"), [("adamw", 2), ("sgd", 1)])
def test_groups_and_a_learning_rate_that_follows_the_targets(setup, kind, ranks):
    config = setup(DOCUMENTS, train__batch_size=3, data__shuffle=False, schedule__kind="linear")
    groups = [{"match": "*norm*", "weight_decay": 0.5}, {"match": ["layer 1", "head"], "lr": 3e-2}]
    config["optimizer"] |= {"kind": kind, "groups": groups, "lr_at_targets": 100, "clip": None, "eps": 1e-4}
    jobs.fit(config, ranks)

    model, rates = plain.load(config["model"]["name"]), []
    own = [
        {"params": [p], "weight_decay": 0.5, "peak": 1e-2}
        if "norm" in name
        else {"params": [p], "weight_decay": 0.1, "peak": 1e-2 if "layers.0" in name else 3e-2}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(own) if kind == "sgd" else torch.optim.AdamW(own, betas=(0.9, 0.95), eps=1e-4)
    for step in range(3):
        batch = DOCUMENTS[3 * step :][:3]
        share = (1 - step / 3) * math.sqrt(sum(w > 0 for record in batch for w in record["weights"]) / 100)
        rates.append(1e-2 * share)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share
        plain.loss_of(model, batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert jobs.column(config, "lr") == pytest.approx(rates)
    assert "warning" not in jobs.said(config)
    plain.assert_close(jobs.stored(config, "model/"), {name: p.detach() for name, p in model.named_parameters()})


def test_a_group_can_name_adapters_and_cannot_be_empty(setup):
    config = setup(DOCUMENTS, model__lora={}, train__length=2, optimizer__groups=[{"match": "*lora_B*", "lr": 0}])
    jobs.fit(config)
    assert {name.split(".")[-3] for name, t in jobs.stored(config, "model/").items() if t.any()} == {"lora_A"}
    config = setup(DOCUMENTS, output="empty", model__lora={}, optimizer__groups=[{"match": "head", "lr": 1}])
    with pytest.raises(InputError, match=r"optimizer\.groups\.0 is empty"):
        jobs.fit(config)


@pytest.mark.parametrize(
    ("family", "matrices"),
    [("gpt2", ("c_attn.weight", "c_proj.weight", "c_fc.weight")), ("gpt_oss", ("_proj", "_proj.weight"))],
)
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(setup, family, matrices):
    config = setup(DOCUMENTS, family, optimizer__kind="muon")
    jobs.fit(config)
    names = dict(plain.load(config["model"]["name"]).named_parameters()).keys()
    expected = {name for name in names if name.endswith(matrices)}
    assert jobs.stored(config, "optimizer/", "/muon_momentum").keys() == expected
    assert jobs.stored(config, "optimizer/", "/exp_avg").keys() == names - expected


@pytest.mark.parametrize("kind", ["muon", jobs.slow("adafactor"), jobs.slow("adamw8bit")])
def test_a_run_with_everything_resumes_exactly_and_on_another_layout(setup, kind):
    if kind == "adamw8bit":
        pytest.importorskip("torchao")
    settings = {"model__init": "random", "model__overrides": {"intermediate_size": 300}, "optimizer__kind": kind}
    settings |= {"optimizer__skip_spikes": 10, "optimizer__lr_at_targets": 50, "optimizer__lr": 1e-3}
    settings |= {"train__length": 7, "train__batch_size": 4, "train__batch_ramp": {"start": 1, "length": 5}}
    settings |= {"schedule__warmup": 1, "schedule__restart_every": 4}
    unbroken, same, other = (setup(DOCUMENTS, output=name, **settings) for name in ("unbroken", "same", "other"))
    jobs.fit(unbroken)
    jobs.fit(same, stop_at=3)
    jobs.fit(same)
    jobs.assert_identical(jobs.stored(same), jobs.stored(unbroken))
    assert jobs.column(same, "rows") == [1, 1, 2, 2, 3, 4, 4]
    jobs.fit(other, stop_at=2)
    jobs.fit(other, 3, stop_at=5)
    jobs.fit(other)
    assert jobs.column(other, "loss") == pytest.approx(jobs.column(unbroken, "loss"), rel=2e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.momentum=0.9", "momentum is for sgd and muon"),
        ("optimizer.kind=adafactor;optimizer.eps=1e-3", "adafactor takes no"),
        ("optimizer.skip_spikes=true", "should be a number"),
        ("optimizer.skip_spikes=0.5", "greater than 1"),
        ("optimizer.groups=[{lr: 1}]", "optimizer.groups.0.match is missing"),
        ("optimizer.lr=0;optimizer.groups=[{match: head, lr: 1}]", "lr cannot be 0"),
        ("schedule.kind=constant;schedule.decay=5", "a constant rate has no decay"),
        ("train.batch_ramp.start=2", "train.batch_ramp.length is missing"),
        ("train.batch_ramp.start=16;train.batch_ramp.length=5", "should be below batch_size"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(None, overrides.split(";"))
