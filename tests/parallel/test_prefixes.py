"""Tokens that several documents begin with run once, and the step stays the same."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from samestep.data.collate import collate
from samestep.kernels.gather import gather_rows
from samestep.models.network import Network
from samestep.parallel.prefixes import SharedPrefixes, first_occurrences

import jobs
import plain

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def with_shared_prefix(lengths, shared, seed=0):
    """Each document after the first begins with `shared` of the first one's tokens."""
    documents = plain.documents(lengths, seed)
    for document, count in zip(documents[1:], shared, strict=True):
        document["input_ids"][:count] = documents[0]["input_ids"][:count]
    return documents


ALIKE = with_shared_prefix([41, 30, 17, 41, 12, 26], [20, 9, 41, 12, 0])


def fit_and_watch(config, **options):
    """The micro-batches that the run computed, the latest last."""
    with mock.patch.object(Network, "forward", autospec=True, side_effect=Network.forward) as forward:
        jobs.fit(config, **options)
    return [call.args[1] for call in forward.call_args_list]


def tokens_saved(batch):
    return batch.tokens - batch.own().input_ids.numel()


def unshared_gradients(config, precision):
    """Of the same step on one process, uncompiled, with every document computed in full."""
    config = config | {
        "output": f"{config['output']}-unshared-{precision}",
        "train": config["train"] | {"precision": precision},
        "layout": config["layout"] | {"compile": False},
    }
    with mock.patch.object(SharedPrefixes, "divide", lambda self, batch: batch):
        jobs.fit(config)
    return jobs.gradients(config)


def assert_same_as_unshared(config):
    """In half precision, no gradient may be more than twice as far from fp32's as it is without sharing."""
    assert "Not " not in jobs.said(config)
    found, exact = jobs.gradients(config), unshared_gradients(config, "fp32")
    if (precision := config["train"]["precision"]) == "fp32":
        plain.assert_close(found, exact)
        return
    rounded = unshared_gradients(config, precision)
    assert found.keys() == exact.keys()
    for name, gradient in exact.items():
        assert (found[name] - gradient).norm() <= 2 * (rounded[name] - gradient).norm() < 0.2 * gradient.norm(), name


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_shared_prefix_runs_once_and_counts_for_each_document(setup, family):
    config = setup(ALIKE, family, **jobs.KEEP_GRADIENTS)
    assert tokens_saved(fit_and_watch(config)[-1]) == 20 + 9 + 41 + 12
    loss, _, gradients = plain.step(config["model"]["name"], ALIKE)
    assert jobs.column(config, "loss") == pytest.approx([loss], rel=2e-5)
    plain.assert_close(jobs.gradients(config), gradients)


@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("mistral", "fp16")])
def test_half_precision_is_as_accurate_with_shared_prefixes_as_without(setup, family, precision):
    config = setup(ALIKE, family, train__precision=precision, **jobs.KEEP_GRADIENTS)
    assert tokens_saved(fit_and_watch(config)[-1]) == 20 + 9 + 41 + 12
    assert_same_as_unshared(config)


def test_a_preference_pair_runs_its_prompt_once_in_bf16(setup):
    pairs = [
        {"prompt": ids[:12], "chosen": [3, *ids[12:20]], "rejected": [4, *ids[20:]]}
        for ids in (document["input_ids"] for document in plain.documents([30, 25, 36]))
    ]
    config = setup(pairs, objective__kind="dpo", train__precision="bf16", **jobs.KEEP_GRADIENTS)
    assert tokens_saved(fit_and_watch(config)[-1]) == 3 * 12
    assert_same_as_unshared(config)


def test_a_prefix_of_a_thousand_documents_gets_all_their_gradients_in_bf16(setup):
    """Added one at a time in bf16, they would stop growing at a quarter of their sum."""
    (document,) = plain.documents([8], masked=False)
    layout = {"layout__micro_batch_tokens": 8000, "train__precision": "bf16"}
    config = setup([document] * 1000, **layout, **jobs.KEEP_GRADIENTS)
    assert tokens_saved(fit_and_watch(config)[-1]) == 999 * 8
    found = jobs.gradients(config)
    for name, gradient in plain.step(config["model"]["name"], [document])[2].items():
        assert (found[name] - gradient).norm() < 0.05 * gradient.norm(), name


