"""The generator, held to transformers' greedy answers and to a plain forward pass."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp_group

from samestep.engine import hardware
from samestep.engine.generation import scheduler
from samestep.errors import InputError
from samestep.inference import sample
from samestep.kernels.sampling import sampling_logprobs
from samestep.types import GenerationRequest, Sampling

import families
import jobs
import plain
from building import setup_of

# Four begin alike, one is a prefix of another, two are as long, and the longest exceed the windows and chunks.
PROMPTS = [[1, 7, 8, 9, *range(20, 30)], [1, 7, 8, 40, 41], [1, 7, 8, 40], [1, 7, 8, 50, 51], [60], [*range(70, 81)]]
LIMITS = [12, 5, 9, 12, 1, 12]
REQUESTS = [GenerationRequest(ids, row, max_new_tokens=limit) for row, (ids, limit) in enumerate(zip(PROMPTS, LIMITS))]  # noqa: B905
STOPS = frozenset(range(2, families.VOCABULARY, 16))
GREEDY = Sampling(stop_tokens=STOPS)
RANDOM = Sampling(temperature=0.8, top_p=0.9, step=3, stop_tokens=STOPS)
AXES = {
    "replicate": {"replicate": 2, "shard": 1},
    "shard": {"shard": 2, "reshard": True},
    "tensor": {"tensor": 2},
    "context": {"context": 2},
    "pipeline": {"pipeline": 2},
    "expert": {"expert": 2},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    (folder / "data.jsonl").write_text(
        '{"input_ids": [1, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]}\n' * 4
    )
    return folder


def config_for(folder, family, layout=None, **model):
    if not (folder / family).exists():
        families.make(family).save_pretrained(folder / family)
    return {
        "model": {"name": str(folder / family), **model},
        "data": {"train": str(folder / "data.jsonl"), "packing": "none"},
        "layout": {"device": "cpu", **(layout or {})},
    }


def engine_for(config):
    return setup_of(config)[0].engine


def tight(samples=3, passes=3):
    """Few samples run at once, and tokens are read as seldom as on a GPU."""
    return mock.patch.multiple(scheduler, _MAX_SAMPLES={"cpu": samples}, _PASSES_PER_READ={"cpu": passes})


def groups_of(samples):
    return [replace(request, samples=samples) for request in REQUESTS]


def tokens_of(results):
    return [[completion.tokens for completion in completions] for completions in results]


def generate_both(configs):
    """For each config, the greedy answers with room for all and for a few, and random samples."""
    results = []
    for config in configs:
        engine = engine_for(config)
        roomy = engine.generate(REQUESTS, GREEDY)
        with tight():
            results.append((roomy, engine.generate(REQUESTS, GREEDY), engine.generate(groups_of(2), RANDOM)))
    return results


@torch.no_grad()
def assert_plain(model, roomy, crowded, sampled):
    options = {"do_sample": False, "eos_token_id": sorted(STOPS), "forced_eos_token_id": None}
    expected = []
    for prompt, limit in zip(PROMPTS, LIMITS, strict=True):
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, **options)
        expected.append([output[0, len(prompt) :].tolist()])
    assert tokens_of(roomy) == tokens_of(crowded) == expected
    for results, sampling in ((crowded, GREEDY), (sampled, RANDOM)):
        for prompt, limit, completions in zip(PROMPTS, LIMITS, results, strict=True):
            for completion in completions:
                ids = torch.tensor([prompt + completion.tokens])
                logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
                logprobs = sampling_logprobs(logits, sampling.temperature, sampling.top_p)
                wanted = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0]
                assert completion.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
                assert completion.stopped == (completion.tokens[-1] in STOPS)
                assert STOPS.isdisjoint(completion.tokens[:-1]) and (completion.stopped or len(wanted) == limit)


def check_families(folder, names, axis=None):
    configs = [config_for(folder, family, AXES.get(axis)) for family in names]
    first, *others = jobs.on_ranks(2 if axis else 1, generate_both, configs)
    assert all(other == first for other in others)
    for family, results in zip(names, first, strict=True):
        assert_plain(plain.load(folder / family), *results)
    return first


CHEAP = {"llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4", "gpt2", "qwen3_5_text", "nemotron_h", "mamba", "bart"}


@pytest.mark.parametrize("family", [name if name in CHEAP else jobs.slow(name) for name in families.FAMILIES])
def test_answers_are_transformers_and_logprobs_those_of_a_plain_forward_pass(folder, family):
    check_families(folder, [family])


@pytest.mark.parametrize(
    ("axis", "names"),
    [
        ("shard", ["llama", "lfm2"]),
        ("tensor", ["gemma2"]),
        ("context", ["llama"]),
        ("pipeline", ["llama", "lfm2"]),
        ("expert", ["mixtral"]),
    ],
)
def test_every_axis_gives_the_answers_and_the_samples_of_one_process(folder, axis, names):
    alone = generate_both([config_for(folder, family) for family in names])
    for (_, _, sampled), (_, _, expected) in zip(check_families(folder, names, axis), alone, strict=True):
        assert tokens_of(sampled) == tokens_of(expected)


def generate_where_possible(configs):
    """A family that cannot be trained on this axis gives the refusal's message."""
    results = []
    for config in configs:
        try:
            engine_for(config)
        except InputError as refusal:
            results.append(str(refusal))
        else:
            results += generate_both([config])
    return results


