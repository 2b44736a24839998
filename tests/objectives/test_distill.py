"""Distillation against plain PyTorch with a second model, and against TRL."""

import json
import math
from pathlib import Path
from unittest import mock

import classifiers
import encoder_decoders
import pytest
import teachers
import torch

from samestep import Trainer
from samestep.config import load_config
from samestep.engine.engine import Engine
from samestep.engine.teacher import Teacher
from samestep.errors import InputError
from samestep.modalities.model_spec import ModelSpec
from samestep.models.tokenizer import byte_tokenizer
from samestep.planner.cluster import Cluster
from samestep.planner.job import Job, Sizes
from samestep.planner.report import Plan
from samestep.planner.search import ranked_candidates
from samestep.trainer import verify as compare

import families
import jobs
import plain
import quantized
from layouts import UNEVEN, configure, memory_for, named, processes

HELD = plain.documents([20, 7, 31], seed=1)
SOFT = {"temperature": 2.0, "lm_share": 0.25}


@pytest.fixture
def distill(setup, tmp_path):
    """A config. `teacher` is a family, or a model."""

    def config(family="llama", teacher="qwen3", layout=None, records=UNEVEN, options=None, **settings):
        (teachers.make(teacher) if isinstance(teacher, str) else teacher).save_pretrained(tmp_path / "teacher")
        keys = {"kind": "distill", "teacher": str(tmp_path / "teacher"), **(options or {})}
        return configure(setup, family, layout or {}, records, objective=keys, **settings)

    return config


def assert_metrics(record, expected):
    values = {name: value.item() for name, value in expected.items()}
    assert {name: record[name] for name in expected} == pytest.approx(values, rel=2e-5)


def assert_plain_step(config, records=UNEVEN, teacher=None, **options):
    model = plain.load(config["model"]["name"])
    expected = teachers.metrics_of(model, teacher or plain.load(config["objective"]["teacher"]), records, **options)
    (
        expected["loss"] + getattr(model.config, "router_aux_loss_coef", 0) * plain.imbalance(model, records)[0]
    ).backward()
    plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})
    assert_metrics(jobs.records(config)[0], expected)


@pytest.mark.parametrize(
    ("family", "teacher", "layout", "options"),
    [
        ("gemma2", "phi", {}, {}),  # a cap, and a bias
        ("phi", "gemma2", {}, {"divergence": "reverse", "average": "document", **SOFT}),
        ("bloom", "granite", {}, {"divergence": "jsd"}),  # a padded student
        ("granite", "bloom", {"shard": 2}, SOFT),  # a padded teacher, which each rank runs a different number of times
        ("llama", "lfm2", {"tensor": 2, "context": 2, "pipeline": 2}, {"divergence": "jsd", **SOFT}),
        ("deep_moe", "gpt2", {"shard": 2, "expert": 2}, {"divergence": "reverse"}),
        jobs.slow("llama", "mixtral", {"replicate": 2, "context": 2}, {}),
        jobs.slow("llama", "qwen3", {"replicate": 2}, {}),
        jobs.slow("deep", "mamba", {"pipeline": 2, "pipeline_schedule": "interleaved"}, {}),
        jobs.slow("bloom", "llama", {"shard": 2, "offload": True}, {}),
    ],
    ids=named,
)
def test_every_gradient_is_plain_pytorchs(distill, write, family, teacher, layout, options):
    config = distill(
        family, teacher, layout, options=options, data__eval=write("held.jsonl", HELD), eval__at_start=True
    )
    jobs.fit(config, processes(layout))
    assert_plain_step(config, **options)
    models = plain.load(config["model"]["name"]), plain.load(config["objective"]["teacher"])
    expected = teachers.metrics_of(*models, HELD, **options | {"average": "token"})
    assert_metrics(jobs.records(config, "eval")[0], expected | {"perplexity": expected["lm_loss"].exp()})
    assert "Not using" not in jobs.said(config)


@pytest.mark.slow
def test_one_document_on_four_ranks(distill):
    config = distill(layout={"shard": 2, "pipeline": 2}, records=UNEVEN[:1])
    jobs.fit(config, 4)
    assert_plain_step(config, UNEVEN[:1])


