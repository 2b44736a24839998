"""What each option saves, what `auto` chooses, and what happens when memory runs out."""

import contextlib
import math
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from samestep import Callback, RunError
from samestep.config import load_config, schema
from samestep.engine import hardware
from samestep.models.architecture import Architecture
from samestep.planner.autotune import Candidates, Prediction
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.job import Job, Sizes
from samestep.planner.trial import saved_per_token
from samestep.trainer.build import same_hardware_signature

import building
import jobs
import plain
from layouts import UNEVEN, configure, memory_for, processes


def bytes_per_token(config):
    setup, _ = building.setup_of(config)
    return saved_per_token(setup.engine, *map(setup.autotuner.trial_batch, (48, 96)), 1)


@pytest.mark.slow
def test_activations_fall_with_each_option(setup):
    def kept(**layout):
        return max(jobs.on_ranks(processes(layout), bytes_per_token, configure(setup, "llama", layout)))

    whole, selective, operations, full = (kept(recompute=how) for how in ("none", "selective", "operations", "full"))
    assert whole > 1.4 * max(selective, operations)
    assert min(selective, operations) > 2 * full
    assert kept(recompute="selective", recompute_every=1) == full
    assert kept(context=2) < 1.1 * whole / 2
    assert kept(context=3) < 1.1 * whole / 3
    assert kept(tensor=2) < 0.9 * kept(tensor=2, sequence_parallel=False) < whole


def candidates_for_7b(cluster, rows):
    config = load_config({"train": {"batch_size": rows}})
    job = Job(config, Architecture(LlamaConfig(), None, ""), cluster, "bf16", 4096, compile=True)
    return Candidates.of(job, Sizes.of(job.meta_model(), config))


def test_the_formula_gives_up_speed_only_as_memory_runs_short():
    candidates = candidates_for_7b(Cluster.named("h100", 8), rows=64)
    cost = candidates.sizes.cost
    assert cost.flops_per_token + cost.flops_per_target == 6 * (cost.parameters - 32000 * 4096 - 65 * 4096)

    def chosen(gib):
        job = replace(candidates.job, cluster=Cluster.detected("H100", gib * GIB, 8, 8))
        layout = replace(candidates, job=job).by_formula()
        assert (layout.replicate, layout.shard, layout.compile) == (1, 8, True)
        return layout.micro_batch_tokens, layout.reshard, layout.recompute

    assert chosen(math.inf) == (16384, False, "none")
    assert chosen(68)[1:] == (True, "none")
    assert chosen(1) == (4096, True, "full")


def test_one_device_checkpoints_only_if_no_micro_batch_fits_without():
    candidates = candidates_for_7b(Cluster.named("h100", 1), rows=64)
    peaks = {layout: candidates.memory(layout).total for layout in candidates.layouts}
    least_without = min(peak for layout, peak in peaks.items() if layout.recompute == "none")
    for peak in sorted(peaks.values())[::4]:
        job = replace(candidates.job, cluster=Cluster.detected("H100", peak + 1, 1, 1))
        chosen = replace(candidates, job=job).fastest_within(peaks.get)
        assert peaks[chosen] <= peak
        assert (chosen.recompute == "none") == (peak >= least_without)


def test_slow_links_make_checkpointing_cheaper_than_more_micro_batches():
    """With resharding, every micro-batch gathers the weights and reduces the gradients again."""
    clusters = (Cluster.named("h100", 8, memory_gib=48, link_gb_per_s=speed) for speed in (450, 32))
    fast, slow = (candidates_for_7b(cluster, rows=32).by_formula() for cluster in clusters)
    assert (fast.micro_batch_tokens, slow.micro_batch_tokens) == (8192, 16384)  # the larger is a rank's whole step
    assert slow.recompute_blocks > fast.recompute_blocks


def test_a_checkpoint_that_predates_a_layout_key_keeps_its_layout():
    now = {"device": "cpu", "asked": schema.Layout().model_dump(mode="json")}
    before = now | {"asked": {key: value for key, value in now["asked"].items() if key != "recompute_blocks"}}
    assert same_hardware_signature(before, now)
    assert not same_hardware_signature(before, now | {"asked": now["asked"] | {"recompute_blocks": 3}})


def fit_within(config, budgets):
    """Returns the layout that this rank chose."""
    with mock.patch.object(hardware, "memory_bytes", lambda world: budgets[world.rank]):
        layout = building.setup_of(config)[0].autotuner.layout
    return layout.micro_batch_tokens, layout.recompute


