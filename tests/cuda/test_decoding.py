"""On CUDA, generation waits for the device once in eight tokens, and fits in the memory that is free."""

import pytest
import torch

from samestep.distributed import World
from samestep.engine import hardware
from samestep.trainer.build import build
from samestep.types import GenerationRequest, Progress, Sampling

from building import modality_of
from nullgpu import launch, workloads
from nullgpu.counters import Counts

SAMPLING = Sampling(temperature=0.7, top_p=0.9, top_k=50, repetition_penalty=1.1)


def engine_on_cuda(config):
    modality = modality_of(config)
    modality.prepare(training=True)
    return build(modality, World.join("cuda"), None, modality.sampler(Progress())).engine


def counts_for_8_and_40_tokens(config):
    engine, counts = engine_on_cuda(config), []
    for limit in (2, 8, 40):
        requests = [GenerationRequest([1, 2, *range(5, 30 + row)], row, 4, max_new_tokens=limit) for row in range(4)]
        before = Counts.now()
        results = engine.generate(requests, SAMPLING)
        counts.append(Counts.now() - before)
        assert [len(completion.tokens) for group in results for completion in group] == [limit] * 16
    return counts[1:]


@pytest.mark.parametrize(
    ("shape", "ranks", "layout"),
    [
        ("llama", 1, {}),
        ("gemma2", 1, {}),
        ("llama", 2, {"shard": 2, "reshard": True}),
        ("llama", 4, {"tensor": 2, "pipeline": 2}),
    ],
    ids=["llama", "gemma2", "shard", "tensor-pipeline"],
)
def test_32_more_tokens_cost_4_waits_and_no_gathering(tmp_path, shape, ranks, layout):
    settings = {f"layout.{key}": value for key, value in (layout | {"compile": False}).items()}
    config = workloads.config_for(tmp_path, shape, settings)
    for short, long in launch.run(counts_for_8_and_40_tokens, config, card="A100", ranks=ranks):
        assert (long.waits - short.waits, long.compiled_graphs) == (4, 0)
        assert long.pageable_copies - short.pageable_copies <= 4  # the same reads
        assert long.nccl_bytes == short.nccl_bytes or "tensor" in layout


def peak_with_little_free_memory(config, free_bytes):
    engine = engine_on_cuda(config)
    filler = torch.empty(int(hardware.free_bytes(engine.world)) - free_bytes, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    requests = [GenerationRequest([5 + row] * 1000, row, 4, max_new_tokens=4) for row in range(100)]
    assert len(engine.generate(requests, SAMPLING)) == 100 and len(filler)
    return torch.cuda.max_memory_allocated() - before


def test_the_cache_takes_most_of_the_free_memory_and_no_more(tmp_path):
    config = workloads.config_for(tmp_path, "llama", {"layout.compile": False, "layout.micro_batch_tokens": 2048})
    free_bytes = 64 * 2**20  # all prompts together have 98 MiB of keys and values
    (peak,) = launch.run(peak_with_little_free_memory, config, free_bytes, card="A100")
    assert 0.5 * free_bytes < peak < free_bytes