@pytest.mark.slow
@pytest.mark.parametrize("axis", AXES)
def test_every_family_on_every_axis_that_trains_it(folder, axis):
    configs = [config_for(folder, family, AXES[axis]) for family in families.FAMILIES]
    first, second = jobs.on_ranks(2, generate_where_possible, configs)
    ran = {
        name: results for name, results in zip(families.FAMILIES, first, strict=True) if not isinstance(results, str)
    }
    assert first == second and len(ran) >= {"replicate": len(configs), "shard": len(configs), "expert": 5}.get(axis, 10)
    for family, results in ran.items():
        assert_plain(plain.load(folder / family), *results)


def generate_with_penalty(config):
    with tight():
        return tokens_of(engine_for(config).generate(groups_of(2), replace(GREEDY, repetition_penalty=1.8)))


@pytest.mark.parametrize(("family", "axis"), [("llama", None), ("lfm2", None), jobs.slow("llama", "pipeline")])
def test_greedy_answers_with_a_repetition_penalty_are_transformers(folder, family, axis):
    answers, *_ = jobs.on_ranks(2 if axis else 1, generate_with_penalty, config_for(folder, family, AXES.get(axis)))
    model = plain.load(folder / family)

    def expected(penalty):
        options = {"do_sample": False, "eos_token_id": sorted(STOPS), "repetition_penalty": penalty}
        for prompt, limit in zip(PROMPTS, LIMITS, strict=True):
            ids = torch.tensor([prompt])
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, **options)
            yield [output[0, len(prompt) :].tolist()] * 2

    assert answers == list(expected(1.8)) != list(expected(1.0))


def test_a_sample_depends_on_the_seed_the_step_the_row_and_its_number_only(folder):
    engine, request = engine_for(config_for(folder, "llama")), GenerationRequest(PROMPTS[1], row=5, samples=7)
    sampling = Sampling(40, temperature=1.0, step=2)  # more tokens than the cache first has room for
    (samples,) = tokens_of(engine.generate([request], sampling))
    assert len(set(map(tuple, samples))) == 7
    with tight():
        assert tokens_of(engine.generate([*groups_of(2), request], sampling))[-1] == samples
    assert tokens_of(engine.generate([replace(request, samples=2, first_sample=4)], sampling)) == [samples[4:6]]
    others = [
        engine.generate([replace(request, row=6)], sampling),
        engine.generate([request], replace(sampling, step=3)),
        replace(engine, seed=1).generate([request], sampling),
    ]
    assert not any(tokens in samples for (of_other,) in map(tokens_of, others) for tokens in of_other)


def count_tokens(engine, requests, sampling):
    """The tokens of each forward pass, after the one that measures the cache."""
    counts, embedding = [], engine.model.network.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda module, ids, output: counts.append(ids[0].numel())):
        engine.generate(requests, sampling)
    return counts[1:]


def test_a_prompt_and_a_common_prefix_run_once_and_finished_samples_leave(folder):
    requests = [
        GenerationRequest(PROMPTS[0], 0, 4, max_new_tokens=4),
        GenerationRequest(PROMPTS[1], 1, 3, max_new_tokens=2),
    ]
    counts = count_tokens(engine_for(config_for(folder, "llama")), requests, Sampling(temperature=1.0))
    assert counts == [14 + 5 - 3, 7, 4, 4]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_waiting_prompt_enters_as_soon_as_there_is_room(folder, family):
    requests = [GenerationRequest([10 + row] * 4, row, max_new_tokens=limit) for row, limit in enumerate([6, 3, 2])]
    with tight(samples=2, passes=1):
        counts = count_tokens(engine_for(config_for(folder, family)), requests, Sampling())
    assert counts == [*([8] if family == "llama" else [4, 4]), 2, 2, 4, 2, 1, 1]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_with_no_free_memory_one_sample_runs_at_a_time(folder, family):
    engine = engine_for(config_for(folder, family))
    expected = tokens_of(engine.generate(groups_of(2), RANDOM))
    with mock.patch.object(hardware, "free_bytes", lambda world: 0):
        assert tokens_of(engine.generate(groups_of(2), RANDOM)) == expected
        assert count_tokens(engine, [GenerationRequest([5, 6], samples=2)], Sampling(3)) == [2, 1, 1] * 2


