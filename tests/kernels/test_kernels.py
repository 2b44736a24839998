import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from samestep.kernels import attention
from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.kernels.cross_entropy import LogitRule, chunked_cross_entropy

import plain


@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(scale=0.3), LogitRule(scale=2.0, cap=3.0)])
@pytest.mark.parametrize(("targets", "chunk_rows"), [(23, 5), (23, 23), (1, 4), (0, 4)])
def test_chunked_loss_equals_the_plain_one(rule, targets, chunk_rows):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((targets, 16), (37, 16), (37,))]
    ids, weights = torch.randint(37, (targets,)), torch.rand(targets)
    logits = F.linear(*inputs) * rule.scale
    logits = logits if rule.cap is None else rule.cap * torch.tanh(logits / rule.cap)
    expected = (F.cross_entropy(logits, ids, reduction="none") * weights).sum()
    # The upstream gradient will differ from `expected_gradient`.
    loss, losses, hits = chunked_cross_entropy(
        *inputs, ids, weights, rule, expected_gradient=torch.tensor(8.0), chunk_rows=chunk_rows
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(losses, F.cross_entropy(logits, ids, reduction="none"))
    assert torch.equal(hits, logits.argmax(dim=1) == ids)
    torch.testing.assert_close(torch.autograd.grad(loss * 0.3, inputs), torch.autograd.grad(expected * 0.3, inputs))


def test_full_logits_never_exist():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(400, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    with Largest() as largest:
        ids = torch.zeros(400, dtype=torch.long)
        chunked_cross_entropy(hidden, weight, None, ids, torch.ones(400), LogitRule(), chunk_rows=10)[0].backward()
    assert largest.size == 10 * 1000


def flash_as_documented(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """varlen_attn's contract: (tokens, heads, dim), and keys from i - left to i + right, with -1 for no limit."""
    assert cu_q.dtype == torch.int32 and cu_q.diff().max() <= min(max_q, max_k)
    assert enable_gqa or query.shape[1] == key.shape[1]
    assert query.shape[-1] == value.shape[-1]
    places = torch.arange(len(query))
    document, ahead = torch.bucketize(places, cu_q[1:], right=True), places - places[:, None]
    left, right = (len(query) if reach == -1 else reach for reach in window_size)
    mask = (document == document[:, None]) & (ahead >= -left) & (ahead <= right)
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


@pytest.mark.parametrize("has_gqa", [False, True])
@pytest.mark.parametrize("window", [None, 1, 5])
def test_the_flash_call_asks_for_the_same_attention(monkeypatch, window, has_gqa):
    monkeypatch.setattr(attention, "varlen_attn", flash_as_documented)
    monkeypatch.setattr(attention, "_FLASH_HAS_GQA", has_gqa)
    draw = random.Random(0)
    lengths = tuple(draw.randint(2, 12) for _ in range(6))
    boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    attention_mask = AttentionMask(boundaries, boundaries, 12, window)
    inputs = [
        torch.randn(1, heads, sum(lengths), width, dtype=torch.float64, requires_grad=True)
        for heads, width in ((6, 8), (2, 8), (2, 6))
    ]
    results = []
    for kernel in (attention.flash, attention.per_document):
        output = kernel(*inputs, attention_mask, ScoreMod(scale=0.2))
        results.append(dict(enumerate([output, *torch.autograd.grad(output.sin().sum(), inputs)])))
    plain.assert_close(*results)


def efficient_as_documented(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, lse, *, scale):
    """The same contract as flash attention's, with a batch of one in front. Mask type 1 is causal."""
    assert (bias, dropout, mask, lse, cu_q[0], cu_q[-1]) == (None, 0, 1, True, 0, query.shape[1])
    return [
        flash_as_documented(query[0], key[0], value[0], cu_q, cu_k, max_q, max_k, scale=scale, window_size=(-1, 0))[
            None
        ]
    ]


@pytest.mark.parametrize("seed", range(12))
def test_the_memory_efficient_calls_ask_for_the_same_attention_in_a_bounded_workspace(monkeypatch, seed):
    monkeypatch.setattr(attention, "_efficient_forward", efficient_as_documented)
    draw = random.Random(seed)
    lengths = [draw.choice([1, 2, 3, 3, 3, 5, 90]) for _ in range(draw.choice([1, 6, 30]))]
    groups = attention.document_groups(lengths)
    assert [length for group in groups for length in group] == lengths
    assert all(len(group) * max(group) <= 4 * sum(lengths) for group in groups)

    boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    attention_mask = AttentionMask(boundaries, boundaries, 128, draw.choice([None, None, 4, 100]))
    inputs = [
        torch.randn(1, h, sum(lengths), d, dtype=torch.float64, requires_grad=True) for h, d in ((6, 8), (2, 8), (2, 6))
    ]
    results = []
    for kernel in (attention.efficient, attention.per_document):
        output = kernel(*inputs, attention_mask, ScoreMod(scale=0.2))
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    torch.testing.assert_close(*results)
