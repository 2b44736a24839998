"""Helpers for tests that run one config on several layouts."""

import contextlib
import math
from unittest import mock

import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from samestep import Callback

import jobs
import plain

UNEVEN = plain.documents([41, 3, 17, 48, 2, 26, 9, 33, 30, 12, 45])
AXES = ("replicate", "shard", "tensor", "context", "pipeline", "expert")


def processes(layout):
    return math.prod(layout.get(axis, 1) for axis in AXES if axis != "expert")


def configure(setup, family, layout, documents=UNEVEN, **settings):
    layout = {f"layout__{key}": value for key, value in ({"micro_batch_tokens": 64} | layout).items()}
    return setup(documents, family, **(jobs.KEEP_GRADIENTS | layout | settings))


def named(value):
    return value if isinstance(value, str) else "-".join(f"{k}_{v}" for k, v in value.items() if k != "tensor_plan")


@contextlib.contextmanager
def memory_for(tokens, spared=2, rows=False):
    """Once training starts, micro-batches of more `tokens` (or rows) run out of memory, except the first ones."""
    real, large = LlamaMLP.forward, []

    def forward(self, hidden):
        if watch.armed and hidden.shape[0 if rows else 1] > tokens:
            large.append(True)
            if len(large) > spared:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")
        return real(self, hidden)

    class Arm(Callback):
        armed = False

        def on_start(self, state):
            self.armed = True

    watch = Arm()
    with mock.patch.object(LlamaMLP, "forward", forward):
        yield [watch]
