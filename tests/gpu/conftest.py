import multiprocessing

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def ranks_that_can_use_cuda(warm_ranks):
    """The usual imports of the fork server initialize CUDA if torchao is installed, and then no fork could use it."""
    if torch.cuda.is_available():
        multiprocessing.set_forkserver_preload(["torch"])