@pytest.mark.slow
def test_a_trial_chooses_for_the_rank_with_the_least_memory(setup):
    config = setup(UNEVEN, "deep", train__batch_size=128)
    per_token = bytes_per_token(config)
    (roomy,), (tight,) = (jobs.on_ranks(1, fit_within, config, [n * per_token]) for n in (3000, 550))
    assert (roomy, tight) == ((2048, "none"), (256, "none"))
    assert jobs.on_ranks(2, fit_within, config, [1e12, 550 * per_token]) == [tight, tight]
    assert fit_within(config, [130 * per_token])[1] != "none"


def predicted_bytes(config, usable):
    found = []
    with (
        mock.patch.object(hardware, "memory_bytes", lambda world: usable),
        mock.patch.object(Prediction, "announce", lambda prediction: found.append(prediction.peak)),
    ):
        return building.setup_of(config)[0].autotuner.layout, found[0]


def test_a_run_checkpoints_the_fewest_blocks_with_which_it_fits(setup):
    config = setup(plain.documents([48] * 8), "deep", layout__micro_batch_tokens=192)
    most, least = predicted_bytes(config, usable=1)
    _, without = predicted_bytes(config, usable=4 * least)
    assert (most.recompute, most.recompute_blocks) == ("full", None)
    layout, peak = predicted_bytes(config, usable=(without + least) / 2)
    assert layout.recompute == "selective"
    assert least < peak <= (without + least) / 2
    half_a_block = (without - peak) / layout.recompute_blocks / 2
    assert predicted_bytes(config, usable=peak + half_a_block)[0] == layout
    assert predicted_bytes(config, usable=peak - half_a_block)[0].recompute_blocks == layout.recompute_blocks + 1
    assert predicted_bytes(config, usable=without + half_a_block)[0].recompute == "none"


def test_checkpointing_the_first_blocks_runs_them_twice_and_changes_no_result(setup):
    some = setup(UNEVEN, "deep", train__length=1, layout__recompute="selective", layout__recompute_blocks=5)
    none = setup(UNEVEN, "deep", train__length=1, output="none")
    calls = []
    for config in (some, none):
        with mock.patch.object(LlamaMLP, "forward", autospec=True, side_effect=LlamaMLP.forward) as spy:

            class Counting(Callback):
                def on_step_start(self, state):
                    spy.reset_mock()

                def on_step_end(self, state, requests):
                    calls.append(list(Counter(call.args[0] for call in spy.call_args_list).values()))

            jobs.fit(config, callbacks=[Counting()])
    assert calls == [[2] * 5 + [1] * 2, [1] * 7]
    jobs.assert_identical(jobs.stored(some), jobs.stored(none))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_that_runs_out_of_memory_is_taken_again_in_smaller_pieces(setup, precision):
    settings = {"train__length": 3, "train__precision": precision}
    short = setup(UNEVEN, layout__micro_batch_tokens=200, **settings)
    small = setup(UNEVEN, output="small", layout__micro_batch_tokens=50, **settings)
    with memory_for(50) as callbacks:
        jobs.fit(short, callbacks=callbacks, stop_at=2)
    jobs.fit(short)
    jobs.fit(small)
    assert jobs.said(short).count("Out of memory: taking the step again") == 2
    assert "Layout: replicate 1, shard 1, micro_batch_tokens 50," in jobs.said(short)  # the resume keeps it
    jobs.assert_identical(jobs.stored(short), jobs.stored(small))


def test_when_nothing_is_left_to_try_the_run_says_so(setup):
    config = setup(UNEVEN)
    with (
        memory_for(1, spared=0) as callbacks,
        pytest.raises(RunError, match="even with one row in a micro-batch and full activation checkpointing"),
    ):
        jobs.fit(config, callbacks=callbacks)
    assert "again with recompute full" in jobs.said(config)


def count_collectives(config):
    """Those of the second step."""

    class Counting(Callback):
        def on_step_end(self, state, requests):
            for spy in spies.values() if state.step == 1 else ():
                spy.reset_mock()

    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group

    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(group, name, wraps=getattr(group, name)))
            for name in ("foreach_all_gather", "foreach_reduce")
        }
        jobs.fit(config | {"train": config["train"] | {"length": 2}}, callbacks=[Counting()])
    return [spy.call_count for spy in spies.values()]


def test_weights_and_gradients_travel_once_a_step_unless_memory_is_short(setup):
    documents, groups, passes = plain.documents([48] * 6), 3, 3
    config = setup(documents, layout__micro_batch_tokens=48)
    assert jobs.on_ranks(2, count_collectives, config)[0] == [groups, groups]
    config = setup(documents, output="short", layout__micro_batch_tokens=48, layout__reshard=True)
    assert jobs.on_ranks(2, count_collectives, config)[0] == [(2 * groups - 1) * passes, groups * passes]
    config = setup(documents, output="stages", layout__micro_batch_tokens=48, layout__pipeline=2)
    assert jobs.on_ranks(4, count_collectives, config) == [[2, 2]] * 4  # a block and the root