@pytest.mark.parametrize(
    ("vocabulary", "layout"),
    [
        (128, {}),
        (40, {"tensor": 2}),
        jobs.slow(128, {"tensor": 2}),
        jobs.slow(70, {}),
    ],  # 40 leaves a shard only padding
    ids=str,
)
def test_a_4_bit_teacher_whose_vocabulary_has_other_padding(distill, vocabulary, layout):
    records = [record | {"input_ids": [token % 40 for token in record["input_ids"]]} for record in UNEVEN]
    options = {"divergence": "reverse", **SOFT}
    config = distill("phi", teachers.make("phi", vocabulary), layout, records, options | {"teacher_quantize": "nf4"})
    jobs.fit(config, processes(layout))
    assert_plain_step(config, records, quantized.round_to_nf4(plain.load(config["objective"]["teacher"])), **options)
    assert f"the first {min(vocabulary, families.VOCABULARY)} are compared" in jobs.said(config)


def test_both_models_run_a_shared_prefix_once_and_take_turns_by_micro_batch(distill):
    prefix = UNEVEN[0]["input_ids"][:12]
    records = [record | {"input_ids": prefix + record["input_ids"][12:]} for record in plain.documents([30] * 4)]
    config, calls = distill(records=records), []

    def watched(teacher, *arguments, attach=Teacher.attach):
        embedding = teacher.model.network.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, ids, output: calls.append(("teacher", output.shape[1])))
        return attach(teacher, *arguments)

    def backward(*arguments, real=torch.autograd.backward, **options):
        calls.append("backward")
        real(*arguments, **options)

    with mock.patch.object(Teacher, "attach", watched), mock.patch("torch.autograd.backward", backward):
        jobs.fit(config)
    assert calls[-4:] == [("teacher", 48), "backward"] * 2
    assert_plain_step(config, records)


@pytest.mark.parametrize("quantize", [jobs.slow(None), "nf4"])
def test_a_lora_student_learns_from_an_adapter(distill, quantize):
    import peft

    config = distill(model__lora={"rank": 2}, model__quantize=quantize, train__length=2, options=SOFT)
    base = config["objective"]["teacher"]
    adapted = peft.get_peft_model(plain.load(base), peft.LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(folder := f"{base}-adapter")
    config["objective"]["teacher"] = folder
    adapter, gradients = quantized.second_step(config, 1)
    student = plain.load(config["model"]["name"])
    student = quantized.round_to_nf4(student) if quantize else student
    student = peft.PeftModel.from_pretrained(student, adapter, is_trainable=True)
    expected = teachers.metrics_of(student, adapted, UNEVEN, **SOFT)
    expected["loss"].backward()
    trained = {name: weight for name, weight in student.base_model.model.named_parameters() if weight.requires_grad}
    plain.assert_close(gradients, {name: weight.grad for name, weight in trained.items()})
    assert_metrics(jobs.records(config)[1], expected)


@pytest.mark.parametrize("precision", [jobs.slow("bf16"), "fp16"])
def test_half_precision_is_near_fp32_also_after_running_out_of_memory(distill, precision):
    config = distill("qwen3", "llama", {"micro_batch_tokens": 400}, train__precision=precision)
    with memory_for(100, spared=0) as callbacks:  # it is the teacher that runs out
        jobs.fit(config, callbacks=callbacks)
    assert "Out of memory: taking the step again" in jobs.said(config)
    model, found = plain.load(config["model"]["name"]), jobs.gradients(config)
    teachers.metrics_of(model, plain.load(config["objective"]["teacher"]), UNEVEN)["loss"].backward()
    for name, weight in model.named_parameters():
        assert (found[name] - weight.grad).norm() < 0.05 * weight.grad.norm(), name


@pytest.mark.parametrize(("divergence", "beta"), [jobs.slow("forward", 0.0), jobs.slow("reverse", 1.0), ("jsd", 0.5)])
def test_the_loss_and_gradients_are_trls(distill, divergence, beta):
    """TRL's GKD trainer on a padded batch, and the loss of its distillation trainer, which has a temperature."""
    pytest.importorskip("trl")
    from trl.experimental.gkd import GKDTrainer
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    records = [record | {"weights": list(map(math.ceil, record["weights"]))} for record in UNEVEN]
    ids, weights = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(record[key]) for record in records], batch_first=True)
        for key in ("input_ids", "weights")
    )
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(weights == 0, -100)}
    for temperature in (1.0, 2.0):
        config = distill(
            records=records, options={"divergence": divergence, "temperature": temperature}, output=f"at{temperature}"
        )
        jobs.fit(config)
        model, teacher = plain.load(config["model"]["name"]), plain.load(config["objective"]["teacher"])
        if temperature == 1:
            theirs = mock.Mock(teacher_model=teacher, beta=beta, generalized_jsd_loss=GKDTrainer.generalized_jsd_loss)
            loss = GKDTrainer.compute_loss(theirs, model, batch)
        else:
            hidden, taught = (each.model(ids).last_hidden_state[:, :-1] for each in (model, teacher))
            layers = model.lm_head.weight, teacher.lm_head.weight
            loss, *_ = _chunked_divergence_loss(hidden, taught, *layers, weights[:, 1:], beta, temperature=temperature)
        loss.backward()
        assert jobs.column(config, "loss") == [pytest.approx(loss.item(), rel=2e-5)]
        plain.assert_close(jobs.gradients(config), {name: weight.grad for name, weight in model.named_parameters()})


