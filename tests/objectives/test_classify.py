"""Classification and regression against plain transformers, on decoders and on encoders."""

import json
import random
from pathlib import Path

import classifiers
import pytest
import torch
import torch.nn.functional as F
from classifiers import folder_of, labeled
from transformers import AutoConfig, AutoTokenizer, pipeline

from samestep import Trainer, inference
from samestep.config import load_config
from samestep.errors import InputError
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.planner.cluster import Cluster
from samestep.planner.report import Plan
from samestep.report import charts, page
from samestep.report.run import read_runs
from samestep.scoring.reward_model import RewardModel
from samestep.trainer.verify import verify

import jobs
import plain
from layouts import configure, memory_for, named, processes

NAMES = ["cat", "dog", "eel"]
SINGLE = ["dog", "cat", "eel", "cat", "dog", "dog", "eel"]
MULTI = [["dog"], [], ["eel", "cat"], ["cat"], ["dog", "cat", "eel"], ["dog"], ["eel"]]
NUMBERS = [0.5, -1.25, 3.0, 2, 0.0, 1.5, -0.5]


@pytest.fixture
def classify(setup, tmp_path):
    def config(records, family="llama", layout=None, head=None, options=None, **settings):
        folder = folder_of(tmp_path, family, head)
        config = configure(setup, "llama", layout or {}, records, **settings)
        return classifiers.with_objective(config, "classify", folder, **options or {})

    return config


def encodings(folder, records, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [tokenizer(record["text"], record.get("text_pair"), **options) for record in records]


def plain_loss(scores, labels):
    if isinstance(labels[0], list):
        flags = torch.tensor([[float(name in label) for name in NAMES] for label in labels])
        return F.binary_cross_entropy_with_logits(scores, flags)
    if isinstance(labels[0], str):
        return F.cross_entropy(scores, torch.tensor([NAMES.index(label) for label in labels]))
    return F.mse_loss(scores[:, 0], torch.tensor(labels))


def assert_plain_step(config, records, **options):
    model = classifiers.load(folder := config["model"]["name"])
    scores = classifiers.scores(model, encodings(folder, records, **options))
    (loss := plain_loss(scores, [record["label"] for record in records])).backward()
    plain.assert_close(jobs.gradients(config), classifiers.gradients(model))
    assert jobs.column(config, "loss") == [pytest.approx(loss.item(), rel=2e-5)]
    return scores


@pytest.mark.parametrize(
    ("family", "layout", "labels"),
    [
        ("llama", {}, SINGLE),
        ("gpt2", {}, MULTI),
        ("bloom", {}, NUMBERS),  # padded
        ("llama", {"tensor": 2, "context": 2, "pipeline": 2}, SINGLE),
        jobs.slow("llama", {"replicate": 2, "shard": 2}, MULTI),
        jobs.slow("llama", {"context": 2, "context_exchange": "ring"}, NUMBERS),
        jobs.slow("phi", {"tensor": 2, "sequence_parallel": False}, MULTI),
        jobs.slow("qwen3_5_text", {}, SINGLE),
    ],
    ids=lambda value: type(value[0]).__name__ if isinstance(value, list) else named(value),
)
def test_every_gradient_of_a_decoder_is_plain_pytorchs(classify, write, family, layout, labels):
    records = labeled(labels)
    head = ["score"] if labels is NUMBERS else NAMES
    config = classify(records, family, layout, head, data__eval=write("held.jsonl", records), eval__at_start=True)
    jobs.fit(config, processes(layout))
    scores = assert_plain_step(config, records).detach()
    assert "Not using" not in jobs.said(config) and "score head of" in jobs.said(config)

    from sklearn import metrics

    found = jobs.records(config, "eval")[0]
    if labels is NUMBERS:
        assert found["mae"] == pytest.approx(metrics.mean_absolute_error(labels, scores[:, 0]), rel=1e-5)
        assert found["pearson"] == pytest.approx(
            torch.stack([scores[:, 0], torch.tensor(labels)]).corrcoef()[0, 1].item(), 1e-4
        )
        return
    truth = (
        [[name in label for name in NAMES] for label in labels] if labels is MULTI else list(map(NAMES.index, labels))
    )
    predicted = scores > 0 if labels is MULTI else scores.argmax(dim=1)
    assert found["accuracy"] == jobs.column(config, "accuracy")[0] == metrics.accuracy_score(truth, predicted)
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("bert", {"shard": 2}), ("roberta", {}), jobs.slow("distilbert", {"replicate": 2}), jobs.slow("modernbert", {})],
    ids=named,
)
def test_every_gradient_of_an_encoder_is_plain_pytorchs_on_pairs_of_texts_that_are_cut(classify, family, layout):
    draw = random.Random(1)
    records = [record | {"text_pair": classifiers.text(draw)} for record in labeled(SINGLE)]
    del records[0]["text_pair"]
    config = classify(records, family, layout, NAMES, data__seq_len=20)
    jobs.fit(config, processes(layout))
    assert_plain_step(config, records, truncation=True, max_length=20)
    long = sum(len(encoding["input_ids"]) > 20 for encoding in encodings(config["model"]["name"], records))
    assert f"{long} cut, being longer than data.seq_len = 20" in jobs.said(config)


