"""FlexAttention has no backward kernel for a CPU, so these run torch's own reference for it, traced as on a GPU."""

import itertools
import random

import pytest
import torch
from torch.nn.attention import flex_attention

from samestep.kernels import attention, flex
from samestep.kernels.attention import AttentionMask, ScoreMod

import plain


def attention_mask(lengths, **reach):
    boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return AttentionMask(boundaries, boundaries, max(lengths), **reach)


def dense_mask(lengths, window=None, chunk=None):
    document = torch.repeat_interleave(torch.tensor(lengths))
    position = torch.cat([torch.arange(length) for length in lengths])
    behind = position[:, None] - position
    mask = (document[:, None] == document) & (behind >= 0) & (behind < (window or 10**6))
    return mask & (position[:, None] // (chunk or 10**6) == position // (chunk or 10**6))


def tensors(queries, keys):
    torch.manual_seed(0)
    return [torch.randn(1, h, n, d, requires_grad=True) for h, n, d in ((4, queries, 8), (2, keys, 8), (2, keys, 6))]


@pytest.fixture(params=["dense", "sparse"])
def compiled_graphs(request, monkeypatch):
    """Runs a test on both code paths, and collects the graphs that it compiles."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if request.param == "sparse":
        monkeypatch.setattr(flex, "_has_backward", lambda device: True)
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
        monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=backend, fullgraph=True, dynamic=True))
    yield graphs
    flex._compiled_sparse.cache_clear()
    torch.compiler.reset()


def test_caps_sinks_and_windows_at_any_length_from_one_graph(compiled_graphs):
    for lengths in ([5, 140, 2, 30], [3, 4], [128, 128, 128]):
        inputs, mask = tensors(sum(lengths), sum(lengths)), attention_mask(lengths, window=9)
        inputs.append(torch.randn(4, requires_grad=True))
        results = []
        for kernel in (flex.flex, attention.per_document):
            output = kernel(*inputs[:3], mask, ScoreMod(scale=0.4, softcap=1.5, sinks=inputs[3]))
            results.append(dict(enumerate([output, *torch.autograd.grad(output.sin().sum(), inputs)])))
        plain.assert_close(*results)
    assert len(compiled_graphs) == flex._has_backward(torch.device("cpu"))


def test_scattered_tokens_and_queries_that_see_nothing(compiled_graphs):
    lengths = [9, 40, 2, 21]
    queries, keys = torch.arange(0, 72, 2), torch.tensor([*range(50, 60), *range(3, 20)])
    mask, inputs = dense_mask(lengths, chunk=16)[queries][:, keys], tensors(len(queries), len(keys))
    has_keys = mask.any(dim=1)
    output, lse = flex.attend_at(*inputs, queries, keys, attention_mask(lengths, chunk=16), ScoreMod())
    assert not has_keys.all() and not output[:, ~has_keys].any() and lse[:, ~has_keys].isneginf().all()

    query, key, value = inputs
    logits = (query @ key.repeat_interleave(2, 1).mT / 8**0.5).masked_fill(~mask, -torch.inf)[:, :, has_keys]
    expected = (logits.softmax(-1) @ value.repeat_interleave(2, 1)).transpose(1, 2), logits.logsumexp(-1).mT
    results = [
        dict(enumerate([a, b, *torch.autograd.grad(a.sin().sum() + b.cos().sum(), inputs)]))
        for a, b in ((output[:, has_keys], lse[:, has_keys]), expected)
    ]
    plain.assert_close(*results)


@pytest.mark.parametrize("seed", range(12))
def test_the_blocks_that_a_gpu_would_skip_or_leave_unmasked_are_right(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([2, 50, 128, 700]) for _ in range(5)]
    reach = draw.choice([{}, {}, {"window": 300}, {"chunk": 256}])
    indices = torch.arange(sum(lengths))
    pieces = indices.split(draw.choice([100, 256]))
    queries, keys = (torch.cat(draw.sample(pieces, -(-len(pieces) // 2))) if seed % 2 else indices for _ in range(2))
    blocks = flex.block_mask(
        *flex.padded_indices(flex.earliest_seen(queries, attention_mask(lengths, **reach)), queries, keys)
    )
    mask = torch.zeros(blocks.seq_lengths, dtype=torch.bool)
    mask[: len(queries), : len(keys)] = dense_mask(lengths, **reach)[queries][:, keys]
    tiles = mask.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))

    def marked(name):
        counts, numbers = (getattr(blocks, f"{name}_{part}") for part in ("num_blocks", "indices"))
        listed = torch.arange(numbers.shape[-1]) < counts[..., None]
        return torch.zeros_like(listed).scatter(-1, numbers.long(), listed)

    partial, full = marked("kv")[0, 0], marked("full_kv")[0, 0]
    assert torch.equal(full, tiles.all(dim=(1, 3))) and not (partial & full).any()
    needed = tiles.any(dim=(1, 3))
    assert (partial | full)[needed].all() if seed % 2 else torch.equal(partial | full, needed)
    assert torch.equal(marked("q").mT, marked("kv")) and torch.equal(marked("full_q").mT, marked("full_kv"))
