"""On CUDA, a run that trains on its own samples fits in memory, and its updates neither wait nor compile."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from samestep.engine.engine import Engine
from samestep.planner.cluster import GIB
from samestep.types import Completion

import jobs
from nullgpu import launch, workloads
from nullgpu.counters import Counts

#: The groups of the prompts that begin with "=" have no signal.
REWARD = """
def alternating(prompts, **columns):
    return [0 if prompt[0] == "=" else index % 2 for index, prompt in enumerate(prompts)]
"""


def config_for(folder, shape, prompts, settings):
    common = {"model.tokenizer": "bytes", "data.shuffle": False, "train.length": 100_000, "objective.kind": "grpo"}
    common |= {"objective.rewards": [f"{folder}/reward.py:alternating"], "layout.kernels.attention": "flash"}
    config = workloads.config_for(folder, shape, common | settings, documents=0)
    (folder / "reward.py").write_text(REWARD)
    Path(config["data"]["train"]).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return config


def count_steps(config, steps, decoded_tokens, shortest):
    """The null GPU draws only zeros, so each answer is replaced by random ids. An update that waits is an error."""
    draw, generate, train_step = np.random.default_rng(0), Engine.generate, Engine.train_step

    def random_answers(engine, requests, sampling, between):
        groups = generate(engine, requests, replace(sampling, max_new_tokens=decoded_tokens), between)
        lengths = (draw.integers(shortest, sampling.max_new_tokens + 1, len(group)) for group in groups)
        return [[Completion(draw.integers(3, 250, n).tolist(), [-1.0] * n, True) for n in of] for of in lengths]

    def without_waiting(engine, data, objective, optimizer, step, lr):
        before, sums = Counts.now(), train_step(engine, data, objective, optimizer, step, lr)
        counts = Counts.now() - before
        assert step == 1 or (counts.waits, counts.pageable_copies) == (0, 0)
        return sums

    Engine.generate, Engine.train_step = random_answers, without_waiting
    workloads.count_steps(config, steps)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"layout.compile": True, "sampling.temperature": 0.7}),
        (2, {"layout.compile": False, "objective.kl_weight": 0.1, "objective.iterations": 2, "sampling.top_p": 0.9}),
    ],
    ids=["compiled", "sharded"],
)
def test_steady_steps_do_not_compile_whatever_their_samples_are(tmp_path, ranks, settings):
    prompts = [f"{start}{'abc' * (3 + number)}" for number, start in enumerate("abcd=e==fg")]
    settings = settings | {"train.batch_size": 2, "sampling.max_new_tokens": 40}
    config = config_for(tmp_path, "llama", prompts, settings)
    for steps in launch.run(count_steps, config, 5, 3, 1, ranks=ranks):
        assert [step.counts.compiled_graphs for step in steps[1:]] == [0] * 4
    assert ("compiled blocks" in jobs.said(config)) == settings["layout.compile"]


@pytest.mark.parametrize("decoded_tokens", [2, jobs.slow(256)])
def test_qlora_of_8b_fits_24_gib(tmp_path, decoded_tokens):
    """16 prompts of 512 tokens, each with 8 answers of 256. Only the slow case fills the cache."""
    settings = {"model.lora.rank": 16, "model.quantize": "nf4", "layout.compile": False, "train.batch_size": 16}
    config = config_for(tmp_path, "llama-8b", [letter * 511 for letter in "abcdefghijklmnop"], settings)
    ((step,),) = launch.run(count_steps, config, 1, decoded_tokens, 256, card="4090")
    print("", *re.findall("(?:Layout|Memory): .*", jobs.said(config)), f"{step.peak_allocated / GIB:.2f} GiB", sep="\n")
    assert not re.search("not to fit|Out of memory", jobs.said(config))
    assert step.peak_reserved < 23.4 * GIB