def test_a_new_head_depends_on_the_seed_and_not_on_the_layout_or_the_order_of_the_records(classify):
    records = labeled(SINGLE)
    first = classifiers.initial_weights(classify(records, output="first"))
    second = classifiers.initial_weights(classify(records[::-1], layout={"pipeline": 2}, output="second"), ranks=2)
    jobs.assert_identical(first, second)
    other = classifiers.initial_weights(config := classify(records, seed=1))
    assert [name for name in first if not torch.equal(first[name], other[name])] == ["score.weight"]
    assert "The score head is new, since" in jobs.said(config) and "no place for" not in jobs.said(config)


@pytest.mark.parametrize(
    ("labels", "names", "is_kept"),
    [(SINGLE, ["eel", "cat", "dog"], True), ([2, 0, 1], ["eel", "cat", "dog"], True), ([*"xzy"], [*"xyz"], False)],
    ids=["names", "indices", "others"],
)
def test_a_classifiers_head_is_kept_only_if_its_labels_agree(classify, labels, names, is_kept):
    config = classify(labeled(labels), "bert", head=["eel", "cat", "dog"])
    weights, base = classifiers.initial_weights(config), classifiers.load(config["model"]["name"]).state_dict()
    changed = sorted(name for name in weights if not torch.equal(weights[name], base[name]))
    assert changed == ([] if is_kept else ["classifier.bias", "classifier.weight"])
    assert ("is kept" if is_kept else "The score head is new: that of") in jobs.said(config)
    assert (
        list(AutoConfig.from_pretrained(Trainer(config).export(config["output"] + "-out")).id2label.values()) == names
    )


@pytest.mark.parametrize(
    ("family", "labels", "model"),
    [
        ("gpt2", SINGLE, {}),
        ("bert", MULTI, {}),
        ("llama", SINGLE, {"lora": {"rank": 2}}),
        ("bert", NUMBERS, {"lora": {"rank": 2}}),
        jobs.slow("distilbert", SINGLE, {"lora": {"rank": 2, "dora": True}}),
        jobs.slow("roberta", SINGLE, {"freeze": "*", "keep_trainable": "head"}),
        jobs.slow("modernbert", SINGLE, {"lora": {"rank": 2}}),
    ],
    ids=lambda value: (
        type(value[0]).__name__ if isinstance(value, list) else "-".join(value) if type(value) is dict else value
    ),
)
def test_the_export_gives_the_runs_scores_in_a_pipeline_on_padded_batches(classify, write, family, labels, model):
    records = labeled(labels)
    config = classify(records, family, data__eval=write("held.jsonl", records), train__length=2, optimizer__lr=0.05)
    config["model"] |= model
    jobs.fit(config)
    assert "Warning" not in jobs.said(config).replace("WARNING", "Warning")
    exports = {Path(config["output"], "model"): {}}
    if "lora" in model:
        (adapter,) = exports
        assert "--merge" in jobs.said(config) and "--merge" in (adapter / "README.md").read_text()
        exports[adapter] = {"config": AutoConfig.from_pretrained(adapter / "classifier_config.json")}
        exports[Trainer(config).export(adapter.with_name("merged"), merge=True)] = {}
    for export, options in exports.items():
        loaded = classifiers.load(export, **options) if options else str(export)
        classifier = pipeline("text-classification", loaded, tokenizer=str(export) if options else None, device="cpu")
        results = classifier([record["text"] for record in records], batch_size=4, top_k=None, function_to_apply="none")
        names = ["score"] if labels is NUMBERS else NAMES
        by_name = [{entry["label"]: entry["score"] for entry in result} for result in results]
        loss = plain_loss(torch.tensor([[scores[name] for name in names] for scores in by_name]), labels)
        assert loss.item() == pytest.approx(jobs.column(config, "loss", "eval")[-1], rel=2e-5)
        card = (export / "README.md").read_text()
        assert "pipeline_tag: text-classification" in card and f"`{names[-1]}` |" in card
        with pytest.raises(InputError, match="generates no text"):
            inference.sample(str(export), "w1", 1, 0, 0)
    assert jobs.column(config, "loss")[0] > jobs.column(config, "loss", "eval")[-1]
    # An export is evaluated with its own labels, without the training data.
    alone = {"model": {"name": str(next(iter(exports)))}, "data": {"eval": config["data"]["eval"]}}
    (record,) = jobs.evaluate(alone | {key: config[key] for key in ("objective", "layout")})
    assert record["loss"] == pytest.approx(jobs.column(config, "loss", "eval")[-1], rel=2e-5)


