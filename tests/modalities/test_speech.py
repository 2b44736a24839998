"""A causal language model as a recognizer, and BEST-RQ: steps, resuming, error rates and exports."""

import json
import math
import shutil
from pathlib import Path

import pytest
import spoken
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from samestep import Trainer
from samestep.config import Config
from samestep.config.load import load_config
from samestep.config.recipe import differences, recipe
from samestep.errors import InputError
from samestep.inference import sample
from samestep.modalities.audio.scoring import count_errors
from samestep.planner import automatic
from samestep.planner.cluster import Cluster
from samestep.planner.report import Plan
from samestep.trainer.verify import verify

import jobs
import plain
import quantized

AUGMENTED = {"speeds": [0.8, 1.0, 1.2], "spec_augment": {"time_share": 0.2}}
SPLIT = {"tensor": 2, "context": 2, "pipeline": 2}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    spoken.write(folder := tmp_path_factory.mktemp("spoken"))
    return folder


@pytest.fixture(scope="module")
def clips(folder):
    files = sorted((folder / "audio").iterdir())
    return [(spoken.frames_of(file), ids) for file, (_, ids) in zip(files, spoken.CLIPS, strict=True)]


@pytest.fixture
def speech(setup, folder):
    def config(family="llama", output="run", layout=(), **settings):
        given = {"data__train": str(folder / "clips.jsonl"), "model__tokenizer": str(folder / "words")}
        given |= {f"layout__{key}": value for key, value in dict(layout).items()}
        return setup(spoken.CLIPS, family, output, **given | settings)

    return config


def export_of(config):
    return Path(config["output"], "model")


# fmt: off
STEPS = [
    ("lm", "llama", 1, {}, {}),
    ("lm", "gpt2", 1, {"micro_batch_tokens": 48}, {}),  # adds positions to its embeddings
    ("lm", "granite", 1, {}, {}),  # scales them afterwards
    ("lm", "gemma2", 1, {}, {}),  # and this one within
    ("lm", "lfm2", 1, {}, {}),  # has convolution layers
    ("lm", "bloom", 1, {}, {}),  # cannot be packed
    ("lm", "llama", 8, SPLIT, {"data__packing": "whole"}),
    ("lm", "mixtral", 2, {"expert": 2}, {"train__batch_size": 1, "data__shuffle": False}),  # a rank with no clip
    ("bestrq", "qwen3", 1, {}, {}),
    pytest.param("bestrq", "llama", 4, {"tensor": 2, "pipeline": 2}, {}, marks=slow),
    pytest.param("lm", "qwen3", 4, {"replicate": 2, "micro_batch_tokens": 48}, {}, marks=slow),
    pytest.param("lm", "deep", 4, {"pipeline": 2, "pipeline_schedule": "zero_bubble"}, {}, marks=slow),
    pytest.param("lm", "deep", 2, {"pipeline": 2, "pipeline_schedule": "interleaved"}, {}, marks=slow),
    pytest.param("lm", "gpt2", 4, {"pipeline": 2, "context": 2}, {}, marks=slow),
    pytest.param("lm", "mixtral", 8, {**SPLIT, "expert": 2}, {}, marks=slow),
    pytest.param("lm", "llama", 2, {"tensor": 2, "sequence_parallel": False}, {}, marks=slow),
    pytest.param("lm", "llama", 4, {"pipeline": 2}, {"model__freeze": ["*"]}, marks=slow),
    pytest.param("lm", "llama", 8, SPLIT, {"model__lora": {"rank": 2}}, marks=slow),
    pytest.param("bestrq", "llama", 2, {"tensor": "auto"}, {}, marks=slow),
    pytest.param("bestrq", "qwen3", 8, SPLIT, {}, marks=slow),
    pytest.param("bestrq", "phi", 2, {}, {"model__lora": {"rank": 2}}, marks=slow),
]
# fmt: on


@pytest.mark.parametrize(("kind", "family", "ranks", "layout", "more"), STEPS)
def test_gradients_are_plain_pytorchs(speech, clips, kind, family, ranks, layout, more):
    """At a learning rate of 0, the export has the weights that the step began with."""
    config = speech(family, layout=layout, objective__kind=kind, optimizer__lr=0, **jobs.KEEP_GRADIENTS | more)
    jobs.fit(config, ranks)
    reference = spoken.Recogniser(export_of(config), "model__lora" in more and config["model"]["name"])
    if "model__freeze" in more:
        reference.model.requires_grad_(False)
    loss, gradients = reference.step(clips[: config["train"]["batch_size"]])
    assert jobs.column(config, "loss") == [pytest.approx(loss, rel=2e-6)]
    plain.assert_close(jobs.gradients(config), gradients)


@pytest.mark.parametrize("kind", ["lm", pytest.param("bestrq", marks=slow)])
def test_qlora_has_the_gradients_of_the_dequantized_base(speech, clips, tmp_path, kind):
    qlora = {"model__lora": {"rank": 2}, "model__quantize": "nf4"}
    jobs.fit(config := speech(objective__kind=kind, optimizer__lr=0, **jobs.KEEP_GRADIENTS | qlora))
    quantized.round_to_nf4(plain.load(config["model"]["name"])).save_pretrained(tmp_path / "dequantized")
    loss, gradients = spoken.Recogniser(export_of(config), str(tmp_path / "dequantized")).step(clips)
    assert jobs.column(config, "loss") == [pytest.approx(loss, rel=2e-6)]
    plain.assert_close(jobs.gradients(config), gradients)


