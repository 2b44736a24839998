"""Joining a job, loading weights and saving, as far as they depend on CUDA."""

import pytest
import torch.distributed as dist

from samestep import Trainer

import jobs
from nullgpu import launch, workloads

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
