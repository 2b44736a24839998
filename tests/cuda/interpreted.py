"""Triton kernels with real values, in Triton's interpreter on the CPU. test_gpu_kernels.py starts this file.

TRITON_INTERPRET=1 has to be set before Triton is imported, so these cannot share the other tests' processes.
"""

import random

import pytest
import torch

from samestep.kernels.grouped_gemm import grouped_linear
from samestep.models import experts

import families
import plain


@pytest.mark.parametrize("seed", range(8))
def test_grouped_products_equal_a_loop_over_the_groups(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [draw.choice([0, 0, 1, 37, 128, 129, 300]) for _ in range(draw.choice([1, 3, 8, 11]))]
    width, height = draw.choice([8, 32, 50, 140]), draw.choice([5, 128, 130])
    rows = torch.randn(sum(sizes), width, requires_grad=True)
    stored = torch.randn((len(sizes), width, height) if seed % 2 else (len(sizes), height, width), requires_grad=True)
    weights = stored.mT if seed % 2 else stored
    found = grouped_linear(rows, weights, torch.tensor(sizes).cumsum(0).int())
    expected = torch.cat([part @ weight.T for part, weight in zip(rows.split(sizes), weights, strict=True)])
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        *([output, *torch.autograd.grad(output, [rows, stored], gradient)] for output in (found, expected)),
        rtol=1e-5,
        atol=1e-4,
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_experts_on_grouped_products_have_the_gradients_of_transformers_loop(family):
    model, documents, results = families.make(family), plain.documents([41, 17]), []
    for implementation in (experts.NAME, "eager"):
        model.set_experts_implementation(implementation)
        assert model.config._experts_implementation == implementation
        model.zero_grad()
        plain.loss_of(model, documents)[0].backward()
        results.append({name: weight.grad for name, weight in model.named_parameters()})
    plain.assert_close(*results)
