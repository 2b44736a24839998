"""What a run does about a device's limits and about the caller's settings for it."""

from contextlib import suppress

import pytest
import torch
from transformers.utils.import_utils import enable_tf32

from samestep.build.tf32 import without_tf32

import jobs

TF32_SETTINGS = {
    "untouched": lambda: None,
    "transformers on": lambda: enable_tf32(True),
    "transformers off": lambda: enable_tf32(False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "matmul only": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "no cudnn": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
}


def tf32_state():
    backends, older = torch.backends, [None] * 3
    getters = (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    )
    for at, getter in enumerate(getters):
        with suppress(RuntimeError):
            older[at] = getter()
    return older + [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]


def check_tf32(how):
    TF32_SETTINGS[how]()
    before = tf32_state()
    with without_tf32():
        assert tf32_state() == ["highest", False, False, "ieee", "ieee", "ieee"]
    assert tf32_state() == before
    if how == "transformers on":
        enable_tf32(False)
        assert tf32_state()[3:] == ["ieee"] * 3


@pytest.mark.parametrize("how", TF32_SETTINGS)
def test_tf32_is_off_during_a_run_and_as_the_caller_had_it_afterwards(how):
    with jobs.Job(1, check_tf32, how) as job:
        assert job.statuses() == [0], job.said()
