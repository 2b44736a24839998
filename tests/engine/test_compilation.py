"""Real compilation on a CPU. tests/cuda has the same path on a GPU's stand-in."""

import math

import pytest
import torch

from samestep.config import schema
from samestep.kernels import compiler
from samestep.optim import casting
from samestep.optim.optimizer import Optimizer, casting_kernel_works
from samestep.optim.scaler import LossScaler
from samestep.parallel.single import SingleDevice
from samestep.trainer import optimization

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 32, 8, 37, 4, 16])

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "recompute"), [(1, "none"), (2, "full")])
def test_compiled_steps_are_the_same_and_compile_nothing(setup, ranks, recompute):
    common = {**jobs.KEEP_GRADIENTS, "train__length": 4, "train__batch_size": 3, "data__eval": 0.2, "eval__every": 2}
    layout = {"layout__compile": True, "layout__recompute": recompute, "layout__micro_batch_tokens": 48}
    layout["layout__kernels"] = {"merge_products": ranks == 1}
    compiled, eager = setup(DOCUMENTS, **common, **layout), setup(DOCUMENTS, output="eager", **common)
    jobs.fit(compiled, ranks, [jobs.NoRecompiles()])
    jobs.fit(eager)
    assert "compiled blocks" + ", merged products" * (ranks == 1) in jobs.said(compiled)
    plain.assert_close(jobs.gradients(compiled), jobs.gradients(eager))


@pytest.mark.parametrize(("kind", "reference"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam)])
@pytest.mark.parametrize("compiled", [False, jobs.slow(True)])
def test_the_update_that_casts_is_torchs(kind, reference, compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(casting, "for_any_length", lambda function: function)
    torch.manual_seed(0)
    settings, cpu = schema.Optimizer(kind=kind, betas=(0.9, 0.999), weight_decay=0.1, clip=0.5), torch.device("cpu")
    assert casting_kernel_works(settings, cpu, torch.bfloat16)
    shapes = {"matrix": (7, 5), "stack": (3, 4, 2), "norm": (9,), "seldom": (2, 3)}
    ours = {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    theirs = {name: torch.nn.Parameter(weight.detach().clone()) for name, weight in ours.items()}
    copies = {name: weight.detach().bfloat16() for name, weight in ours.items()}
    optimizer = Optimizer(ours, settings, LossScaler(cpu, enabled=False), fused=True, copies=copies)
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in theirs.values()]
    expected = reference(groups, lr=0.0, betas=settings.betas, eps=settings.eps)

    for step, size in enumerate([math.nan, 1.0, 0.01, math.inf, 3.0, 0.02], start=1):
        for name in list(shapes)[: 3 + step % 2]:
            ours[name].grad = torch.randn(shapes[name]) * size
            theirs[name].grad = ours[name].grad.clone()
        with torch.compiler.set_stance("fail_on_recompile"):
            optimizer.step(lr=0.1 / step)
        if torch.nn.utils.clip_grad_norm_(theirs.values(), 0.5).isfinite():
            for group in expected.param_groups:
                group["lr"] = 0.1 / step
            expected.step()
        expected.zero_grad()
        plain.assert_close(*({name: weight.detach() for name, weight in each.items()} for each in (ours, theirs)), 1e-6)
        jobs.assert_identical(copies, {name: weight.detach().bfloat16() for name, weight in ours.items()})
    for name, weight in theirs.items():
        for slot, value in expected.state[weight].items():
            torch.testing.assert_close(optimizer.tensors()[f"optimizer/{name}/{slot}"], value)


def test_a_compiled_run_in_bf16_casts_in_its_update_and_goes_on_without(setup, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(optimization, "_SMALLEST_CAST", 1500)  # some of the weights
    common = {"train__precision": "bf16", "train__length": 4, "layout__kernels": {"layers": "plain"}}
    apart, fused = setup(DOCUMENTS, output="apart", **common), setup(DOCUMENTS, layout__compile=True, **common)
    jobs.fit(apart)
    jobs.fit(fused, stop_at=2)
    assert "one compiled kernel clips, updates and casts" in jobs.said(fused)
    jobs.fit(fused | {"layout": apart["layout"]})
    assert jobs.column(fused, "loss") == pytest.approx(jobs.column(apart, "loss"), rel=1e-3)
    assert jobs.column(fused, "loss")[1] < 0.98 * jobs.column(fused, "loss")[0]


def test_only_the_refresh_after_an_update_skips_the_copies_that_it_wrote():
    placement = SingleDevice(torch.nn.Linear(2, 3, device="meta"), torch.device("cpu"), torch.bfloat16)
    for value, written, expected in [(1, [], [1, 1]), (2, ["weight"], [1, 2]), (3, None, [3, 3])]:
        for master in placement.weights.values():
            master.detach().fill_(value)
        if written is not None:
            placement.skip_once(written)
        placement.refresh()
        assert [copy.unique().item() for copy in placement.copies.values()] == expected


def test_products_are_merged_where_input_bias_and_freezing_are_alike():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(8, width, bias=width > 3) for width in (6, 4, 5, 2, 3))
    layers[2].requires_grad_(False)
    graphs = []

    def block(hidden):
        return torch.cat([layer(hidden).sin() for layer in layers] + [layers[0](hidden * 2)], dim=-1)

    def backend(module, inputs):
        graphs.append(compiler.merged(module))
        return graphs[-1]

    hidden, results = torch.randn(1, 7, 8, requires_grad=True), []
    for run in (torch.compile(block, backend=backend, dynamic=True), block):
        output, inputs = run(hidden), [hidden, *(p for p in layers.parameters() if p.requires_grad)]
        results.append(dict(enumerate([output, *torch.autograd.grad(output.cos().sum(), inputs)])))
    plain.assert_close(*results)
    assert [graph.code.count("_nn.linear(") for graph in graphs] == [4]  # of 6
