"""Joining a job, loading weights and saving, as far as they depend on CUDA."""

import pytest
import torch
import torch.distributed as dist

from samestep import Callback, Trainer
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.saver import Saver, Target
from samestep.distributed import World

import jobs
from nullgpu import counters, launch, workloads

SHORT = {
    "train.length": 2,
    "train.batch_size": 4,
    "data.seq_len": 64,
    "layout.compile": False,
    "layout.micro_batch_tokens": 256,
}


def _fit_in_the_callers_group(config):
    dist.init_process_group("nccl")
    trainer = Trainer(config)
    return trainer.fit().step, len(trainer.evaluate())


@pytest.mark.parametrize(
    "layout",
    [{"layout.shard": 2, "layout.offload": True}, {"layout.pipeline": 2}, {"layout.device": "cpu", "layout.shard": 2}],
    ids=["offload", "pipeline", "cpu"],
)
def test_a_run_works_in_the_callers_own_nccl_group(tmp_path, layout):
    config = workloads.config_for(tmp_path, "llama", SHORT | {"data.eval": 0.1} | layout, documents=40)
    assert launch.run(_fit_in_the_callers_group, config, ranks=2) == [(2, 1)] * 2
    assert jobs.saved_steps(config) == [2]


def _pinned_by_two_saves(folder):
    sizes = [17 << 20, 33 << 20, 70 << 20, 4099, 4]  # just over powers of two, where rounding costs the most
    tensors = {str(size): torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes}
    saver, before = Saver(World.join("cuda"), 60), counters.pinned_bytes()
    for step in (1, 2):
        saver.start(step, tensors, {}, {}, [Target(RunFolder(folder).checkpoints, tensors.keys(), 1)], background=True)
    saver.close()
    return counters.pinned_bytes() - before, sum(sizes)


def test_a_background_save_pins_the_size_of_the_state_and_no_more(tmp_path):
    ((pinned, state),) = launch.run(_pinned_by_two_saves, tmp_path)
    assert pinned == state


def test_watching_the_clock_and_guarding_a_callback_never_wait_for_the_device(tmp_path):
    settings = SHORT | {"train.length": 20, "checkpoint.at_least_every": "10 minutes", "layout.shard": 2}
    for steps in launch.run(workloads.count_steps, workloads.config_for(tmp_path, "llama", settings), 4, ranks=2):
        assert [step.counts.waits for step in steps[2:]] == [0, 0]


class _Failing(Callback):
    def on_step_end(self, state, requests):
        assert (state.step, dist.get_rank()) != (3, 1), "the callback fails"


def _fit(config, *callbacks):
    return Trainer(config, callbacks=callbacks).fit().step


def test_a_failure_on_one_gpu_saves_the_step_and_the_records_that_were_still_on_the_device(tmp_path):
    config = workloads.config_for(tmp_path, "llama", SHORT | {"train.length": 4, "layout.shard": 2}, documents=40)
    with pytest.raises(AssertionError, match="the callback fails"):
        launch.run(_fit, config, _Failing(), ranks=2)
    assert (jobs.saved_steps(config), jobs.column(config, "step")) == ([3], [1])
    assert launch.run(_fit, config, ranks=2) == [4, 4]
    assert (jobs.saved_steps(config), jobs.column(config, "step")) == ([4], [1, 2, 3, 4])
