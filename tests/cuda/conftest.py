"""These tests run on the null GPU only: see tests/nullgpu/README.md."""

import os

import pytest

from samestep import null_gpu

if null_gpu.ACTIVE:
    os.environ["NULLGPU_COUNT"] = "8"
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def warm_ranks():
    from nullgpu import launch

    launch.preload()
