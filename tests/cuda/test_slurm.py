"""Tasks that Slurm has bound to some of a node's GPUs."""

import os

import pytest
import torch

from samestep import InputError
from samestep.distributed import World

from nullgpu import launch


def _join_as_bound_tasks():
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    os.environ.pop("TORCHELASTIC_RUN_ID", None)
    os.environ.update(SLURM_LOCALID=str(rank), LOCAL_WORLD_SIZE=str(2 * gpus), LOCAL_RANK=str(gpus + rank))
    index = World.join("cuda").device.index
    os.environ["LOCAL_RANK"] = str(gpus * rank)
    with pytest.raises(InputError, match="ranks 0 and 1 have the same GPU"):
        World.join("cuda")
    return index


def test_tasks_that_see_fewer_gpus_than_the_node_has_tasks_must_get_different_ones():
    assert launch.run(_join_as_bound_tasks, ranks=2) == [0, 1]
