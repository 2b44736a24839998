"""A user's module, data and loss, against a plain PyTorch loop."""

import multiprocessing
import random
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from samestep import Callback, InputError, Trainer

import jobs
import plain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.rare, self.never, self.head = nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(2, 2), nn.Linear(5, 1)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, rare):
        hidden = self.body(x).tanh()
        if rare.any():
            hidden = hidden + self.rare(hidden) * rare[:, None]
        return self.head(hidden)[:, 0] * self.gain


def items(count=7):
    values = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    return [{"in": (row[:4], at == 1), "y": row[4], "scored": at % 3 != 1} for at, row in enumerate(values)]


def squared(model, batch):
    return ((model(*batch["in"]) - batch["y"]).square() * batch["scored"]).sum(), batch["scored"].sum()


def two_losses(model, batch):
    return {"fit": squared(model, batch), "size": model(*batch["in"]).abs().sum()}


def two_counts(batch):
    return {"fit": batch["scored"].sum(), "size": len(batch["y"])}


def above_zero(model, batch):
    return {"above": ((model(*batch["in"]) > 0).sum(), len(batch["y"]))}


def settings(folder, **sections):
    optimizer = {"lr": 0.05, "weight_decay": 0, "clip": 0.5}
    base = {"train": {"batch_size": 3, "length": "2 epochs"}, "optimizer": optimizer, "data": {"shuffle": False}}
    base |= {"schedule": {"kind": "constant"}, "layout": {"device": "cpu"}, "log": {"to": []}}
    return {"output": str(folder)} | base | {key: base.get(key, {}) | value for key, value in sections.items()}


def reference(named):
    model, data, losses, norms = Net(), items(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.9, 0.95), weight_decay=0)
    for first in (0, 3, 6) * 2:
        batch = torch.utils.data.default_collate(data[first : first + 3])
        total, count = squared(model, batch)
        loss = total / count + (model(*batch["in"]).abs().mean() if named else 0)
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses, norms


def train(config, named, stop_at=None):
    model, loss = Net(), {"loss": two_losses, "count": two_counts} if named else {"loss": squared}
    trainer = Trainer(config, model=model, train_data=items(), eval_data={"dev": items(5)}, metrics=above_zero, **loss)
    trainer.fit(stop_at=stop_at)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("ranks", "layout", "named"),
    [
        (1, {}, False),
        (1, {"micro_batch_rows": 1}, True),
        (2, {"micro_batch_rows": 1}, False),
        (2, {"replicate": 2}, True),
    ],
)
def test_any_layout_takes_plain_pytorchs_steps_whatever_a_rank_leaves_unused(tmp_path, ranks, layout, named):
    config = settings(tmp_path, layout=layout, eval={"train_rows": 7})
    model, losses, norms = reference(named)
    jobs.on_ranks(ranks, train, config, named, 2)
    for weights in jobs.on_ranks(ranks, train, config, named):
        plain.assert_close(weights, model.state_dict())
    plain.assert_close(load_file(tmp_path / "model" / "model.safetensors"), model.state_dict())
    assert jobs.column(config, "loss") == pytest.approx(losses, rel=1e-5)
    assert jobs.column(config, "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert ("loss/size" in jobs.records(config)[0]) == named

    dev, seen = jobs.records(config, "eval")
    for record, data in [(dev, items(5)), (seen, items())]:
        batch = torch.utils.data.default_collate(data)
        total, count = squared(model, batch)
        assert record["loss/fit" if named else "loss"] == pytest.approx((total / count).item(), rel=1e-4)
        assert record["above"] == (model(*batch["in"]) > 0).sum().item() / len(data)
    assert (seen["set"], dev["gap"]) == ("train_sample", dev["loss"] - seen["loss"])
    plain.assert_close(train(settings(tmp_path), named), model.state_dict())  # a finished run gives its weights


class Noisy:
    def __len__(self):
        return 7

    def __getitem__(self, at):
        return items()[at] | {"y": torch.randn(()) + random.random()}


class Stream:
    def __iter__(self):
        return (Noisy()[at] for at in range(7))


@pytest.mark.parametrize("data", [Noisy, Stream])
def test_random_data_is_the_same_with_workers_and_after_a_resume(tmp_path, data):
    def run(name, workers, *stops):
        config = settings(
            tmp_path / name, data={"shuffle": True}, train={"length": 7}, layout={"loader_workers": workers}
        )
        for stop in (*stops, None):
            state = Trainer(config, model=Net(), train_data=data(), loss=squared).fit(stop_at=stop)
        return state, jobs.stored(config), jobs.column(config, "loss")

    before = random.getstate()
    whole, resumed = run("whole", 0), run("resumed", 2, 4)
    assert random.getstate() == before
    jobs.assert_identical(whole[1], resumed[1])
    assert (whole[0], whole[2]) == (resumed[0], resumed[2])
    assert (whole[0].epoch, whole[0].rows) == ((2, 17) if data is Noisy else (3, 21))


def test_each_epoch_has_every_item_once_in_an_order_of_its_own(tmp_path):
    seen = []

    def collate(numbers):
        seen.extend(numbers)
        return torch.ones(len(numbers), 2)

    config = settings(tmp_path, data={"shuffle": True})
    loss = lambda model, x: (model(x).sum(), len(x))  # noqa: E731
    Trainer(config, model=nn.Linear(2, 1), train_data=range(10), collate=collate, loss=loss).fit()
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]


