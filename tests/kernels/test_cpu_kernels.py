"""What a CPU does differently: attention in blocks of queries, and half precision without instructions for it."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from samestep.kernels import attention, cpu_attention, cpu_half
from samestep.kernels.attention import AttentionMask, ScoreMod

import jobs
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
    output = kernel(*inputs, AttentionMask(boundaries, boundaries, max(lengths), **reach), ScoreMod(scale=0.3))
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


def test_skipping_unused_queries_changes_nothing_for_the_others(monkeypatch):
    monkeypatch.setattr(cpu_attention, "_BLOCK_QUERIES", 4)
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        lengths = [draw.randint(1, 19) for _ in range(draw.randint(1, 4))]
        unused = [0, *(draw.randint(0, length) for length in lengths[1:])]
        used = torch.cat([torch.arange(length) >= count for length, count in zip(lengths, unused, strict=True)])
        reach = {name: draw.randint(1, 17) for name in ("window", "chunk") if draw.random() < 0.4}
        inputs = [torch.randn(1, heads, sum(lengths), 8, dtype=torch.float64) for heads in (4, 2, 2)]
        results = [
            output_and_gradients(
                lambda *arguments, kernel=kernel, used=used: kernel(*arguments)[:, used],
                inputs, lengths, unused_queries=unused, **reach,
            )
            for kernel in (attention.per_document, masked_attention)
        ]  # fmt: skip
        torch.testing.assert_close(*(result | {1: result[1][:, :, used]} for result in results))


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


def kernel_types(work):
    """The types of the first operand with which `aten::mm` was called."""
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return {event.input_dtypes[0] for event in profile.events() if event.name == "aten::mm"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_products_are_fp32s_rounded_once(dtype, recwarn):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in ((3, 5, 70), (3, 70, 6), (6,))]
    products = [
        lambda a, b, bias: a[0] @ b[0],
        lambda a, b, bias: a @ b,
        lambda a, b, bias: F.linear(a[0], b[0].T, bias),
        lambda a, b, bias: torch.baddbmm(bias, a, b, beta=0.5, alpha=2),
        lambda a, b, bias: torch.mm(a[0], b[0], out=a.new_empty(0)),
        lambda a, b, bias: torch.addmm(bias, a[0], b[0], out=a.new_empty(6, 5).T),
    ]
    exact = [product(*(tensor.float() for tensor in inputs)) for product in products]
    with cpu_half.multiplying_in_fp32(dtype):
        for product, expected in zip(products, exact, strict=True):
            assert torch.equal(product(*inputs), expected.to(dtype))
            assert torch.equal(product(*(tensor.float() for tensor in inputs)), expected)
        with pytest.raises(RuntimeError, match="same dtype"):
            inputs[0][0] @ inputs[1][0].float()
        assert "float" in kernel_types(lambda: products[0](*inputs))
    assert "float" not in kernel_types(lambda: products[0](*inputs))
    assert not [warning for warning in recwarn if "Overriding" in str(warning.message)]


@pytest.mark.parametrize(
    ("instructions", "precision", "advice"),
    [
        ("amx_bf16", "auto", "train.precision=bf16 is likely to be faster"),
        ("avx512_bf16", "auto", "train.precision=bf16 is likely to be faster"),
        ("amx_bf16", "fp32", None),
        ("amx_bf16", "bf16", None),
        ("avx2", "auto", None),
        ("avx2", "bf16", "no bf16 instructions"),
    ],
)
def test_a_run_says_when_another_precision_suits_the_cpu(setup, monkeypatch, instructions, precision, advice):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    documents = plain.documents([21, 9])
    config = setup(documents, train__precision=precision, **jobs.KEEP_GRADIENTS)
    jobs.fit(config)
    lines = [line for line in jobs.said(config).splitlines() if "This CPU" in line]
    assert [advice in line for line in lines] == [True] * bool(advice)
    assert f"{precision.replace('auto', 'fp32')} on 1 x cpu" in jobs.said(config)
    found = jobs.gradients(config)
    for name, gradient in plain.step(config["model"]["name"], documents)[2].items():
        assert (found[name] - gradient).norm() < 0.05 * gradient.norm(), name
