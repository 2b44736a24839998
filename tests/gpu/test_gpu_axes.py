"""The parallel axes over NCCL. Each test skips without the devices that it needs."""

import pytest
import torch

import jobs
import plain
from layouts import UNEVEN, configure, named, processes

LAYOUTS = [
    ("llama", {"offload": True, "swap_activations": True, "replicate": 2}),
    ("llama", {"tensor": 2}),
    ("mistral", {"context": 2, "context_exchange": "heads"}),
    ("mistral", {"context": 2, "context_exchange": "gather"}),
    ("gpt_oss", {"context": 2, "context_exchange": "ring"}),
    ("deep", {"pipeline": 2, "pipeline_schedule": "interleaved"}),
    ("deep", {"pipeline": 2, "pipeline_schedule": "zero_bubble"}),
    ("deep_moe", {"shard": 2, "expert": 2}),
    ("deep_moe", {"tensor": 2, "context": 2, "pipeline": 2, "expert": 2}),
]


def run(setup, family, layout, precision):
    if torch.cuda.device_count() < processes(layout):
        pytest.skip(f"needs {processes(layout)} CUDA devices")
    config = configure(setup, family, layout | {"device": "cuda"}, train__precision=precision)
    jobs.fit(config, processes(layout))
    return config, plain.step(config["model"]["name"], UNEVEN)[2]


@pytest.mark.parametrize(("family", "layout"), LAYOUTS, ids=named)
def test_fp32_keeps_the_promise(setup, family, layout):
    config, gradients = run(setup, family, layout, "fp32")
    plain.assert_close(jobs.gradients(config), gradients)


# In bf16 an MoE may route a token otherwise, which no tolerance covers.
DENSE = [case for case in LAYOUTS if case[0] in ("llama", "mistral", "deep")]


@pytest.mark.parametrize(("family", "layout"), [*DENSE, ("llama", {"tensor": 2, "tensor_overlap": True})], ids=named)
def test_the_compiled_bf16_path_is_used_and_agrees(setup, family, layout):
    config, gradients = run(setup, family, layout | {"compile": True}, "bf16")
    assert "compiled blocks" in jobs.said(config)
    plain.assert_close(jobs.gradients(config), gradients, within=16 * 2**-8)