def fit_and_keep_samples(config, **options):
    """Each call of the generator, as documents whose targets are the sampled tokens."""
    calls, generate = [], Engine.generate

    def recording(engine, requests, *arguments):
        completions = generate(engine, requests, *arguments)
        pairs = ((list(request.prompt), one.tokens) for request, (one,) in zip(requests, completions, strict=True))
        calls.append([{"input_ids": ids + new, "weights": [0] * len(ids) + [1] * len(new)} for ids, new in pairs])
        return completions

    with mock.patch.object(Engine, "generate", recording):
        Trainer(config).fit(**options)
    return calls


@pytest.fixture
def on_policy(distill, tmp_path):
    """The student has so many spare token ids that it would draw some, which the teacher could not read."""

    def config(teacher="qwen3", layout=None, **settings):
        prompts = [{"prompt": text} for text in ("Once upon a time", "2 + 2 =", "Once upon a hill", "Why?", "A")]
        settings = {"model__name": str(tmp_path / "student"), "sampling__max_new_tokens": 6} | settings
        options = {"on_policy": True, "divergence": "reverse"}
        made = distill("llama", teachers.make(teacher, 258), layout, prompts, options, **settings)
        teachers.make("llama", 512).save_pretrained(tmp_path / "student")
        for folder in ("student", "teacher"):
            byte_tokenizer().save_pretrained(tmp_path / folder)
        return made

    return config


@pytest.mark.parametrize("layout", [{}, jobs.slow({"tensor": 2, "pipeline": 2}), jobs.slow({"shard": 2})], ids=named)
def test_on_policy_the_teacher_grades_the_students_own_samples(on_policy, write, layout):
    config = on_policy(layout=layout, data__eval=write("held.jsonl", [{"prompt": "Twice"}, {"prompt": "How?"}]))
    trained, held_out = jobs.on_ranks(processes(layout), fit_and_keep_samples, config)[0]
    assert_plain_step(config, trained, divergence="reverse")
    assert jobs.column(config, "target_tokens") == [sum(sum(record["weights"]) for record in trained)]
    models = plain.load(Path(config["output"], "model")), plain.load(config["objective"]["teacher"])
    assert_metrics(jobs.records(config, "eval")[0], teachers.metrics_of(*models, held_out, divergence="reverse"))
    assert "tokenizer" not in jobs.said(config)


@pytest.mark.slow
def test_on_policy_can_be_verified(on_policy):
    assert Trainer(on_policy()).verify()


def test_on_policy_a_resume_draws_the_same_samples(on_policy):
    whole, broken = (on_policy(output=name, train__length=2, model__lora={"rank": 2}) for name in ("whole", "broken"))
    samples = fit_and_keep_samples(whole)
    assert fit_and_keep_samples(broken, stop_at=1) + fit_and_keep_samples(broken) == samples
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))


def test_on_policy_refuses_answers_that_are_too_long_for_the_teacher_and_a_plain_loss(on_policy):
    config = on_policy("gpt2", sampling__max_new_tokens=60)
    with pytest.raises(InputError, match="may have 77 tokens, and the teacher has 64 positions"):
        jobs.fit(config)
    config["objective"]["lm_share"] = 0.5
    with pytest.raises(InputError, match="leave out lm_share"):
        jobs.fit(config)


def test_a_resume_is_exact_and_refuses_other_teacher_weights(distill, write):
    settings = {"train__length": 3, "data__eval": write("held.jsonl", HELD), "model__overrides": {"resid_pdrop": 0.5}}
    settings["eval__best"] = {"nearest": {"metric": "divergence"}}
    whole, broken = (distill("gpt2", output=name, **settings) for name in ("whole", "broken"))
    assert jobs.fit(whole).best["nearest"]["mode"] == "min"
    jobs.fit(broken, stop_at=1)
    folder = broken["objective"]["teacher"]
    teachers.make("qwen3", seed=2).save_pretrained(folder)
    with pytest.raises(InputError, match=r"another recipe:\n  objective.teacher \(its config.json and weights\)"):
        jobs.fit(broken)
    teachers.make("qwen3").save_pretrained(folder)
    jobs.fit(broken)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))
    assert jobs.stored(whole, "model/").keys() == dict(families.make("gpt2").named_parameters()).keys()
    (record,) = jobs.evaluate(broken)
    assert_metrics(record, teachers.metrics_of(plain.load(Path(broken["output"], "model")), plain.load(folder), HELD))
    assert "teacher: teacher\n" in Path(broken["output"], "model", "README.md").read_text()


