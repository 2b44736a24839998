"""The parts of `train.bitwise`, on seeded random inputs."""

import math
import random
from itertools import chain, pairwise, product, zip_longest
from types import SimpleNamespace

import pytest
import torch

from samestep import InputError
from samestep.checkpoint import weights_hash
from samestep.config import schema
from samestep.data.microbatch import BatchingConfig, split_step
from samestep.distributed import World
from samestep.kernels import cpu_threads
from samestep.metrics import sum_exactly
from samestep.optim import exact, optimizer
from samestep.optim.elementwise import Elementwise


@pytest.mark.parametrize(
    ("form", "by_rows"), [("packed", False), ("padded", False), ("single", False), ("padded", True)]
)
def test_the_numbered_micro_batches_do_not_depend_on_the_ranks(form, by_rows):
    draw = random.Random(0)
    for _ in range(40):
        sizes = [draw.randrange(1, 2 if by_rows else 4) for _ in range(draw.randrange(2, 40))]
        rows = [[SimpleNamespace(length=draw.randrange(2, 90), kind=0) for _ in range(size)] for size in sizes]
        tokens, numbered = draw.randrange(20, 600), []
        for ranks, multiple in (1, 1), (2, 1), (3, 2), (7, 1):
            batching = BatchingConfig(form, tokens, dp_size=ranks, count_multiple=multiple, bitwise=True)
            by_rank = split_step(rows, batching, by_rows)
            assert len({len(batches) for batches in by_rank}) == 1 and len(by_rank[0]) % multiple == 0
            in_order = [list(map(id, batch)) for batch in chain(*zip_longest(*by_rank))]
            numbered.append(in_order[: len(list(filter(None, in_order)))])
        assert numbered == numbered[:1] * 4 and len(numbered[0]) >= 2
        assert sorted(chain(*numbered[0])) == sorted(map(id, chain(*rows)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_the_hash_is_that_of_the_full_tensor_and_notices_one_bit(dtype):
    draw, full = random.Random(0), (torch.randn(7, 5, 6, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)

    def hash_of(tensor, name="w"):
        return weights_hash.combined([{name: weights_hash.shard_sum(tensor, [0] * tensor.ndim)}])

    for _ in range(20):
        cuts = [pairwise([0, *sorted(draw.sample(range(1, size), 2)), size]) for size in full.shape]
        shards = [(full[tuple(slice(*span) for span in box)], [start for start, _ in box]) for box in product(*cuts)]
        assert weights_hash.combined({"w": weights_hash.shard_sum(*shard)} for shard in shards) == hash_of(full)
        changed = full.clone()
        changed.view(-1).view(torch.uint8)[draw.randrange(full.nbytes)] ^= 1 << draw.randrange(8)
        assert hash_of(changed) != hash_of(full)
    assert hash_of(full, "other") != hash_of(full) != hash_of(full[0, 0, 0])
    assert dtype == torch.bool or hash_of(full.flip(0)) != hash_of(full)


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e15])
def test_exact_sums_are_accurate_and_ignore_the_order(scale):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(600, 500, generator=generator) * torch.rand(600, 1, generator=generator) ** 8 * scale
    shuffled = values[torch.randperm(600, generator=generator)]
    assert exact.exact_norm({"w": values}) == exact.exact_norm({"w": shuffled})
    assert exact.exact_norm({"w": values}).item() == pytest.approx(values.double().norm().item(), rel=2e-7, abs=0)
    sums = exact.sum_along(values.abs(), values, 0)
    assert torch.equal(sums, exact.sum_along(shuffled.abs(), values, 0))
    torch.testing.assert_close(sums[0].double(), values.abs().double().sum(0), rtol=2e-7, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_gradient_that_is_not_finite_has_no_finite_norm(bad):
    assert not exact.exact_norm({"a": torch.ones(3), "b": torch.tensor([1.0, bad, 2.0])}).isfinite()


@pytest.mark.parametrize("settings", [{"kind": "adamw"}, {"kind": "adam"}, {"kind": "sgd", "momentum": 0.9}])
def test_the_fused_update_is_the_same_on_short_slices(settings):
    assert optimizer.fuses_bitwise(schema.Optimizer(**settings), torch.device("cpu"))


def test_a_device_whose_update_depends_on_the_shards_is_refused(monkeypatch):
    def update(self, gradients, step):
        for name, gradient in gradients.items():
            if name in self._shards:
                self._shards[name].add_(gradient + 1e-3 * gradient.numel())

    monkeypatch.setattr(Elementwise, "update", update)
    with pytest.raises(InputError, match="update depends on a weight's shards"):
        optimizer.fuses_bitwise(schema.Optimizer(), torch.device("cpu"))


def test_counts_are_summed_without_rounding():
    terms = torch.rand(300, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([3e6, 7.0])
    total = sum_exactly(terms, World(torch.device("cpu")))
    assert torch.equal(total, sum_exactly(terms.flip(0), World(torch.device("cpu"))))
    assert total.tolist() == pytest.approx([math.fsum(column) for column in terms.T.tolist()], rel=1e-12)


@pytest.mark.parametrize("shape", [(1100, 130, 70), (5, 576, 3000), (17, 40000, 15)])
def test_products_in_parts_are_right_and_the_threads_come_back(shape):
    rows, inner, columns = shape
    generator = torch.Generator().manual_seed(0)
    left, right, bias = (
        torch.randn(size, generator=generator) for size in ((rows, inner), (columns, inner), (columns,))
    )

    def products():
        total = bias.repeat(rows, 1).addmm_(left, right.T, beta=0.5, alpha=2)
        return [left @ right.T, torch.mm(left, right.T, out=torch.empty(0)), torch.addmm(bias, left, right.T), total]

    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        with cpu_threads.same_on_any_number(cut_products=True):
            results.append(products())
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    torch.testing.assert_close(results[0], products(), rtol=1e-4, atol=1e-5 * inner**0.5)