@pytest.mark.parametrize("kind", ["lm", pytest.param("bestrq", marks=slow)])
def test_augmentation_depends_on_neither_resuming_nor_the_layout(speech, kind):
    common = {"objective__kind": kind, "data__audio": AUGMENTED, "train__length": 6, "train__batch_size": 3}
    whole, resumed, spread = (speech(output=name, **common) for name in ("whole", "resumed", "spread"))
    jobs.fit(whole)
    for config, ranks in ((resumed, 1), (spread, 2)):
        jobs.fit(config, stop_at=2)
        jobs.fit(config, ranks)
        assert jobs.column(config, "tokens") == jobs.column(whole, "tokens")
        assert jobs.column(config, "loss") == pytest.approx(jobs.column(whole, "loss"), rel=1e-4)
    jobs.assert_identical(jobs.stored(resumed), jobs.stored(whole))


def test_each_epoch_has_its_own_augmentation_and_evaluation_has_none(speech, folder):
    common = {"optimizer__lr": 0, "train__length": 3, "data__eval": str(folder / "clips.jsonl")}
    runs = {name: speech(output=name, data__audio={name: value}, **common) for name, value in AUGMENTED.items()}
    jobs.fit(none := speech(**common))
    for name, config in runs.items():
        jobs.fit(config)
        assert len({round(loss, 5) for loss in jobs.column(config, "loss") + jobs.column(none, "loss")}) == 4
        assert len(set(jobs.column(config, "tokens"))) == (3 if name == "speeds" else 1)
        assert jobs.column(config, "loss", "eval") == jobs.column(none, "loss", "eval")


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture
def trained(speech, kept):
    if not kept:
        kept.update(speech(output="trained", train__length=8, schedule__kind="constant"))
        jobs.fit(kept)
    return kept


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {}), (4, {"context": 2, "micro_batch_tokens": 48}), pytest.param(8, SPLIT, marks=slow)],
)
def test_error_rates_are_those_of_plain_greedy_decoding(speech, trained, tmp_path, clips, ranks, layout):
    """The references differ in every way from what the model has learnt."""
    other = [[5, 6, 7], [9, 9, 4], [8, 30, 50, 4, 77, 5], [7], [], [42], [5, 6, 5]]
    spoken.write(tmp_path, [(seconds, ids) for (seconds, _), ids in zip(spoken.CLIPS, other, strict=True)])
    reference, clips = spoken.Recogniser(export_of(trained)), [*zip([c[0] for c in clips], other, strict=True)]
    said = [reference.transcribe(frames, min(2 * len(ids) + 10, 47 - len(frames))) for frames, ids in clips]
    said = [spoken.words(token for token in ids if token != spoken.START) for ids in said]
    rates = count_errors([spoken.words(ids) for _, ids in clips], said).rates()
    assert 0 < rates["wer"] < 1
    config = speech(layout=layout, model__name=str(export_of(trained)), data__eval=str(tmp_path / "clips.jsonl"))
    (record,) = jobs.evaluate(config, ranks)
    assert {key: record[key] for key in rates} == rates


def test_generate_transcribes_a_file(trained, folder, clips, tmp_path):
    reference = spoken.Recogniser(export_of(trained))
    for file, (frames, _) in list(zip(sorted((folder / "audio").iterdir()), clips, strict=True))[:3]:
        assert sample(trained["output"], str(file), 9, None, 0) == spoken.words(reference.transcribe(frames, 9))
    with pytest.raises(InputError, match=r"the audio file .*hello does not exist"):
        sample(trained["output"], "hello", 9, None, 0)
    copy = shutil.copytree(export_of(trained), tmp_path / "copy")
    (copy / "speech.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="needs a newer samestep"):
        sample(str(copy), str(file), 9, None, 0)


def test_a_recognizer_starts_from_pretraining(speech, model_of, folder):
    jobs.fit(first := speech("qwen3", "first", objective__kind="bestrq", train__length=10))
    losses = jobs.column(first, "loss")
    assert losses[0] == pytest.approx(math.log(8192), abs=0.5) and losses[-1] < losses[0] - 1
    with pytest.raises(InputError, match="train a recognizer"):
        sample(first["output"], str(folder / "audio/0.wav"), 9, None, 0)

    start = {"model__name": str(export_of(first)), "model__tokenizer": None, "optimizer__lr": 0}
    jobs.fit(second := speech(**start))
    jobs.assert_identical(jobs.stored(second, "model/"), jobs.stored(first, "model/"))
    jobs.assert_identical(
        jobs.stored(second, "speech/", "projection.weight"), jobs.stored(first, "speech/", "projection.weight")
    )
    assert jobs.stored(second, "speech/").keys() == {"projection.weight", "projection.bias"}
    base, kept = (load_file(Path(each, "model.safetensors")) for each in (model_of("qwen3"), export_of(first)))
    assert {name for name in base if torch.equal(base[name], kept[name])} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }
    with pytest.raises(InputError, match=r"trained on other frames; set data\.audio\.bins=80$"):
        jobs.fit(speech(output="third", data__audio={"bins": 40}, **start))


