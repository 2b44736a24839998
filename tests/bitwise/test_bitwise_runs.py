"""A bitwise run's resumes, its replay, the check between its ranks, and what it refuses."""

import random
from pathlib import Path
from unittest import mock

import pytest
import same_bits
import torch
import torch.distributed as dist
from same_bits import configure
from transformers.models.llama.modeling_llama import LlamaMLP

from samestep import Callback, InputError, RunError, Trainer
from samestep.config import load_config
from samestep.planner.cluster import Cluster
from samestep.planner.report import Plan
from samestep.trainer import bitwise

import jobs
from jobs import slow

SAVING = {"train__length": 6, "checkpoint__every": 2}


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_a_run_that_is_killed_and_resized_at_random_exports_the_same_bytes(setup, seed):
    settings = {"model__overrides": {"attention_dropout": 0.1}, "train__length": 16, "checkpoint__every": 3}
    same_bits.fit(reference := configure(setup, "reference", **settings))
    config, draw = configure(setup, **settings), random.Random(seed)
    *killed, last = draw.sample([1, 2, 3, 4], 3)
    for ranks, step in zip(killed, (draw.randrange(4, 7), draw.randrange(8, 12)), strict=True):
        layout = {"replicate": draw.choice([n for n in (1, 2, 3) if ranks % n == 0]), "reshard": draw.random() < 0.5}
        layout |= {"recompute": draw.choice(["none", "full"]), "micro_batch_tokens": draw.randrange(48, 500)}
        with jobs.Job(ranks, jobs.fit, config | {"layout": config["layout"] | layout}) as job:
            job.until(lambda step=step: jobs.last_step(config) >= step)
    assert not Path(config["output"], "model").exists()
    jobs.fit(config, last)
    same_bits.assert_same(config, reference)


def test_the_size_the_kernels_and_the_model_axes_are_in_the_recipe(setup):
    jobs.fit(configure(setup), stop_at=1)
    with pytest.raises(InputError, match=r"(?s)train.micro_batch_tokens: 64 -> 2048.*layers: auto -> plain"):
        jobs.fit(configure(setup, train__micro_batch_tokens="auto", layout__kernels={"layers": "plain"}))
    with pytest.raises(InputError, match=r"layout\.tensor: 1 -> 2"):
        jobs.fit(configure(setup, layout__tensor=2))
    with pytest.raises(InputError, match=r"train\.bitwise: True -> False"):
        jobs.fit(configure(setup, train__bitwise=False, train__micro_batch_tokens="auto"))
    with mock.patch.object(bitwise, "version", lambda package: "9.9"):
        jobs.fit(config := configure(setup, train__cross_check_every=5))
    assert "from other hardware or software (transformers" in jobs.said(config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("layout.compile", True),
        ("layout.tensor", "auto"),
        ("layout.expert", 2),
        ("layout.pipeline_schedule", "zero_bubble"),
        ("layout.pipeline_chunks", 2),
        ("layout.reduce_dtype", "bf16"),
        ("layout.offload", True),
        ("layout.kernels.attention", "flex"),
        ("layout.blocks", "layers.*"),
    ],
)
def test_a_setting_that_cannot_keep_the_promise_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"train.bitwise does not work with {key}"):
        load_config(None, ["train.bitwise=true", f"{key}={value}"])


def test_a_key_that_would_be_ignored_is_refused(setup):
    with pytest.raises(InputError, match=r"cross_check_every needs train\.bitwise"):
        load_config(None, ["train.cross_check_every=10"])
    with pytest.raises(InputError, match=r"train\.micro_batch_rows is for a model with a processor"):
        jobs.fit(configure(setup, train__micro_batch_rows=2))


def test_a_plan_keeps_the_recipes_size_and_axes_and_does_not_compile(setup):
    config = load_config(configure(setup, train__micro_batch_tokens=96, layout__device="auto", train__batch_size=64))
    layouts = [candidate.layout for candidate in Plan.of(config, Cluster.named("h100", 4, 8)).candidates]
    found = {(layout.micro_batch_tokens, layout.degrees.splits_the_model, layout.compile) for layout in layouts}
    assert found == {(96, False, False)}


def test_verify_compares_a_bitwise_run_with_plain_pytorch(setup):
    assert Trainer(configure(setup)).verify(steps=1)


def test_rope_that_remembers_earlier_micro_batches_is_refused(setup):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    with pytest.raises(InputError, match="dynamic RoPE"):
        jobs.fit(configure(setup, model__overrides=rope))


def _files(config):
    return {path: path.stat().st_mtime_ns for path in Path(config["output"]).rglob("*")}


