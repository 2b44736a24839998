"""What a CPU does differently: attention in blocks of queries."""

import itertools
import random

import pytest
import torch

from samestep.kernels import attention, cpu_attention
from samestep.kernels.attention import Scores, Visibility

import plain


def masked_attention(query, key, value, sees, scores):
    """With one mask over all tokens."""
    lengths = sees.host_boundaries.diff().tolist()
    mask = torch.block_diag(*(sees.allows(torch.arange(length), torch.arange(length)) for length in lengths))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    return ((query @ key.mT * scores.scale).masked_fill(~mask, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def output_and_gradients(kernel, inputs, lengths, **reach):
    boundaries = torch.tensor([0, *itertools.accumulate(lengths)])
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = kernel(*inputs, Visibility(boundaries, boundaries, max(lengths), **reach), Scores(scale=0.3))
    gradient = torch.arange(output.numel()).sin().bfloat16().view(output.shape).to(output.dtype)
    return dict(enumerate([output.detach(), *torch.autograd.grad(output, inputs, gradient)]))


def test_attention_in_blocks_is_masked_attention_for_any_lengths_window_and_chunk(monkeypatch):
    monkeypatch.setattr(cpu_attention, "_BLOCK_QUERIES", 4)
    monkeypatch.setattr(cpu_attention, "_LONGEST_IN_BLOCKS", 14)
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        lengths = [draw.randint(1, 19) for _ in range(draw.randint(1, 4))]
        reach = {name: draw.randint(1, 17) for name in ("window", "chunk") if draw.random() < 0.4}
        inputs = [torch.randn(1, heads, 8, sum(lengths), dtype=torch.float64).mT for heads in (4, 2, 2)]
        kernels = attention.per_document, masked_attention
        torch.testing.assert_close(*(output_and_gradients(kernel, inputs, lengths, **reach) for kernel in kernels))


@pytest.mark.parametrize("window", [None, 150])
def test_attention_in_blocks_of_their_real_size_in_fp32_and_bf16(window):
    torch.manual_seed(0)
    lengths = [300, 129, 2]
    inputs = [torch.randn(1, sum(lengths), heads, 16).bfloat16().transpose(1, 2) for heads in (6, 2, 2)]
    exact = output_and_gradients(masked_attention, [tensor.double() for tensor in inputs], lengths, window=window)
    for dtype, within in ((torch.float32, 2e-5), (torch.bfloat16, 2**-6)):
        found = output_and_gradients(attention.per_document, [x.to(dtype) for x in inputs], lengths, window=window)
        plain.assert_close(found, exact, within)


def test_the_attention_operator_is_registered_as_the_compiler_needs():
    inputs = [torch.randn(1, 9, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(cpu_attention.attend, (*inputs, torch.tensor([0, 4, 9]), 3, None, None), test_utils=checks)
