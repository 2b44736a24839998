"""Whole runs against torch's optimizers, the schedules, half precision and skipped steps."""

import math

import pytest
import torch
from safetensors.torch import load_file

from samestep import RunError
from samestep.optim.scaler import LossScaler

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 30, 12])


def plain_run(folder, kind, rates, **options):
    model = plain.load(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer, losses, norms = kind(groups, lr=0.0, **options), [], []
    for step, rate in enumerate(rates):
        loss, _ = plain.loss_of(model, DOCUMENTS[step % 3 * 3 :][:3])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        for group in groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, {name: p.detach() for name, p in model.named_parameters()}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-4}),
        jobs.slow("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-4}),
        jobs.slow("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_a_clipped_run_follows_torch(setup, name, kind, options, ranks):
    config = setup(DOCUMENTS, train__batch_size=3, train__length="2 epochs", data__shuffle=False)
    config["optimizer"] |= {"kind": name, "clip": 0.5, **options}
    config["schedule"] = {"kind": "linear", "warmup": 2}
    jobs.fit(config, ranks)
    rates = [0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025]
    losses, norms, weights = plain_run(config["model"]["name"], kind, rates, **options)
    assert min(norms) > 0.5
    assert jobs.column(config, "lr") == pytest.approx(rates)
    assert jobs.column(config, "epoch") == [0, 0, 0, 1, 1, 1]
    assert jobs.column(config, "loss") == pytest.approx(losses, rel=2e-5)
    assert jobs.column(config, "grad_norm") == pytest.approx(norms, rel=2e-5)
    plain.assert_close(jobs.stored(config, "model/"), weights)


@pytest.mark.parametrize(("ranks", "replicate"), [(1, 1), (2, 1), jobs.slow(2, 2)])
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_half_precision_gradients_are_fp32s_to_rounding(setup, precision, rounding, ranks, replicate):
    layout = {"layout__replicate": replicate, "layout__micro_batch_tokens": 48}
    config = setup(DOCUMENTS, train__precision=precision, **layout, **jobs.KEEP_GRADIENTS)
    jobs.fit(config, ranks)
    loss, norm, gradients = plain.step(config["model"]["name"], DOCUMENTS)
    (record,) = jobs.records(config)
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss, norm), rel=2 * rounding)
    plain.assert_close(jobs.gradients(config), gradients, within=16 * rounding)
    assert "warning" not in jobs.said(config)
    exported = load_file(f"{config['output']}/model/model.safetensors")
    assert {t.dtype for t in exported.values()} == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}


@pytest.mark.parametrize("ranks", [1, jobs.slow(2)])
def test_small_updates_reach_bf16_weights(setup, model_of, tmp_path, ranks):
    plain.load(model_of("llama")).bfloat16().save_pretrained(tmp_path / "bf16")
    settings = {"train__precision": "bf16", "train__length": 100, "optimizer__lr": 1e-5, "schedule__kind": "constant"}
    config = setup(DOCUMENTS[2:3], model__name=str(tmp_path / "bf16"), **settings)
    jobs.fit(config, ranks)
    before, after = plain.load(tmp_path / "bf16").state_dict(), jobs.stored(config, "model/")
    for name in (name for name in after if "norm" in name):
        assert after[name].dtype == torch.float32
        assert 5e-4 < (after[name] - before[name]).abs().median() < 1.1e-3  # Adam moves by about lr a step


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_with_a_gradient_that_is_not_finite_changes_nothing(setup, ranks):
    poison = {"input_ids": [5, 6, 7], "weights": [0, 3e38, 3e38]}
    common = {"train__batch_size": 1, "data__shuffle": False, "schedule__kind": "constant"}
    config = setup([DOCUMENTS[0], poison, DOCUMENTS[2]], **common, objective__average="token")
    clean = setup([DOCUMENTS[0], DOCUMENTS[2]], output="clean", **common)
    assert jobs.fit(config, ranks).skipped_steps == 1
    jobs.fit(clean, ranks)
    first, skipped, last = jobs.records(config)
    assert (skipped["skipped"], skipped["loss"], skipped["grad_norm"]) == (True, None, None)
    assert "skipped" not in first | last
    jobs.assert_identical(jobs.stored(config), jobs.stored(clean))
    assert "1 of 3 steps were skipped" in jobs.said(config)