@slow
def test_a_lora_recognizer_resumes_and_transcribes(speech, folder, clips):
    common = {"model__lora": {"rank": 4}, "train__length": 40, "data__eval": str(folder / "clips.jsonl")}
    whole, resumed = speech(output="whole", **common), speech(output="resumed", **common)
    jobs.fit(whole), jobs.fit(resumed, stop_at=3), jobs.fit(resumed)
    jobs.assert_identical(jobs.stored(resumed), jobs.stored(whole))
    said = spoken.Recogniser(export_of(whole), whole["model"]["name"]).transcribe(clips[0][0], 9)
    for name in (whole["output"], str(export_of(whole))):
        assert sample(name, str(folder / "audio/0.wav"), 9, None, 0) == spoken.words(said)


def test_half_precision_and_a_separate_learning_rate_for_the_projection(speech):
    groups = [{"match": "speech.*", "lr": 1e-2}]
    config = speech(train__precision="bf16", train__length=5, optimizer__lr=1e-9, optimizer__groups=groups)
    jobs.fit(config)
    assert jobs.column(config, "loss")[-1] < jobs.column(config, "loss")[0] - 0.05
    assert load_file(export_of(config) / "speech.safetensors")["projection.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(("kind", "outputs"), [("lm", 0), pytest.param("bestrq", 8192, marks=slow)])
def test_a_plan_has_the_speech_layers(speech, kind, outputs):
    config = speech(model__freeze=["*"], objective__kind=kind, optimizer__groups=[{"match": "speech.*", "lr": 1}])
    hidden = json.loads(Path(config["model"]["name"], "config.json").read_text())["hidden_size"]
    if dist.is_initialized():  # left by an offloaded run in this process
        dist.destroy_process_group()
    plan = Plan.of(load_config(config), Cluster.named("cpu", 1, memory_gib=1))
    assert plan.sizes.cost.trainable == hidden * (7 * 80 + 1 + outputs) and plan.candidates[0].traced


@slow
def test_auto_axes_trace_a_recognizer_with_a_frozen_model(speech):
    config = speech(model__freeze=["*"], layout={"tensor": "auto", "pipeline": "auto"})
    jobs.on_ranks(2, _fit_traced, config)
    assert "(from a trace)" in jobs.said(config) and "trace failed" not in jobs.said(config)


def _fit_traced(config):
    automatic._TRACE_ABOVE = 0
    Trainer(config).fit()


def test_error_rates_go_as_far_as_the_rows_do(speech, trained, folder):
    """Even beyond the positions that a model with rotary embeddings claims."""
    common = {"model__name": str(export_of(trained)), "data__eval": str(folder / "clips.jsonl")}
    (wanted,) = jobs.evaluate(speech(output="all", **common))
    (found,) = jobs.evaluate(speech(model__overrides={"max_position_embeddings": 8}, **common))
    assert found["wer"] == wanted["wer"] < 0.5


@pytest.mark.parametrize("kind", ["lm", pytest.param("bestrq", marks=slow)])
def test_verify_agrees_with_plain_pytorch(speech, kind):
    verdict = verify(load_config(speech(objective__kind=kind, data__audio=AUGMENTED)), 2)
    assert verdict.agrees and "speech.projection.weight" in verdict.differences


def test_a_run_stored_without_the_audio_section_has_the_same_recipe(setup):
    config = Config.model_validate(setup(plain.documents([5])))
    stored = config.model_dump(mode="json")
    del stored["data"]["audio"]
    assert differences(recipe(Config.model_validate(stored)), recipe(config)) == {}
    stored["data"]["audio"] = {"speeds": [0.9], "normalise_text": False}
    assert differences(recipe(config), recipe(Config.model_validate(stored))) == {"data.audio.speeds": [[1.0], [0.9]]}


@slow
def test_a_small_recognizer_learns_spoken_digits(shared_data, tmp_path, write):
    root = shared_data / "speech_fsdd"
    records = [json.loads(line) for line in (root / "manifest.jsonl").read_text().splitlines()]
    records = [record | {"audio": str(root / record["audio"])} for record in records]
    held_out = [record for record in records if record["take"] == 4]
    files = write("train.jsonl", [record for record in records if record["take"] != 4]), write("dev.jsonl", held_out)
    overrides = [f"data.train={files[0]}", f"data.eval={files[1]}", f"output={tmp_path / 'run'}", "layout.device=cpu"]
    config = load_config(Path(__file__).parents[2] / "examples/speech.yaml", overrides).model_dump(mode="json")
    jobs.fit(config)
    right = [sample(config["output"], record["audio"], 20, None, 0) == record["text"] for record in held_out]
    assert len(right) == 60 and sum(right) > 30
    assert jobs.column(config, "wer", "eval")[-1] == pytest.approx(1 - sum(right) / 60)