@pytest.mark.parametrize("given", ["model", "data", "both", "stream"])
def test_a_language_model_or_its_records_may_be_given_alone(setup, given):
    records = plain.documents([9, 3, 14], masked=given != "both")
    config = setup(records, **jobs.KEEP_GRADIENTS)
    folder, parts = config["model"]["name"], {}
    if given in ("model", "both"):
        parts["model"] = plain.load(config.pop("model")["name"])
    if given != "model":
        del config["data"]["train"]
        parts["train_data"] = iter(records) if given == "stream" else records
    if given == "both":  # the model's own loss, a mean, in passes of unequal counts
        parts["train_data"] = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in records]
        config["layout"]["micro_batch_rows"] = 2
    assert Trainer(config, **parts).fit().tokens == 26
    loss, _, gradients = plain.step(folder, records)
    assert jobs.column(config, "loss") == pytest.approx([loss], rel=1e-5)
    plain.assert_close(jobs.gradients(config), gradients)
    exported = plain.load(Path(config["output"], "model"))
    jobs.assert_identical(dict(exported.named_parameters()), jobs.stored(config, "model/"))


def normalised(config, stop_at=None):
    torch.manual_seed(torch.distributed.get_rank())  # rank 0's weights count
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1))
    data = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    Trainer(config, model=model, train_data=data, loss=lambda m, x: (m(x).square().sum(), len(x))).fit(stop_at=stop_at)
    return model.state_dict()


def test_buffers_dropout_freezing_and_bf16_resume_exactly_when_sharded(tmp_path):
    sections = {
        "train": {"batch_size": 8, "precision": "bf16"},
        "model": {"freeze": "0.bias"},
        "optimizer": {"kind": "muon"},
    }
    whole, other = jobs.on_ranks(2, normalised, settings(tmp_path / "a", **sections))
    jobs.on_ranks(2, normalised, config := settings(tmp_path / "b", **sections), 1)
    jobs.assert_identical(jobs.on_ranks(2, normalised, config)[1], whole)
    jobs.assert_identical(other, whole)
    torch.manual_seed(0)
    assert torch.equal(whole["0.bias"], nn.Linear(4, 3).bias) and whole["1.num_batches_tracked"] == 4