def count_gathers(config, free_bytes):
    engine = engine_for(config)
    with (
        mock.patch.object(hardware, "free_bytes", lambda world: free_bytes),
        mock.patch.object(scheduler.log, "warning") as warn,
        mock.patch.object(fsdp_group, "foreach_all_gather", wraps=fsdp_group.foreach_all_gather) as gather,
    ):
        results = engine.generate(REQUESTS[:3], GREEDY)
    return tokens_of(results), gather.call_count, [call.args[0] for call in warn.call_args_list]


def count_gathers_both_ways(config):
    return count_gathers(config, 2**30), count_gathers(config, 1000)


@pytest.mark.parametrize("family", ["llama", jobs.slow("lfm2")])
def test_sharded_weights_are_gathered_once_or_with_a_warning_for_each_token(folder, family):
    expected = tokens_of(engine_for(config_for(folder, family)).generate(REQUESTS[:3], GREEDY))
    (fitting, too_large), _ = jobs.on_ranks(2, count_gathers_both_ways, config_for(folder, family, AXES["shard"]))
    assert fitting == (expected, 3, [])  # two blocks and the root
    assert too_large[0] == expected and too_large[1] > 10
    assert ["again for each token" in warning for warning in too_large[2]] == [True]


@pytest.mark.parametrize(
    ("family", "options", "axis"),
    [
        ("llama", {"lora": {"rank": 2}}, "shard"),
        ("lfm2", {}, None),
        jobs.slow("llama", {"lora": {"rank": 2}, "quantize": "nf4"}, "shard"),
    ],
    ids=["lora", "hybrid", "qlora"],
)
def test_generating_between_steps_uses_the_current_weights_and_changes_no_step(setup, tmp_path, family, options, axis):
    model = families.make(family)
    model.resize_token_embeddings(258, mean_resizing=False)
    model.save_pretrained(tmp_path / "base")
    common = {"model": {"name": str(tmp_path / "base"), "tokenizer": "bytes", **options}, "train__length": 3}
    common |= {"optimizer__lr": 0.03, "schedule__kind": "constant", "layout": {"device": "cpu", **AXES.get(axis, {})}}
    documents = [{"text": "ab" * 6}] * 2
    sampling = setup(documents, eval={"prompts": ["a"], "sample_tokens": 8, "every": 1}, **common)
    silent = setup(documents, output="silent", **common)
    for config in (sampling, silent):
        jobs.fit(config, 2 if axis else 1)
    jobs.assert_identical(jobs.stored(sampling), jobs.stored(silent))
    first, *_, last = jobs.column(sampling, "text", "sample")
    assert first != last and sample(sampling["output"], "a", 8, 0.0, 0) == "a" + last


def test_a_stop_string_ends_an_answer_at_the_token_that_completes_it(folder):
    engine, request = engine_for(config_for(folder, "llama")), GenerationRequest(PROMPTS[0])
    sampling = Sampling(12, temperature=1.0, decode=lambda ids: "".join(f"<{token}>" for token in ids))
    ((full,),) = engine.generate([request], sampling)
    sampling = replace(sampling, stop_strings=(f"{full.tokens[4]}><{full.tokens[5]}>",))
    with tight(passes=8):
        ((stopped,),) = engine.generate([request], sampling)
    assert (stopped.tokens, stopped.stopped, full.stopped) == (full.tokens[:6], True, False)
    assert sampling.text(stopped) == sampling.decode(full.tokens[:4]) + "<"


def test_learned_positions_cut_an_answer_off_and_refuse_a_longer_prompt(folder):
    engine = engine_for(config_for(folder, "gpt2"))
    (cut,), (empty,) = engine.generate(
        [GenerationRequest([5] * 61), GenerationRequest([5], max_new_tokens=0)], Sampling()
    )
    assert (len(cut.tokens), cut.stopped, empty.tokens) == (3, False, [])
    with pytest.raises(InputError, match="has 64 tokens, and the model has 64 positions"):
        engine.generate([GenerationRequest([5] * 64)], Sampling())
