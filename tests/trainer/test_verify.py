from unittest import mock

import pytest

from samestep.config import load_config
from samestep.parallel.collectives import Group
from samestep.trainer import verify as compare

import jobs
from layouts import UNEVEN


@pytest.mark.slow
def test_the_command_needs_only_a_model(model_of, tmp_path):
    words = [f"model.name={model_of('deep_moe')}", "layout.pipeline=2", "layout.device=cpu", "--nproc", 2]
    done = jobs.command("verify", *words, cwd=tmp_path)
    assert "takes the same step as plain PyTorch" in done.stdout
    assert done.stdout.count("mlp.experts.down_proj\n") == 4
    assert list(tmp_path.iterdir()) == []


def verdict(config, broken=False, largest=compare._LARGEST_PARAMETERS):
    forgetful = (lambda *_, **__: None) if broken else Group.all_reduce_coalesced_
    with (
        mock.patch.object(Group, "all_reduce_coalesced_", forgetful),
        mock.patch.object(compare, "_LARGEST_PARAMETERS", largest),
    ):
        return compare.verify(load_config(config), steps=2)


def test_a_wrong_gradient_is_named_although_the_loss_is_right(setup):
    found = jobs.on_ranks(2, verdict, setup(UNEVEN, layout__pipeline=2), True)[1]
    assert not found.agrees
    assert abs(found.losses[0][0] - found.losses[0][1]) < 1e-5
    assert max(found.differences, key=found.differences.get) in ("model.embed_tokens.weight", "model.norm.weight")


def test_a_large_model_is_shrunk_and_dropout_is_left_out(setup):
    settings = {"model__overrides": {"attention_dropout": 0.5}, "model__lora": {"rank": 2, "dropout": 0.5}}
    settings["model__keep_trainable"] = ["layers 5-6"]
    found = jobs.on_ranks(2, verdict, setup(UNEVEN, "deep", layout__tensor=2, **settings), False, 1000)[0]
    assert found.agrees
    assert len(found.differences) == 2 * 7 * 2  # blocks, linear layers, halves of an adapter