@pytest.mark.parametrize(
    ("sections", "parts", "message"),
    [
        ({"layout": {"tensor": 2}}, {}, "layout.tensor = 2 is not possible"),
        ({"layout": {"recompute": "full"}}, {}, "layout.recompute = full does not apply"),
        ({"train": {"length": "100 tokens"}}, {}, "tokens are not known"),
        ({"train": {"length": "auto"}}, {"train_data": Stream()}, "may be endless"),
        ({"train": {"length": 5}}, {"train_data": iter(items())}, "has run out"),
        ({}, {"train_data": torch.utils.data.DataLoader(items())}, "dataset of single items"),
        ({}, {"loss": lambda model, batch: squared(model, batch)[0]}, r"two numbers, \(sum, count\)"),
        ({}, {"loss": lambda model, batch: dict.fromkeys("ab", squared(model, batch))}, "need Trainer's count="),
        ({}, {"loss": lambda model, batch: (squared(model, batch)[0], -1)}, "cannot be negative"),
        ({}, {"loss": lambda model, batch: (squared(model, batch)[0], model.gain)}, "no gradient, not"),
        ({}, {"count": lambda batch: 5}, "count gave 5 for the loss, and loss 2"),
        ({}, {"loss": None, "model": nn.Linear(2, 2), "train_data": torch.ones(3, 2)}, "returns no loss"),
        ({}, {"callbacks": [print]}, "a callback is"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, sections, parts, message):
    with pytest.raises(InputError, match=message):
        Trainer(
            settings(tmp_path, **sections), **{"model": Net(), "train_data": items(), "loss": squared} | parts
        ).fit()


def test_the_example_learns(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
    assert example["main"](str(tmp_path)).best["hits"]["value"] > 0.9


def test_importing_changes_no_global_setting():
    script = """
import gc, logging, os, random, signal, warnings
import numpy, torch, torch._dynamo, torch.distributed.checkpoint, transformers.modeling_utils, transformers.generation
def settings():
    return (
        dict(os.environ), logging.root.level, list(logging.root.handlers), random.getstate(), gc.isenabled(),
        numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), torch.get_num_threads(),
        torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_deterministic_debug_mode(),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), transformers.logging.get_verbosity(),
    )
before = settings()
from samestep import *
assert settings() == before, [pair for pair in zip(before, settings()) if pair[0] != pair[1]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_loss_of_ones_own_tunes_the_configs_model_with_lora(setup):
    def loss(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        losses = F.cross_entropy(logits.transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
        return (losses * batch["weights"][:, 1:]).sum(), batch["weights"].sum()

    records = plain.documents([9, 3, 14])
    own, usual = (setup(records, output=name, model__lora={"rank": 2}, train__length=2) for name in ("own", "usual"))
    for stop_at in (1, None):
        Trainer(own, loss=loss).fit(stop_at=stop_at)
    jobs.fit(usual)
    assert jobs.column(own, "loss") == pytest.approx(jobs.column(usual, "loss"), rel=1e-5)
    assert jobs.stored(own).keys() == jobs.stored(usual).keys()
    assert Path(own["output"], "model", "adapter_model.safetensors").exists()


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float32), ("bf16", torch.bfloat16)])
def test_half_precision_and_half_precision_weights_follow_fp32(tmp_path, precision, dtype):
    config, model = settings(tmp_path, train={"precision": precision}), Net().to(dtype)
    Trainer(config, model=model, train_data=items(), loss=squared).fit()
    assert jobs.column(config, "grad_norm")[0] == pytest.approx(reference(False)[2][0], rel=0.03)
    jobs.assert_identical(model.state_dict(), {n: t.to(dtype) for n, t in jobs.stored(config, "model/").items()})


class Corrupt(Noisy):
    def __getitem__(self, at):
        if at == 4:
            raise OSError("corrupt image")
        return items()[at]


def fails_in_evaluation(model, batch):
    raise OSError("corrupt image")


@pytest.mark.parametrize("parts", [{"train_data": Corrupt()}, {"eval_data": items(), "metrics": fails_in_evaluation}])
def test_an_error_leaves_no_worker_behind(tmp_path, parts):
    config, before = settings(tmp_path, layout={"loader_workers": 1}), set(multiprocessing.active_children())
    with pytest.raises(OSError, match="corrupt image") as held:  # as an uncaught one is, until Python exits
        Trainer(config, **{"model": Net(), "train_data": items(), "loss": squared} | parts).fit()
    left = set(multiprocessing.active_children()) - before
    for worker in left:
        worker.kill()
    assert held.tb and not left


def test_a_module_that_peft_has_wrapped_exports_an_adapter(tmp_path):
    import peft

    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["3"]))
    model.base_model.model[2].bias.requires_grad_(True)
    data, loss = torch.randn(6, 4), lambda model, x: (model(x).square().sum(), len(x))
    trainer = Trainer(settings(tmp_path / "run"), model=model, train_data=data, loss=loss)
    trainer.fit()
    export = tmp_path / "run" / "model"
    assert torch.equal(peft.PeftModel.from_pretrained(base(), export).eval()(data), model.eval()(data))
    assert not any((export / name).exists() for name in ("config.json", "model.safetensors", "adapter_names.json"))
    with pytest.raises(InputError, match="merge_and_unload"):
        trainer.export(tmp_path / "merged", merge=True)


def test_a_prediction_for_one_row_is_not_taken_for_a_count(tmp_path):
    class Both(Net):
        def forward(self, x, y):
            guess = super().forward(x, torch.tensor(False))
            return F.mse_loss(guess, y), guess

    data, config = [(each["in"][0], each["y"]) for each in items(3)], settings(tmp_path, layout={"micro_batch_rows": 1})
    Trainer(config, model=Both(), train_data=data).fit()
    expected = Both()(*torch.utils.data.default_collate(data))[0].item()
    assert jobs.column(config, "loss")[0] == pytest.approx(expected, rel=1e-5)


def test_a_random_loss_and_a_sampled_iterable_resume_exactly(tmp_path):
    class Turning:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return (items()[(at + self.epoch) % 7] for at in range(12))

    def loss(model, batch):
        return squared(model, batch | {"y": batch["y"] + np.random.rand() + random.random()})

    def run(name, evaluation, *stops):
        config = settings(tmp_path / name, train={"length": 8}, eval=evaluation)
        for stop in (*stops, None):
            Trainer(config, model=Net(), train_data=Turning(), eval_data=items(), loss=loss).fit(stop_at=stop)
        return jobs.column(config, "loss")

    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    assert run("whole", {}) == run("resumed", {"every": 1, "train_rows": 2}, 2)
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before


def capped():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 3, max_norm=0.5), nn.Linear(3, 1))


def clamped(config, stop_at):
    class Clamps(Callback):
        def on_step_end(self, state, requests):
            model[1].weight.data.clamp_(-0.05, 0.05)

    model, loss = capped(), lambda model, ids: (model(ids).square().sum(), len(ids))
    Trainer(config, model=model, train_data=torch.arange(5), loss=loss, callbacks=[Clamps()]).fit(stop_at=stop_at)


def test_changes_in_place_hold_when_sharded_and_resumed(tmp_path):
    config, model = settings(tmp_path, optimizer={"clip": None}, layout={"shard": 2}), capped()
    for stop_at in (1, None):
        jobs.on_ranks(2, clamped, config, stop_at)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.9, 0.95), weight_decay=0)
    for ids in torch.arange(5).split(3) * 2:
        model(ids).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        model[1].weight.data.clamp_(-0.05, 0.05)
    plain.assert_close(jobs.stored(config, "model/"), model.state_dict())


def test_groups_and_muon_take_a_vision_model(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = ViTForImageClassification(ViTConfig(**sizes, image_size=4, patch_size=2))
    config = settings(tmp_path, optimizer={"kind": "muon", "groups": [{"match": "classifier.*", "lr": 0.1}]})
    Trainer(config, model=model, train_data=[{"pixel_values": torch.randn(3, 4, 4), "labels": 1}] * 3).fit()
    first, second = jobs.column(config, "loss")
    assert second < first


def test_freezing_ends_with_the_run_and_unfreezing_within_it_is_refused(tmp_path):
    class Unfreezes(Callback):
        def on_step_end(self, state, requests):
            model.gain.requires_grad_(True)

    model = Net()
    parts = {"model": model, "train_data": items(), "eval_data": items(), "loss": squared}
    trainer = Trainer(settings(tmp_path / "a", model={"freeze": "gain"}), **parts)
    for call in (trainer.fit, trainer.evaluate):
        call()
        assert model.gain == 1.5 and model.gain.requires_grad
    with pytest.raises(InputError, match="gain was frozen when the run began"):
        Trainer(settings(tmp_path / "b", model={"freeze": "gain"}), **parts, callbacks=[Unfreezes()]).fit()


def _limited(rows):
    """A loss for which a micro-batch of more than `rows` runs out of memory, after a first one has left gradients."""
    calls = []

    def loss(model, batch):
        calls.append(len(batch["y"]))
        if len(calls) > 1 and len(batch["y"]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")
        return squared(model, batch)

    return loss


def _popping(batch):
    """A collate function that changes its items."""
    return torch.utils.data.default_collate([{key: item.pop(key) for key in list(item)} for item in batch])


@pytest.mark.parametrize("iterable", [False, True])
def test_a_step_that_runs_out_of_memory_is_taken_again_with_fewer_rows(tmp_path, iterable):
    models, train = (Net(), Net()), {"batch_size": 8, "length": 3}
    for name, model, rows in zip("ab", models, (1, 8), strict=True):
        config = settings(tmp_path / name, train=train, layout={"device": "cpu", "micro_batch_rows": 4})
        parts = {"train_data": iter(items(24)), "collate": _popping} if iterable else {"train_data": items(24)}
        Trainer(config, model=model, loss=_limited(rows), **parts).fit()
        assert jobs.said(config).count("Out of memory: taking the step again") == 2 * (rows == 1)
    plain.assert_close(*(dict(model.named_parameters()) for model in models))


def _verdict(config, parts):
    model = Net()
    verdict = Trainer(config, model=model, train_data=items(), **parts).verify()
    jobs.assert_identical(model.state_dict(), Net().state_dict())
    return verdict


def _mean_as_sum(model, batch):
    return model(*batch["in"]).square().mean(), len(batch["y"])


@pytest.mark.parametrize(
    ("ranks", "parts", "agrees"),
    [
        (2, {"loss": two_losses, "count": two_counts}, True),
        (1, {"loss": squared}, True),
        (1, {"loss": _mean_as_sum}, False),
    ],
)
def test_verify_finds_a_loss_that_depends_on_the_micro_batch(tmp_path, ranks, parts, agrees):
    verdict = jobs.on_ranks(ranks, _verdict, settings(tmp_path / "run"), parts)[0]
    assert verdict.agrees == bool(verdict) == agrees
    assert {"body.weight", "rare.weight", "gain"} <= verdict.differences.keys()
    assert not (tmp_path / "run").exists()
