"""With data parallelism, the loss, the norm and every gradient are plain PyTorch's."""

import itertools

import pytest

import jobs
import plain
from families import FAMILIES, SLOW, UNPACKABLE

UNEVEN = plain.documents([41, 3, 17, 48, 2, 26, 9])


def check(config, documents, ranks=1, average="token"):
    jobs.fit(config, ranks)
    loss, norm, gradients = plain.step(config["model"]["name"], documents, average)
    (record,) = jobs.records(config)
    assert record["loss"] == pytest.approx(loss, rel=2e-5)
    assert record["grad_norm"] == pytest.approx(norm, rel=2e-5)
    assert record["target_tokens"] == sum(weight > 0 for d in documents for weight in d["weights"])
    plain.assert_close(jobs.gradients(config), gradients)


# Each family runs in one micro-batch, in several, and on several ranks.
RANKS = zip(FAMILIES, itertools.cycle([(2, 64), (3, 48), (2, 48), (4, 96)]))
LAYOUTS = [
    pytest.param(family, *layout, marks=[pytest.mark.slow] * (family in SLOW or layout in ((1, 512), (4, 96))))
    for family, ranks in RANKS
    for layout in ((1, 512), (1, 48), ranks)
]


@pytest.mark.parametrize(("family", "ranks", "tokens"), LAYOUTS)
def test_every_family_matches_plain_pytorch(setup, family, ranks, tokens):
    config = setup(UNEVEN, family, layout__micro_batch_tokens=tokens, **jobs.KEEP_GRADIENTS)
    check(config, UNEVEN, ranks)
    # A fallback would pass too, so check that each family took the expected path.
    said = jobs.said(config)
    assert said.count("cannot be packed") == (family in UNPACKABLE)
    assert ("Kernels: padded rows" if family in UNPACKABLE else "Kernels: no padding") in said
    assert "chunked loss" in said
    assert "Not using" not in said


@pytest.mark.parametrize("reshard", [False, True])
@pytest.mark.parametrize(("ranks", "replicate"), [(2, 1), (2, 2), jobs.slow(3, 3), jobs.slow(4, 2)])
def test_replicated_sharded_and_both(setup, ranks, replicate, reshard):
    documents = plain.documents([41, 30, 17, 48, 22, 26, 39, 45, 33, 8, 47])
    layout = {"layout__replicate": replicate, "layout__reshard": reshard, "layout__micro_batch_tokens": 48}
    check(setup(documents, **layout, **jobs.KEEP_GRADIENTS), documents, ranks)


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize(("family", "ranks"), [("gemma2", 1), ("granitemoe", 2), ("bloom", 2)])
def test_activation_checkpointing_keeps_the_gradients(setup, family, ranks, recompute):
    layout = {"layout__recompute": recompute, "layout__micro_batch_tokens": 48}
    check(setup(UNEVEN, family, **layout, **jobs.KEEP_GRADIENTS), UNEVEN, ranks)


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 256), (1, 100), (2, 100)])
@pytest.mark.parametrize("average", ["token", "document"])
def test_documents_of_1_and_99_targets_are_weighted_correctly(setup, average, ranks, tokens):
    documents = plain.documents([100, 100], masked=False)
    documents[0]["weights"] = [0] * 99 + [1]
    settings = {"data__seq_len": 100, "layout__micro_batch_tokens": tokens, "objective__average": average}
    check(setup(documents, **settings, **jobs.KEEP_GRADIENTS), documents, ranks, average)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("mixtral", 3), ("bloom", 2), ("lfm2", 2)])
def test_one_row_on_several_ranks(setup, family, ranks):
    check(setup(UNEVEN[:1], family, **jobs.KEEP_GRADIENTS), UNEVEN[:1], ranks)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("average", ["token", "document"])
def test_whole_examples_in_one_row_do_not_see_each_other(setup, average, ranks):
    config = setup(UNEVEN, data__packing="whole", objective__average=average, **jobs.KEEP_GRADIENTS)
    check(config, UNEVEN, ranks, average)
    assert jobs.column(config, "rows") == [4]


@pytest.mark.parametrize(("family", "ranks"), [("gpt2", 1), ("llama", 3), ("bloom", 2)])
def test_concatenated_text_is_cut_into_pieces_that_stand_alone(setup, family, ranks):
    documents = [{"input_ids": d["input_ids"]} for d in plain.documents([70, 27, 5, 18])]
    a, b, c, d = (document["input_ids"] for document in documents)
    pieces = [a[:48], a[48:], b[:26], c, d]  # b's last token begins the third row, and has nothing to predict
    config = setup(documents, family, data__packing="auto", **jobs.KEEP_GRADIENTS)
    check(config, [{"input_ids": ids, "weights": [0] + [1] * (len(ids) - 1)} for ids in pieces], ranks)
    assert jobs.column(config, "tokens") == [120]


@pytest.mark.parametrize("ranks", [1, 2])
def test_frozen_weights_stay_and_the_others_get_their_gradients(setup, ranks):
    config = setup(UNEVEN, model__freeze=["lm_head.*", "*.layers.0.*", "*.q_proj.*"], **jobs.KEEP_GRADIENTS)
    jobs.fit(config, ranks)
    _, _, gradients = plain.step(config["model"]["name"], UNEVEN)
    frozen = [name for name in gradients if "embed" in name or "layers.0" in name or "q_proj" in name]
    plain.assert_close(jobs.gradients(config), {n: g for n, g in gradients.items() if n not in frozen})
    before, after = plain.load(config["model"]["name"]).state_dict(), jobs.stored(config, "model/")
    jobs.assert_identical({name: after[name] for name in frozen}, {name: before[name] for name in frozen})


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_short_last_step_weighs_like_the_others(setup, ranks):
    config = setup(UNEVEN[:1] * 5, train__batch_size=2, optimizer__lr=0)
    jobs.fit(config, ranks)
    loss, norm, _ = plain.step(config["model"]["name"], UNEVEN[:1])
    assert jobs.column(config, "rows") == [2, 2, 1]
    assert jobs.column(config, "loss") == pytest.approx([loss] * 3, rel=2e-5)
    assert jobs.column(config, "grad_norm") == pytest.approx([norm] * 3, rel=2e-5)