def test_a_run_with_boolean_labels_is_stored_reported_and_no_teacher(classify):
    config = classify(labeled([True, False] * 4), "llama", train__length=1, objective={"kind": "classify"})
    config["objective"]["labels"], config["model"]["lora"] = [True, False], {"rank": 2}
    jobs.fit(config)
    run = config["output"]
    assert load_config(f"{run}/config.yaml").objective.labels == ["true", "false"]
    assert "Accuracy" in [chart.title for chart in charts.curves(read_runs([run]))["learning"]]
    for teacher, message in {run: "is a run folder; its model is", f"{run}/model": "has a score head"}.items():
        with pytest.raises(InputError, match=message):
            TeacherSpec.of(load_config({"objective": {"kind": "distill", "teacher": teacher}}))
    with pytest.raises(InputError, match="is a run folder; its model is"):
        RewardModel(run, torch.device("cpu"))
    with pytest.raises(InputError, match=r"is a run folder, and its config is .*config\.yaml"):
        load_config(run)
    with pytest.raises(InputError, match="put the names in quotes"):
        jobs.fit(classify(labeled([0, 1] * 4), "llama") | {"objective": config["objective"], "output": f"{run}-2"})


def test_a_label_that_only_the_evaluation_set_has_is_named_and_counts_as_wrong(classify, write):
    held = labeled(["cat", "<fox>", "dog", "<fox>", "eel"])
    config = classify(labeled(SINGLE), head=NAMES, data__eval=write("held.jsonl", held), eval__at_start=True)
    config["eval"]["best"] = {"best": {"metric": "f1"}}
    assert jobs.fit(config).best["best"]["mode"] == "max"
    assert "no output for the labels '<fox>' (2)" in jobs.said(config)
    numbers = config["data"] | {"eval": write("numbers.jsonl", labeled([0, 1, 2] * 2))}
    assert jobs.evaluate(config | {"data": numbers})[0]["accuracy"] == 0  # no order was given, so they are no positions
    scores = classifiers.scores(classifiers.load(folder := config["model"]["name"]), encodings(folder, held))
    predicted, found = [NAMES[index] for index in scores.argmax(dim=1)], jobs.records(config, "eval")[0]
    assert found["loss"] == pytest.approx(plain_loss(scores[0::2], NAMES).item(), rel=2e-5)
    assert found["accuracy"] == sum(record["label"] == name for record, name in zip(held, predicted, strict=True)) / 5
    confusions = jobs.column(config, "confusions", "confusions")[0]
    wrong = [(record["label"], name) for record, name in zip(held, predicted, strict=True) if record["label"] != name]
    assert {(entry["label"], entry["predicted"]): entry["count"] for entry in confusions} == {
        pair: wrong.count(pair) for pair in wrong
    }
    html = page.render(read_runs([config["output"]]), "")
    assert "Commonest confusions" in html and "&lt;fox&gt;" in html and "token accuracy" not in jobs.said(config)

    write("run.jsonl", labeled(["x", "y"]))  # in place of the training data. The run has stored its labels
    assert jobs.evaluate(config) == jobs.records(config, "eval")[-1:]


