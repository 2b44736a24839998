"""GRPO against plain PyTorch and against TRL, on the samples that the reward function saw."""

import pytest
import sampled
from sampled import gradients_at, gradients_of, groups_of, plain_loss

import jobs
import plain
from layouts import named, processes

OFF_POLICY = {"steps_per_round": 2, "kl_weight": 0.3, "clip_low": 0.02, "clip_high": 0.04}


@pytest.fixture
def grpo(setup, tmp_path):
    return lambda *arguments, **settings: sampled.grpo(setup, tmp_path, *arguments, **settings)


def model_at(config, step=0):
    model = plain.load(config["model"]["name"])
    assert not step or not model.load_state_dict(jobs.stored(config, "model/", step=step), strict=False).unexpected_keys
    return model


def assert_plain_step(config, step, groups, options=None, old=None):
    model, temperature = model_at(config, step - 1), config["sampling"].get("temperature", 1.0)
    loss = plain_loss(model, groups, options, old=old, initial=model_at(config), temperature=temperature)
    documents = [{"input_ids": prompt + answer} for group in groups for prompt, answer, _ in group]
    balancing = getattr(model.config, "router_aux_loss_coef", 0)
    total = loss + balancing * plain.imbalance(model, documents)[0] if balancing else loss
    plain.assert_close(gradients_at(config, step), gradients_of(total, model))
    assert jobs.column(config, "loss")[step - 1] == pytest.approx(loss.item(), rel=2e-5, abs=2e-7)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"micro_batch_tokens": 48}),  # less than a group
        jobs.slow("gemma2", {}),  # its logits are capped
        ("bloom", {}),  # padded
        ("llama", {"shard": 2}),
        jobs.slow("llama", {"replicate": 3}),
        jobs.slow("llama", {"tensor": 2, "context": 2, "pipeline": 2}),
        jobs.slow("deep_moe", {"shard": 2, "expert": 2, "reshard": True}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs_on_and_off_policy(grpo, family, layout):
    settings = {"train__length": 2, "optimizer__lr": 0.1, "sampling__temperature": 0.6}
    config = grpo(family, layout, options=OFF_POLICY, **settings)
    jobs.fit(config, processes(layout))
    groups = groups_of(config)
    assert_plain_step(config, 1, groups[:4], OFF_POLICY)
    assert_plain_step(config, 2, groups[4:], OFF_POLICY, old=model_at(config))
    first, second = jobs.records(config)
    assert first["clipped"] == 0 < second["clipped"] < 1
    assert first["kl"] < 1e-9 < second["kl"]
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-5


def test_the_defaults_give_plain_pytorchs_gradient(grpo, write):
    config = grpo(data__eval=write("held.jsonl", sampled.PROMPTS))
    jobs.fit(config)
    assert_plain_step(config, 1, groups_of(config))