class _ChangeTheRate(Callback):
    def __init__(self, config):
        self.file = Path(config["output"], "control.yaml")

    def on_step_start(self, state):
        if state.step == 4:
            self.file.write_text("optimizer: {lr: 0.003}")


def test_a_replay_on_other_devices_agrees_and_changes_nothing(setup):
    config = configure(setup, layout__shard=2, **SAVING)
    jobs.fit(config, 2, callbacks=[_ChangeTheRate(config)])
    assert jobs.records(config, "control")[0]["step"] == 5
    before = _files(config)
    done = jobs.forked_command("verify", config["output"], "--replay")
    assert (
        f"Steps 5 to 6 give the same bits. The hash of the weights is {same_bits.weights_hash(config)}" in done.stdout
    )
    assert _files(config) == before


class _FlipOneBit(Callback):
    """After the norm has been taken, as a faulty update would."""

    def on_before_update(self, state, gradients):
        if state.step == 3:
            gradient = gradients["model.norm.weight"]
            gradient[0] = -gradient[0]


def test_a_replay_names_the_first_step_that_differs(setup):
    config = configure(setup, train__length=6, checkpoint__weights_every=1)
    jobs.fit(config, callbacks=[_FlipOneBit()])  # its only checkpoint is the last, so the replay begins at step 1
    done = jobs.forked_command("verify", config["output"], "--replay", status=1)
    assert "step 4 is the first that differs: weights_checksum was" in done.stderr
    with pytest.raises(InputError, match="A replay needs the recipe"):
        Trainer(config | {"seed": 77}).replay()
    Path(config["output"], "metrics.jsonl").unlink()
    assert "after step 6, the checkpoint differs in model/" in Trainer(config).replay().summary


def test_only_a_bitwise_run_with_a_checkpoint_is_replayed(setup):
    with pytest.raises(InputError, match="nothing to replay"):
        Trainer(configure(setup)).replay()
    with pytest.raises(InputError, match=r"did not train with train\.bitwise"):
        Trainer(setup(same_bits.DOCUMENTS)).replay()


def _fit_with_a_faulty_rank(config, rank, first_step):
    real, faulty = LlamaMLP.forward, []

    def forward(self, hidden):
        output = real(self, hidden)
        if faulty:
            output.register_hook(lambda gradient: torch.nextafter(gradient, gradient * 2))
        return output

    class Break(Callback):
        def on_step_start(self, state):
            faulty.extend([True] * (dist.get_rank() == rank and state.step + 1 == first_step))

    with mock.patch.object(LlamaMLP, "forward", forward):
        Trainer(config, callbacks=[Break()]).fit()


def test_a_faulty_rank_stops_the_run_and_the_last_good_checkpoint_is_kept(setup):
    same_bits.fit(reference := configure(setup, "reference", train__length=10))
    saving = {"checkpoint__every": 2, "checkpoint__keep": 1, "checkpoint__background": False}
    config = configure(setup, train__length=10, train__cross_check_every=4, **saving)
    with pytest.raises(RunError, match=r"before step 9, rank 0 .* and rank 2 .* 2 of 3 ranks .* resume\.step=4"):
        jobs.on_ranks(3, _fit_with_a_faulty_rank, config, 2, 6)
    assert jobs.saved_steps(config) == [4, 8]
    jobs.fit(config | {"resume": {"step": 4}}, 2)
    same_bits.assert_same(config, reference)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_ranks_are_compared_with_those_that_hold_the_same_part_of_the_model(setup, axis):
    config = configure(setup, train__cross_check_every=1, **{f"layout__{axis}": 2})
    with pytest.raises(RunError, match=r"before step 2, rank . .* different bits"):
        jobs.on_ranks(4, _fit_with_a_faulty_rank, config, 3, 2)


@pytest.mark.slow
def test_smollm_gives_one_hash_on_two_threads_and_on_two_processes(tmp_path, smollm, shared_data):
    config = {
        "output": str(tmp_path / "threads"),
        "model": {"name": smollm},
        "data": {"train": str(shared_data / "messages_multiturn.jsonl")},
        "train": {"bitwise": True, "length": 2, "batch_size": 2},
        "layout": {"device": "cpu"},
        "log": {"to": []},
    }
    same_bits.fit(config, threads=2)
    same_bits.fit(other := same_bits.on_layout(config, {"shard": 2}))
    assert same_bits.weights_hash(other) == same_bits.weights_hash(config)
    assert jobs.results(other, any_layout=True) == jobs.results(config, any_layout=True)