@pytest.mark.parametrize("precision", ["fp32", jobs.slow("bf16")])
def test_compiled_micro_batches_with_and_without_a_prefix_give_the_uncompiled_gradients(setup, precision):
    """With the real compiler, which may not run again after the start-up check."""
    documents = [*with_shared_prefix([30, 18, 22, 25], [12, 12, 12]), *plain.documents([48, 47], seed=1)]
    layout = {"layout__compile": True, "layout__micro_batch_tokens": 48}
    config = setup(documents, train__precision=precision, **layout, **jobs.KEEP_GRADIENTS)
    batches = fit_and_watch(config, callbacks=[jobs.NoRecompiles()])[-4:]
    assert sorted(map(tokens_saved, batches)) == [0, 0, 12, 12]
    assert "compiled blocks" in jobs.said(config)
    assert_same_as_unshared(config)


def test_a_compiled_run_on_data_without_prefixes_copies_nothing(setup, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    config = setup(plain.documents([41, 30, 17]), layout__compile=True, train__length=1)
    assert all(batch.part is None for batch in fit_and_watch(config))


def test_sharded_ranks_share_prefixes_in_bf16_with_activation_checkpointing(setup):
    config = setup(ALIKE, train__precision="bf16", layout__recompute="full", **jobs.KEEP_GRADIENTS)
    jobs.fit(config, ranks=2)
    assert_same_as_unshared(config)


def random_documents(draw):
    return [[draw.choice([1, 1, 1, 256]) for _ in range(draw.randint(2, 12))] for _ in range(8)]


def test_a_token_stands_only_for_those_with_the_same_prefix():
    draw = random.Random(0)
    for _ in range(200):
        documents = [*random_documents(draw), [1]]
        beginnings = [tuple(document[: at + 1]) for document in documents for at in range(len(document))]
        firsts = first_occurrences(np.concatenate(documents), tuple(map(len, documents)))
        assert [beginnings[first] for first in firsts] == beginnings
        assert (firsts[firsts] == firsts).all()
        long = [beginnings[first] for first in set(firsts) if len(beginnings[first]) >= 4]
        assert len(long) == len(set(long))


def test_the_tokens_that_run_stay_a_multiple_as_fp8_needs():
    draw = random.Random(0)
    for _ in range(200):
        documents = [(np.array(ids), np.arange(len(ids)) > 0) for ids in random_documents(draw)]
        batch = SharedPrefixes(lambda: "all", lambda: 16).divide(collate(documents, "packed", multiple=16, longest=12))
        own, ids, positions = batch.own(), batch.input_ids[0].tolist(), batch.position_ids[0].tolist()
        assert own.input_ids.numel() % 16 == 0
        beginnings = [ids[at - position : at + 1] for at, position in enumerate(positions)]
        assert [beginnings[at] for at in batch.part.places[0, batch.part.origins]] == beginnings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradients_of_repeated_rows_are_rounded_once(dtype):
    torch.manual_seed(0)
    index = torch.tensor([0, 2, 3, 6])[torch.randint(4, (3000,))]  # rows 1, 4, 5 and 7 are never taken
    source = torch.randn(8, 3, 5).to(dtype).requires_grad_()
    gradient = torch.randint(1, 9, (3000, 3, 5)).to(dtype)  # whole numbers, whose sum is exact in fp32
    rows = gather_rows(source, index)
    rows.backward(gradient)
    assert torch.equal(rows, source[index])
    exact = torch.zeros(8, 3, 5).index_add_(0, index, gradient.float())
    assert torch.equal((source.grad - exact).abs(), (exact.to(dtype) - exact).abs())  # a tie may go either way
