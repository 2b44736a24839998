"""GRPO against plain PyTorch and against TRL, on the samples that the reward function saw."""

import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import sampled
import torch
from sampled import PROMPTS, gradients_at, gradients_of, groups_of, plain_loss

from samestep import Trainer
from samestep.engine.engine import Engine
from samestep.objectives.grpo import advantages

import jobs
import media_models
import plain
import quantized
from layouts import memory_for, named, processes

OFF_POLICY = {"steps_per_round": 2, "kl_weight": 0.3, "clip_low": 0.02, "clip_high": 0.04}


def model_at(config, step=0):
    model = plain.load(config["model"]["name"])
    assert not step or not model.load_state_dict(jobs.stored(config, "model/", step=step), strict=False).unexpected_keys
    return model


def assert_plain_step(config, step, groups, options=None, old=None):
    model, temperature = model_at(config, step - 1), config["sampling"].get("temperature", 1.0)
    loss = plain_loss(model, groups, options, old=old, initial=model_at(config), temperature=temperature)
    documents = [{"input_ids": prompt + answer} for group in groups for prompt, answer, _ in group]
    balancing = getattr(model.config, "router_aux_loss_coef", 0)
    total = loss + balancing * plain.imbalance(model, documents)[0] if balancing else loss
    plain.assert_close(gradients_at(config, step), gradients_of(total, model))
    assert jobs.column(config, "loss")[step - 1] == pytest.approx(loss.item(), rel=2e-5, abs=2e-7)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"micro_batch_tokens": 48}),  # less than a group
        jobs.slow("gemma2", {}),  # its logits are capped
        ("bloom", {}),  # padded
        ("llama", {"shard": 2}),
        jobs.slow("llama", {"replicate": 3}),
        jobs.slow("llama", {"tensor": 2, "context": 2, "pipeline": 2}),
        jobs.slow("deep_moe", {"shard": 2, "expert": 2, "reshard": True}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs_on_and_off_policy(grpo, family, layout):
    settings = {"train__length": 2, "optimizer__lr": 0.1, "sampling__temperature": 0.6}
    config = grpo(family, layout, options=OFF_POLICY, **settings)
    jobs.fit(config, processes(layout))
    groups = groups_of(config)
    assert_plain_step(config, 1, groups[:4], OFF_POLICY)
    assert_plain_step(config, 2, groups[4:], OFF_POLICY, old=model_at(config))
    first, second = jobs.records(config)
    assert first["clipped"] == 0 < second["clipped"] < 1
    assert first["kl"] < 1e-9 < second["kl"]
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-5


def test_no_layout_changes_the_samples_or_the_gradient_of_the_defaults(grpo):
    """Equal rewards, whose mean differs from them by rounding, and rewards of None are among these."""
    configs = [grpo(layout={"micro_batch_tokens": 400}), grpo(layout={"replicate": 2}, output="two")]
    for config in configs:
        jobs.fit(config, processes(config["layout"]))
        assert_plain_step(config, 1, groups := groups_of(config))
        assert groups == groups_of(configs[0])
        samples, (record,) = [sample for group in groups for sample in group], jobs.records(config)
        rewards = [reward for *_, reward in samples if reward is not None]
        model = model_at(config)
        logprobs = torch.cat([sampled.logprobs(model, prompt, answer) for prompt, answer, _ in samples])
        assert len(rewards) == 15
        expected = {
            "rows": 4,
            "tokens": sum(len(prompt + answer) for prompt, answer, _ in samples),
            "reward": fmean(rewards),
            "reward/varied": fmean(rewards),
            "answer_tokens": fmean(len(answer) for _, answer, _ in samples),
            "cut_off": fmean(not sampled.is_stopped(answer) for _, answer, _ in samples),
            "no_signal": 0.25,
            "entropy": -logprobs.mean().item(),
        }
        assert {name: record[name] for name in expected} == pytest.approx(expected)
        assert record["sampling_s"] > 0 and record["scoring_s"] > 0 and record["training_s"] > 0
        best, worst = jobs.records(config, "rollout")
        assert best["reward"] == best["scores"]["varied"] > worst["reward"] and best["prompt"] == worst["prompt"]


def test_advantages_leave_out_missing_rewards_and_are_exactly_zero_for_equal_ones():
    assert advantages([1.0, None, 0.0], scale_by_std=False) == [0.5, 0.0, -0.5]
    assert advantages([1.0, None, 0.0], scale_by_std=True) == pytest.approx([0.5**0.5, 0, -(0.5**0.5)], rel=2e-4)
    draw = random.Random(0)
    for size in range(1, 40):
        rewards = [draw.uniform(-1e3, 1e3)] * size + [None] * draw.randrange(3)
        assert advantages(rewards, scale_by_std=True) == [0.0] * len(rewards)
    assert advantages([None, None], scale_by_std=True) == [0.0, 0.0]


@pytest.mark.parametrize(
    "options",
    [
        {"scale_by_std": False, "drop_cut_off": True, "clip_low": 0.02},
        {"ratio": "sequence", "drop_no_signal": True, "kl_weight": 0.3, "clip_low": 0.01, "clip_high": 0.02},
    ],
    ids=named,
)
def test_each_option_gives_plain_pytorchs_gradient_in_two_iterations(grpo, options):
    config = grpo(options=options | {"iterations": 2}, train__length=2, optimizer__lr=0.1)
    jobs.fit(config)
    assert_plain_step(config, 1, groups_of(config), options)
    assert_plain_step(config, 2, groups_of(config), options, old=model_at(config))
    assert jobs.column(config, "clipped")[1] > 0 and jobs.column(config, "rows") == [4, 4]


def test_top_p_and_a_temperature_leave_the_ratio_at_1(grpo):
    config = grpo(options={"sampler_correction": True}, sampling__temperature=0.6, sampling__top_p=0.3)
    jobs.fit(config)
    assert_plain_step(config, 1, groups_of(config))
    assert jobs.column(config, "sampler_gap")[0] < 1e-5
    model = model_at(config)
    for prompt, answer, _ in groups_of(config)[0]:
        probabilities = (model(input_ids=torch.tensor([prompt])).logits[0, -1] / 0.6).softmax(-1)
        assert probabilities[probabilities > probabilities[answer[0]]].sum() < 0.3


@pytest.mark.parametrize(("shift", "weight"), [(0.5, 0.6065307), (-1.0, 2.0)])
def test_the_correction_weights_tokens_by_the_capped_ratio_to_the_sampler(grpo, shift, weight):
    def generate(*arguments, real=Engine.generate):
        groups = real(*arguments)
        return [[replace(c, logprobs=[value + shift for value in c.logprobs]) for c in group] for group in groups]

    config = grpo(options={"sampler_correction": True})
    with mock.patch.object(Engine, "generate", generate):
        jobs.fit(config)
    model = model_at(config)
    plain.assert_close(gradients_at(config, 1), gradients_of(weight * plain_loss(model, groups_of(config)), model))
    assert jobs.column(config, "sampler_gap") == [pytest.approx(abs(shift), rel=1e-5)]


@pytest.mark.parametrize(
    ("tokens", "options"), [(100, {}), (60, {"kl_weight": 0.1})], ids=["in training", "in sampling and the reference"]
)
def test_bf16_is_near_fp32_also_after_running_out_of_memory(grpo, tokens, options):
    config = grpo(layout={"micro_batch_tokens": 400}, options=options, train__precision="bf16")
    with memory_for(tokens, spared=0) as callbacks:
        jobs.fit(config, callbacks=callbacks)
    assert "Out of memory: taking the step again" in jobs.said(config)
    assert len(Path(f"{config['output']}-rewards", "samples.jsonl").read_text().splitlines()) == 1
    model, found = model_at(config), gradients_at(config, 1)
    for name, expected in gradients_of(plain_loss(model, groups_of(config)), model).items():
        assert (found[name] - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.parametrize("options", [{}, {"iterations": 2, "kl_weight": 0.3, "clip_low": 0.02}], ids=named)
def test_the_loss_and_gradients_are_trls(grpo, tmp_path, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    records, steps = [record for record in PROMPTS if isinstance(record["prompt"], str)], options.get("iterations", 1)
    records += [{"prompt": "One more?", "kind": "varied"}]
    settings = {"train__length": steps, "optimizer__lr": 0.1, "sampling__temperature": 0.7, "data__shuffle": False}
    config = grpo(records=records, options=options, **settings)
    jobs.fit(config)
    _, answers, rewards = zip(*(sample for group in groups_of(config) for sample in group), strict=True)

    arguments = trl.GRPOConfig(
        str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], temperature=0.7,
        per_device_train_batch_size=16, num_generations=4, num_iterations=steps, beta=options.get("kl_weight", 0.0),
        epsilon=options.get("clip_low", 0.2),
    )  # fmt: skip
    theirs = trl.GRPOTrainer(
        model_at(config), lambda **columns: list(rewards), arguments, datasets.Dataset.from_list(records)
    )
    theirs._generate_single_turn = lambda *_: (list(answers), None, None)
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    batch = theirs._generate_and_score_completions([record for record in records for _ in range(4)])
    for step in range(1, steps + 1):
        theirs.model.load_state_dict(model_at(config, step - 1).state_dict())
        loss = theirs.compute_loss(theirs.model, batch)
        plain.assert_close(gradients_at(config, step), gradients_of(loss, theirs.model))
        assert jobs.column(config, "loss")[step - 1] == pytest.approx(loss.item(), rel=2e-5, abs=2e-7)


@pytest.mark.parametrize("quantize", [None, jobs.slow("nf4")])
def test_from_a_trained_adapter_the_reference_is_the_base_with_that_adapter(grpo, tmp_path, quantize):
    from peft import LoraConfig, PeftModel, get_peft_model

    def with_adapter(folder):
        model = plain.load(base)
        return PeftModel.from_pretrained(
            quantized.round_to_nf4(model) if quantize else model, folder, is_trainable=True
        )

    options, adapter = {"kl_weight": 5.0}, tmp_path / "adapter"
    config = grpo(options=options, train__length=2, optimizer__lr=0.3, model__quantize=quantize, model__lora={})
    base = config["model"]["name"]
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(plain.load(base), lora).save_pretrained(adapter)
    config["model"]["name"] = str(adapter)
    jobs.fit(config, stop_at=1)
    model = with_adapter(Trainer(config).export(tmp_path / "first"))
    jobs.fit(config)
    loss = plain_loss(model, groups_of(config, 1), options, initial=with_adapter(adapter))
    plain.assert_close(gradients_at(config, 2), gradients_of(loss, model.base_model.model))
    assert jobs.column(config, "kl")[0] < 1e-9 < 1e-4 < jobs.column(config, "kl")[1]
    assert jobs.stored(config, "reference_policy/").keys() == gradients_at(config, 2).keys()  # and no second model


@pytest.mark.parametrize(("family", "layout"), [("idefics3", {}), jobs.slow("gemma3", {"shard": 2})], ids=named)
def test_images_give_plain_pytorchs_gradient(grpo, tmp_path, tmp_path_factory, family, layout):
    pytest.importorskip("PIL")
    pictures = [[media_models.picture(0)], [], [media_models.picture(1, 16, 40)]]
    for number, of_record in enumerate(pictures):
        for picture in of_record:
            picture.save(tmp_path / f"{number}.png")
    records = [
        {"prompt": [{"role": "user", "content": "What?"}], "images": [f"{n}.png"] * len(of_record), "kind": "varied"}
        for n, of_record in enumerate(pictures)
    ]
    folder = media_models.folder_of(family, tmp_path_factory.getbasetemp())
    settings = {"model__name": folder, "data__seq_len": 256, "data__shuffle": False, "sampling__max_new_tokens": 6}
    config = grpo(layout=layout | {"micro_batch_tokens": 512}, records=records, options={"kl_weight": 0.1}, **settings)
    jobs.fit(config, processes(layout))

    model, processor = media_models.load(folder)
    inputs = [
        media_models.encode(processor, media_models.chat([*of_record, "What?"]), add_generation_prompt=True)
        for of_record in pictures
    ]

    def logprobs(model, prompt, answer, temperature):
        ids, types = torch.tensor([prompt["input_ids"][0].tolist() + answer]), prompt.get("token_type_ids")
        extended = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        extended |= {} if types is None else {"token_type_ids": torch.nn.functional.pad(types, (0, len(answer)))}
        return model(**prompt | extended).logits[0, -len(answer) - 1 : -1].log_softmax(-1)[range(len(answer)), answer]

    groups = zip(inputs, groups_of(config, tokenize=repr), strict=True)
    groups = [[(prompt, answer, reward) for _, answer, reward in group] for prompt, group in groups]
    plain_loss(model, groups, logprobs=logprobs).backward()
    found, weights = gradients_at(config, 1), dict(model.named_parameters())
    unused = {name: torch.zeros_like(weights[name]) for name in found if weights[name].grad is None}
    plain.assert_close(found, {name: weights[name].grad for name in found} | unused)
    assert jobs.column(config, "sampler_gap")[0] < 1e-5