@pytest.mark.parametrize("is_large", [False, jobs.slow(True)])
def test_verify_runs_the_teacher_in_plain_pytorch(distill, monkeypatch, is_large):
    config = distill(teacher="granite", options={"divergence": "jsd", "teacher_quantize": "nf4", **SOFT})
    if is_large:
        monkeypatch.setattr(compare, "_LARGEST_PARAMETERS", 30_000)
    verdict = Trainer(config).verify()
    assert verdict and len(verdict.losses) == 2
    with mock.patch("samestep.kernels.divergence._rows_of", return_value=torch.linspace(0, 1, families.VOCABULARY)):
        assert not Trainer(config).verify(steps=1)


@pytest.mark.slow
def test_verify_works_for_a_student_that_starts_as_its_teacher(distill):
    config = distill()
    config["objective"]["teacher"] = config["model"]["name"]
    verdict = Trainer(config).verify(steps=1)
    assert verdict and verdict.losses[0][1] > 0.01


def test_a_teachers_folder_is_relative_to_the_config_file(write, tmp_path):
    write("configs/big/config.json", "{}")
    file = write("configs/run.yaml", "objective: {kind: distill, teacher: big}")
    assert load_config(file).objective.teacher == str(tmp_path / "configs" / "big")


def test_what_cannot_work_is_refused_before_weights_load(distill, tmp_path):
    def refused(config, message):
        with mock.patch.object(ModelSpec, "load", side_effect=AssertionError), pytest.raises(InputError, match=message):
            jobs.fit(config)

    refused(
        distill(teacher=teachers.make("qwen3", 90)), "token id 100 is outside .* 90, which is that of objective.teacher"
    )
    long = distill(teacher="gpt2", records=plain.documents([70]), data__seq_len=70, layout={"micro_batch_tokens": 70})
    refused(long, "the teacher has 64 positions; set data.seq_len=64")
    config, t5 = distill(model__tokenizer="bytes"), encoder_decoders.folder_of("flan", tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(config["objective"]["teacher"])
    refused(config, "another tokenizer .* such as 258, which is no token for the student and '<tool>' for the teacher")
    refused(config, "Only added tokens differ, so you can set model.tokenizer=")
    refused(config | {"sampling": {"max_new_tokens": 3}}, "or set objective.on_policy=true")
    classifiers.word_tokenizer(encoder=False).save_pretrained(config["objective"]["teacher"])
    refused(config, "Choose a teacher with the student's tokenizer$")
    classifier = classifiers.folder_of(tmp_path, "llama", ["reward"])
    refused(config | {"objective": {"kind": "distill", "teacher": classifier}}, "has a score head")
    refused(config | {"objective": {"kind": "distill", "teacher": t5}}, "has to be a causal language model")
    refused(config | {"model": {"name": t5}}, "objective.kind = distill is for causal language models on text")
    refused(config | {"objective": {"kind": "distill"}}, "needs objective.teacher")
    refused(config | {"objective": {"teacher": t5}}, "teacher is for the kind distill")


def test_plans_count_the_teacher():
    """Neither model has weights here."""
    large = Path(__file__).parents[2] / "examples" / "large"
    alone = {
        "model": {"name": str(large / "llama-8b"), "lora": {}},
        "data": {"seq_len": 2048},
        "train": {"batch_size": 8},
    }
    teacher = {"kind": "distill", "teacher": str(large / "llama-70b")}

    def best(objective, gpus):
        job = Job.of(
            load_config(alone | {"objective": objective, "layout": {"shard": gpus}}), Cluster.named("h100", gpus, 8)
        )
        return ranked_candidates(job, Sizes.of(job.meta_model(), job.config))[0]

    shape = json.loads((large / "llama-70b" / "config.json").read_text())
    gathered = 2 * 2 * shape["vocab_size"] * shape["hidden_size"]
    without, sharded = best({}, 8), best(teacher, 8)
    assert sharded.layout == without.layout and sharded.time.total > 2 * without.time.total
    assert sharded.memory.weights - without.memory.weights == pytest.approx(2 * 70.55e9 / 8 + gathered, rel=1e-3)
    plan = Plan.of(load_config(alone | {"objective": teacher}), Cluster.named("h100", 1, 8))
    assert "a teacher in 4 bits: objective.teacher_quantize=nf4" in plan.problem