@pytest.mark.parametrize(
    ("family", "model"), [("bert", {"overrides": {"hidden_dropout_prob": 0.3}}), ("llama", {"lora": {}})]
)
def test_a_resume_is_exact_and_other_labels_are_another_recipe(classify, write, family, model):
    settings = {"train__length": 3, "train__batch_size": 4}
    whole, broken = (classify(labeled(SINGLE), family, output=name, **settings) for name in ("whole", "broken"))
    for config in (whole, broken):
        config["model"] |= model
    jobs.fit(whole)
    jobs.fit(broken, stop_at=1)
    changed = broken | {"data": broken["data"] | {"train": write("changed.jsonl", labeled([*SINGLE[:-1], "fox"]))}}
    with pytest.raises(InputError, match="another recipe"):
        jobs.fit(changed)
    with pytest.raises(InputError, match="has a head for cat, dog, eel, and this run needs one for"):
        jobs.fit(changed, accept_changes=True)
    jobs.fit(broken)
    jobs.assert_identical(jobs.stored(broken), jobs.stored(whole))


@pytest.mark.parametrize("family", ["llama", jobs.slow("bert")])
def test_half_precision_is_near_fp32_also_after_running_out_of_memory(classify, family):
    config = classify(records := labeled(SINGLE), family, {"micro_batch_tokens": 400}, NAMES, train__precision="bf16")
    with memory_for(50, spared=0) as callbacks:
        jobs.fit(config, callbacks=callbacks)
    assert ("Out of memory: taking the step again" in jobs.said(config)) == (family == "llama")
    model = classifiers.load(folder := config["model"]["name"])
    plain_loss(classifiers.scores(model, encodings(folder, records)), SINGLE).backward()
    found, expected = jobs.gradients(config), classifiers.gradients(model)
    error = torch.cat([(found[name] - expected[name]).flatten() for name in expected]).norm()
    assert error < 0.05 * torch.cat([gradient.flatten() for gradient in expected.values()]).norm()


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("llama", {"lora": {"rank": 2}, "quantize": "nf4"}),
        ("roberta", {}),
        jobs.slow("bert", {"lora": {}, "quantize": "nf4"}),
    ],
)
def test_verify_compares_the_head_too(classify, family, model):
    config = classify(labeled(SINGLE), family)
    config["model"] |= model
    if family == "llama":
        del config["data"]["train"]
    verdict = verify(load_config(config), steps=2)
    assert verdict.agrees, verdict
    assert any(name.startswith(("score.", "classifier.")) for name in verdict.differences)


def test_a_plan_has_no_lm_head_and_an_encoder_has_no_plan(classify):
    config = classify(labeled(SINGLE), "qwen3")
    plan = Plan.of(load_config(config), Cluster.named("h100", 1, 8))
    assert plan.sizes.head == 2 * 32 and plan.records()[0]["memory_from"] == "trace"
    with pytest.raises(InputError, match="is an encoder, which every device holds in full"):
        Plan.of(load_config(classify(labeled(SINGLE), "bert")), Cluster.named("h100", 1, 8))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"layout__tensor": 2}, "layout.tensor = 2 is not possible with an encoder"),
        ("roberta", {"data__seq_len": 50}, "has 50 tokens, and the model takes 48"),
        ("granite", {}, "for which transformers has no sequence classification model"),
        ("llama", {"data__packing": "whole"}, "data.packing = whole is not possible"),
        ("llama", {"eval__prompts": ["w1"]}, "eval.prompts does not apply"),
        ("llama", {"model__overrides": {"num_labels": 3}}, "the objective decides the model's outputs"),
        ("llama", {"model__lora": {}, "model__freeze": "head"}, "under LoRA the score head has to train"),
    ],
)
def test_what_cannot_work_is_refused(classify, family, settings, message):
    with pytest.raises(InputError, match=message):
        jobs.fit(classify([*labeled(SINGLE), {"text": "w1 " * 60, "label": "cat"}], family, **settings))


def test_the_dump_of_the_data_trains_like_the_data(classify, tmp_path):
    records = [record | {"text_pair": "w5 w6"} for record in labeled(MULTI)]
    config = classify(records, "bert", head=NAMES)
    (tmp_path / "config.json").write_text(json.dumps(config))
    dump = jobs.forked_command("data", tmp_path / "config.json", "--dump").stdout
    Path(config["data"]["train"]).write_text(dump)
    jobs.fit(config)
    assert "(token ids)" in jobs.said(config)
    assert_plain_step(config, records)
