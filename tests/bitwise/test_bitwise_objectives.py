"""Every built-in objective gives the same bits on another layout, in training and in evaluation, and is replayed."""

from pathlib import Path

import classifiers
import pytest
import same_bits
import sampled
import teachers
from same_bits import configure
from transformers import AutoModelForSequenceClassification

from samestep import Trainer

import families
import jobs
from jobs import slow
from preferences import pairs

pytestmark = pytest.mark.usefixtures("empty_cache")

COMMON = {"train__batch_size": 5, "checkpoint__every": 1, "data__eval": 0.3}
DROPOUT = {"hidden_dropout_prob": 0.1}
PROMPTS = [*sampled.PROMPTS, *({"prompt": "Say " + "a" * length, "kind": "varied"} for length in range(1, 7))]


def preferences(setup, tmp_path, **options):
    objective = {f"objective__{key}": value for key, value in options.items()}
    return configure(setup, documents=pairs(18), **COMMON, **objective)


def sampling(setup, tmp_path, family="llama", **options):
    model = sampled.model_with_tokenizer(tmp_path / "policy", family)
    settings = {"model__name": model, "sampling__max_new_tokens": 12, "train__generation_batch_size": 8}
    objective = {f"objective__{key}": value for key, value in options.items()}
    return configure(setup, documents=PROMPTS, **COMMON, **settings, **objective)


def grpo(setup, tmp_path, family="llama", **options):
    """With a function and a reward model."""
    (tmp_path / "rewards.py").write_text(sampled.REWARDS)
    policy = sampled.model_with_tokenizer(tmp_path / "policy", family)
    for part in (AutoModelForSequenceClassification.from_pretrained(policy, num_labels=1), sampled.TOKENIZER):
        part.save_pretrained(tmp_path / "judge")
    rewards = [f"{tmp_path / 'rewards.py'}:varied", {"model": str(tmp_path / "judge")}]
    return sampling(setup, tmp_path, family, kind="grpo", rewards=rewards, group_size=4, **options)


def feedback(setup, tmp_path):
    answers = [{"prompt": p["prompt"], "completion": p["chosen"], "label": n % 3 > 0} for n, p in enumerate(pairs(18))]
    return configure(setup, documents=answers, objective__kind="kto", **COMMON)


def distill(setup, tmp_path, on_policy=False):
    vocabulary = len(sampled.TOKENIZER) if on_policy else families.VOCABULARY
    teachers.make("qwen3", vocabulary).save_pretrained(teacher := str(tmp_path / "teacher"))
    if on_policy:
        return sampling(setup, tmp_path, kind="distill", teacher=teacher, on_policy=True)
    return configure(setup, objective={"kind": "distill", "teacher": teacher}, **COMMON | {"train__batch_size": 11})


def classify(setup, tmp_path, family, labels):
    config = configure(setup, documents=classifiers.labeled(labels * 6), **COMMON | {"train__micro_batch_tokens": 24})
    return classifiers.with_objective(config, "classify", classifiers.folder_of(tmp_path, family, **DROPOUT))


def reward(setup, tmp_path):
    config = configure(setup, documents=pairs(18), **COMMON)
    return classifiers.with_objective(config, "reward", classifiers.folder_of(tmp_path, "llama"))


OBJECTIVES = {
    "dpo": (preferences, {"kind": "dpo"}),
    "grpo": (grpo, {"steps_per_round": 2, "kl_weight": 0.1}),
}
SLOW_OBJECTIVES = {
    "kto": (feedback, {}),
    "distill": (distill, {}),
    "classify_with_an_encoder": (classify, {"family": "bert", "labels": ["a", "b", "c"]}),
    "orpo": (preferences, {"kind": "dpo", "loss": "orpo"}),
    "reward": (reward, {}),
    "regression": (classify, {"family": "llama", "labels": [0.1, 2.7, 1.3]}),
    "distill_on_policy": (distill, {"on_policy": True}),
    "grpo_on_padded_rows": (grpo, {"family": "bloom"}),
}


@pytest.mark.parametrize("name", [*OBJECTIVES, *map(slow, SLOW_OBJECTIVES)])
def test_an_objective_gives_the_same_bits_on_another_layout(setup, tmp_path, empty_cache, name):
    make, options = (OBJECTIVES | SLOW_OBJECTIVES)[name]
    same_bits.fit(config := make(setup, tmp_path, **options))
    assert jobs.records(config, "eval")
    empty_cache()
    other = same_bits.on_layout(config, {"shard": 3, "recompute": "full"})
    same_bits.fit(other | {"train": other["train"] | {"cross_check_every": 2}})
    same_bits.assert_same(other, config)
    assert Trainer(config | {"output": other["output"]}).replay()


def test_a_step_in_which_nothing_trains_gives_the_same_bits(setup, tmp_path):
    """Adam's momentum still moves the weights in it."""
    (tmp_path / "rewards.py").write_text(sampled.REWARDS)
    rewards = f"{tmp_path / 'rewards.py'}:varied"
    config = sampling(setup, tmp_path, kind="grpo", rewards=rewards, group_size=4, drop_no_signal=True)
    config["data"] |= {"eval": None, "shuffle": False}
    config["train"] |= {"batch_size": 1, "cross_check_every": 1}
    same_bits.assert_same_on(config, {"shard": 2})
    assert [record["loss"] is None for record in jobs.records(config)] == [False, False, True]
    assert len(set(jobs.column(config, "weights_checksum"))) == 3


@pytest.mark.slow
def test_a_references_cached_scores_depend_on_no_other_run(setup, tmp_path, empty_cache):
    """A run without train.bitwise, and a shorter bitwise one, fill the cache first."""
    same_bits.fit(config := preferences(setup, tmp_path, kind="dpo"))
    empty_cache()
    for name, train in {"plain": {"bitwise": False, "micro_batch_tokens": "auto"}, "short": {"length": 1}}.items():
        jobs.fit(config | {"output": str(tmp_path / name), "train": config["train"] | train})
    same_bits.fit(later := config | {"output": str(tmp_path / "later")})
    assert "Computing the reference's" in Path(tmp_path, "short", "train.log").read_text()
    same_bits.assert_same(later, config)