@pytest.mark.parametrize(("length", "in_a_row"), [(50, 20), (6, 5)])
def test_a_diverged_run_fails_and_exports_nothing(setup, tmp_path, length, in_a_row):
    config = setup(DOCUMENTS, optimizer__lr=1e30, train__length=length, checkpoint__every=2)
    with pytest.raises(RunError, match=f"{in_a_row} steps in a row"):
        jobs.fit(config)
    assert all(tensor.isfinite().all() for tensor in jobs.stored(config).values())
    assert not (tmp_path / "run" / "model").exists()


def test_fp16_lowers_its_scale_until_the_gradients_fit(setup, model_of, tmp_path):
    model = plain.load(model_of("qwen3"))
    model.lm_head.weight.data *= 300
    model.save_pretrained(tmp_path / "steep")
    settings = {"train__precision": "fp16", "train__length": 12, "optimizer__lr": 0}
    config = setup(DOCUMENTS[1:2], model__name=str(tmp_path / "steep"), **settings)
    skipped = jobs.fit(config).skipped_steps
    assert 0 < skipped < 12
    assert jobs.stored(config)["scaler/scale"] == 2.0 ** (12 - skipped)
    assert jobs.column(config, "grad_norm")[-1] == pytest.approx(
        plain.step(tmp_path / "steep", DOCUMENTS[1:2])[1], rel=0.02
    )


def test_the_scale_grows_after_a_stretch_without_overflow():
    scaler = LossScaler(torch.device("cpu"), enabled=True)
    scales = []
    for overflowed in [False] * 500 + [True] + [False] * 1000:
        scaler.update(torch.tensor(overflowed))
        scales.append(math.log2(scaler.scale))
    assert scales == [12] * 500 + [11] * 1000 + [12]


@pytest.mark.parametrize("count", [2**15, 2**22])
def test_the_first_scale_keeps_the_small_gradients_of_a_large_step(count):
    # What cross-entropy sends back to each logit of a large vocabulary.
    probabilities = torch.randn(128_000, generator=torch.Generator().manual_seed(0)).mul(2).softmax(0)

    def lost(scale):
        return ((probabilities * (scale / count)).half() == 0).float().mean()

    assert lost(LossScaler(torch.device("cpu"), enabled=True).scale_for(count)) < 0.02
    assert lost(2.0**12) > 0.1


def test_the_first_scale_follows_the_steps_count_and_a_resumed_run_keeps_its_own(setup):
    documents = [{"input_ids": [3 + (row * at) % 90 for at in range(48)]} for row in range(50)]
    config = setup(documents, train__precision="fp16", train__length=2, optimizer__lr=0)
    jobs.fit(config, stop_at=1)
    assert jobs.stored(config)["scaler/scale"] == 2**13  # for 2,350 targets
    scaler = LossScaler(torch.device("cpu"), enabled=True)
    for name, tensor in scaler.tensors().items():
        tensor.copy_(jobs.stored(config)[name])
    assert scaler.scale_for(10**6) == 2**13


def test_a_scale_that_is_low_for_the_step_grows_ten_times_as_fast():
    scaler = LossScaler(torch.device("cpu"), enabled=True)
    scales = []
    for overflowed in [True] * 5 + [False] * 1200:
        scaler.scale_for(torch.tensor(2.0**20))
        scaler.update(torch.tensor(overflowed))
        scales.append(math.log2(scaler.scale))
    assert scales == [20, 19, 18, 17] + [16] * 100 + [17] * 100 + [18] * 1000 + [19]


def test_a_broken_fused_optimizer_is_replaced(setup, monkeypatch):
    good, config = setup(DOCUMENTS, output="good", train__length=2), setup(DOCUMENTS, train__length=2)
    for each in (good, config):
        each["optimizer"]["eps"] = 1e-4
    jobs.fit(good)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *arguments, **options: None)
    jobs.fit(config)
    assert "Not using the fused optimizer" in jobs.said(config)
    plain.assert_close(jobs.stored(config, "model/"), jobs.stored(good, "model/"))
