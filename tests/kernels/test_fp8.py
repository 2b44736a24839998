"""fp8 as a CPU emulates it."""

import pytest
import torch

from samestep import InputError
from samestep.kernels import fp8
from samestep.models.architecture import Architecture
from samestep.models.layers import fp8_layers

import families
import jobs
import plain

pytest.importorskip("torchao")

DOCUMENTS = plain.documents([41, 3, 17, 48, 26])


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.abs().max()
    return (tensor * scale).to(dtype).float() / scale


@pytest.mark.parametrize("tokens", [32, 21])
def test_all_three_products_take_rounded_factors(tokens):
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, tokens, 48, requires_grad=True), torch.randn(16, 48, requires_grad=True)
    gradient = torch.randn(1, tokens, 16)
    output = fp8.product(emulate=True)(hidden, weight)
    x, w = (rounded(tensor.detach(), torch.float8_e4m3fn) for tensor in (hidden[0], weight))
    g = rounded(gradient[0], torch.float8_e5m2)
    found = output, *torch.autograd.grad(output, (hidden, weight), gradient)
    plain.assert_close(dict(enumerate(found)), dict(enumerate([x @ w.T, g @ w, g.T @ x])))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_is_near_the_exact_one_and_evaluation_is_in_bf16(setup, ranks):
    settings = {
        **jobs.KEEP_GRADIENTS,
        "optimizer__lr": 0.0,
        "data__eval": setup(DOCUMENTS, output="e")["data"]["train"],
    }
    errors, evaluations = {}, {}
    for precision in ("bf16", "fp8"):
        config = setup(DOCUMENTS, output=precision, train__precision=precision, **settings)
        jobs.fit(config, ranks)
        found, exact = jobs.gradients(config), plain.step(config["model"]["name"], DOCUMENTS)[2]
        errors[precision] = max((found[name] - exact[name]).norm() / exact[name].norm() for name in exact)
        evaluations[precision] = jobs.column(config, "loss", kind="eval")
    assert "linear layers multiply in fp8" in jobs.said(config) and "it is emulated" in jobs.said(config)
    assert 2 * errors["bf16"] < errors["fp8"] < 0.25  # two steps of e5m2's grid
    assert evaluations["fp8"] == pytest.approx(evaluations["bf16"], rel=2e-3) and evaluations["fp8"]


def test_routers_and_the_output_layer_stay_out():
    config = families.config_of("qwen2_moe")
    config.num_experts, config.vocab_size = 16, 112
    model = Architecture(config, None, "").meta_model()
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in fp8_layers(model)}
    assert names == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def test_fp8_is_never_dropped(setup, monkeypatch):
    with pytest.raises(InputError, match="no block has a linear layer"):
        jobs.fit(setup(DOCUMENTS, "gpt2", train__precision="fp8"))
    monkeypatch.setattr(fp8, "product", lambda emulate: lambda hidden, weight: hidden @ weight.T * 3)
    with pytest.raises(InputError, match="fp8, which fails here: the result differs"):
        jobs.fit(setup(DOCUMENTS, output="wrong", train__precision="fp8"))
