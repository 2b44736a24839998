import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import GenerationMixin

from samestep import Trainer
from samestep.data import summary
from samestep.errors import InputError
from samestep.inference import sample

import building
import jobs
import media_models as tiny
import plain

soundfile, jiwer = pytest.importorskip("soundfile"), pytest.importorskip("jiwer")

SOUNDS = [tiny.sound(seed, seconds) for seed, seconds in enumerate([0.3, 0.9, 0.5, 0.6, 1.2])]
TEXTS = ["one", "two and three", "vier fünf", "six"]
CLIPS = [{"audio": f"{at}.wav", "text": text} for at, text in enumerate(TEXTS)]
PAIRS = list(zip(SOUNDS, TEXTS, strict=False))
GERMAN = {"language": "de", "task": "transcribe"}


@pytest.fixture
def hearing(setup, tmp_path, tmp_path_factory):
    for at, samples in enumerate(SOUNDS):
        soundfile.write(tmp_path / f"{at}.wav", samples, 16_000, "FLOAT")

    def config(records, family="whisper", **settings):
        folder = tiny.folder_of(family, tmp_path_factory.getbasetemp())
        return setup(records, **{"model__name": folder, "data__seq_len": "auto", "data__packing": "auto"} | settings)

    return config


def counts(config):
    return summary.counts(building.modality_of(config).datasets.train)


def assert_same_step(config, model, processor, rows):
    expected, gradients = tiny.step(model, processor, rows)
    (record,) = jobs.records(config)
    assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    plain.assert_close(jobs.gradients(config), gradients)


def transcript(model, processor, samples, most):
    if model.config.model_type == "whisper":
        features = processor(audio=samples, sampling_rate=16_000, return_tensors="pt").input_features
        prompt = {"input_features": features, "decoder_input_ids": torch.tensor([processor.tokenizer.prefix_tokens])}
        ids = GenerationMixin.generate(model, **prompt, max_new_tokens=most)[0]
    else:
        prompt = tiny.encode(processor, tiny.chat([samples]), add_generation_prompt=True)
        ids = model.generate(**prompt, max_new_tokens=most)[0, prompt["input_ids"].shape[1] :]
    return processor.decode(ids, skip_special_tokens=True)


def test_whispers_gradients_under_sharding_are_those_of_plain_pytorch(hearing):
    segment = {"audio": "4.wav", "offset": 0.25, "duration": 0.5, "text": "a part"}
    config = hearing([*CLIPS, segment], layout__shard=2, model__processor={"language": "de"}, **jobs.KEEP_GRADIENTS)
    jobs.fit(config, 2)
    model, processor = tiny.load(config["model"]["name"], **GERMAN)
    model.model.encoder.embed_positions.requires_grad_(False)  # as the model's constructor has it
    assert_same_step(config, model, processor, [*PAIRS, (SOUNDS[4][4000:12000], "a part")])
    assert tiny.load(Path(config["output"], "model"))[1].tokenizer("a").input_ids == processor.tokenizer("a").input_ids


def test_an_audio_language_model_takes_transcripts_chats_and_text(hearing):
    parts = [{"type": "audio", "audio": "1.wav"}, {"type": "text", "text": "or"}, {"type": "audio", "path": "2.wav"}]
    records = [CLIPS[0], {"messages": tiny.chat("Hi", "Ho")}, {"prompt": "Who?", "completion": "Me", "audio": "3.wav"}]
    records.append({"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "Both"}]})
    config = hearing(records, "qwen2_audio", layout__shard=2, **jobs.KEEP_GRADIENTS)
    jobs.fit(config, 2)
    chats = [([SOUNDS[0]], "one"), ("Hi", "Ho"), ([SOUNDS[3], "Who?"], "Me"), ([SOUNDS[1], "or", SOUNDS[2]], "Both")]
    model, processor = tiny.load(config["model"]["name"])
    model.model.audio_tower.embed_positions.requires_grad_(False)
    assert_same_step(config, model, processor, [tiny.chat(*turns) for turns in chats])
    assert "Kernels: no padding" in jobs.said(config)


@pytest.mark.parametrize("family", ["whisper", "qwen2_audio"])
def test_error_rates_are_those_of_the_exports_transcripts(hearing, tmp_path, family):
    settings = {"train__length": 12, "optimizer__lr": 3e-2, "eval__sample_tokens": 32}
    config = hearing(CLIPS, family, data__audio={"normalise_text": False}, **settings)
    config["data"]["eval"] = config["data"]["train"]
    jobs.fit(config)
    (record,), (model, processor) = jobs.records(config, "eval"), tiny.load(Path(config["output"], "model"))
    said = [" ".join(transcript(model, processor, samples, 32).split()) for samples, _ in PAIRS]
    assert (record["wer"], record["cer"]) == pytest.approx((jiwer.wer(TEXTS, said), jiwer.cer(TEXTS, said)))
    assert 0 < record["cer"] != 1
    (spread,) = jobs.evaluate(config, 3)
    sums = "loss", "loss_per_document", "perplexity"
    assert spread == record | {name: pytest.approx(record[name], rel=1e-5) for name in sums}
    assert sample(config["output"], str(tmp_path / "1.wav"), 32, None, 0).split() == said[1].split()
    with pytest.raises(InputError, match=r"a clip has 1\.2 s, and the model hears 1 s"):
        sample(config["output"], str(tmp_path / "4.wav"), 32, None, 0)


def test_a_clip_after_the_last_answer_has_a_loss_and_no_error_rate(hearing, write):
    late = {"messages": [*tiny.chat("Hi", "Ho"), {"role": "user", "content": [{"type": "audio", "path": "1.wav"}]}]}
    sets = [write("one.jsonl", CLIPS[:1]), write("both.jsonl", [CLIPS[0], late])]
    one, both = jobs.evaluate(hearing(CLIPS, "qwen2_audio", data__eval=sets, eval__sample_tokens=2))
    assert (one["wer"], one["cer"]) == (both["wer"], both["cer"])
    assert both["target_tokens"] == one["target_tokens"] + len("Ho") + 1


def test_whisper_with_lora_and_a_frozen_encoder(hearing, tmp_path):
    from peft import PeftModel

    config = hearing(CLIPS, model__lora={"rank": 2}, model__freeze="audio", train__length=2)
    config["data"]["eval"] = config["data"]["train"]
    jobs.fit(config)
    assert {name.split(".")[1] for name in jobs.stored(config, "model/")} == {"decoder"}
    (record,), adapter = jobs.records(config, "eval"), str(Path(config["output"], "model"))
    merged, processor = tiny.load(Trainer(config).export(tmp_path / "merged", merge=True))
    for model in (merged, PeftModel.from_pretrained(tiny.load(config["model"]["name"])[0], adapter)):
        assert tiny.scores(model, processor, PAIRS)["loss"].item() == pytest.approx(record["loss"], rel=1e-5)
    assert sample(adapter, str(tmp_path / "0.wav"), 8, None, 0) == transcript(merged, processor, SOUNDS[0], 8).strip()


def test_augmentation_depends_on_a_rows_position_alone(hearing):
    def losses(output, ranks=1, **audio):
        config = hearing(CLIPS, output=output, data__audio=audio, optimizer__lr=0, train__length=3)
        config["data"]["eval"], config["eval"] = config["data"]["train"], {"sample_tokens": 1}
        if ranks > 1:
            jobs.fit(config, ranks, stop_at=2)
        jobs.fit(config)
        return jobs.column(config, "loss") + jobs.column(config, "loss", "eval")

    *_, unchanged = losses("plain")
    for name, value in {"speeds": [0.95, 1.3, 1.6], "spec_augment": {"time_share": 0.5}}.items():
        *steps, evaluation = losses(name, **{name: value})
        assert len({*steps, unchanged}) == 4 and evaluation == unchanged
    assert losses("spread", 2, spec_augment={"time_share": 0.5})[:3] == pytest.approx(steps, rel=1e-6)


def test_a_multilingual_whisper_is_tuned_to_english_unless_told_and_else_detects_the_language(hearing, tmp_path):
    config = hearing(CLIPS, train__length=1)
    model, processor = tiny.load(config["model"]["name"])
    known = {"is_multilingual": True, "lang_to_id": {"<|de|>": 260}, "task_to_id": {"transcribe": 262}}
    for key, value in (known | {"no_timestamps_token_id": 263, "_from_model_config": False}).items():
        setattr(model.generation_config, key, value)
    config["model"]["name"] = str(tmp_path / "many")
    model.save_pretrained(tmp_path / "many"), processor.save_pretrained(tmp_path / "many")
    german = transcript(*tiny.load(tmp_path / "many", **GERMAN), SOUNDS[0], 8).strip()
    assert sample(str(tmp_path / "many"), str(tmp_path / "0.wav"), 8, None, 0) == german != ""

    jobs.fit(config)
    assert "The transcripts are taken for English" in jobs.said(config)
    model, processor = tiny.load(Path(config["output"], "model"))
    assert processor.decode(processor.tokenizer("").input_ids[1:3]) == "<|en|><|transcribe|>"
    assert (model.generation_config.language, model.generation_config.task) == ("en", "transcribe")


def test_a_clip_is_never_cut(hearing):
    records = [*CLIPS, {"audio": "4.wav", "text": "too long"}]
    config = hearing(records, data__audio={"min_seconds": 0.4})
    assert (counts(config)["examples"], counts(config)["dropped"]) == (3, 2)
    jobs.fit(config)
    assert "in 1 records, a clip is longer than the 1 s that the model hears" in jobs.said(config)
    assert "in 1 records, a clip is shorter than data.audio.min_seconds = 0.4" in jobs.said(config)
    with pytest.raises(InputError, match=r"line 5: a clip of 1\.2 s is longer than the 1 s"):
        counts(hearing(records, data__overlong="error"))


def test_clips_in_a_column_that_is_not_named_are_not_passed_over_quietly(hearing, caplog, tmp_path):
    records = [{"audio_filepath": "0.wav", "text": "one"}]
    building.modality_of(hearing(records))
    assert "No record has a clip" in caplog.text
    with pytest.raises(InputError, match=r"line 1: Whisper learns from .* name those in data\.columns"):
        counts(hearing(records, model__processor={"language": "en"}))
    with pytest.raises(InputError, match=r"gone\.jsonl: no such file"):
        counts(hearing(records, model__processor={"language": "en"}, data__train=str(tmp_path / "gone.jsonl")))


def test_bad_audio_and_settings_are_refused(hearing, write, monkeypatch):
    write("empty.wav", b""), write("words.wav", "no sound")
    causes = {"gone.wav": "does not exist", "empty.wav": "is empty", "words.wav": "cannot be decoded"}
    for file, cause in (causes | {"unknown://place/a.wav": "is a URL", None: "one audio and its text"}).items():
        with pytest.raises(InputError, match=f"run.jsonl, line 2: .*{cause}"):
            counts(hearing([CLIPS[0], {"audio": file, "text": "a"}]))
    refused = {
        "Unsupported language: elvish": {"model__processor": {"language": "elvish"}},
        "needs a model.processor.language": {"model__processor": {"task": "translate"}},
        "data.audio.bins does not apply": {"data__audio": {"bins": 40}},
        "data.audio.speeds does not apply": {"data__audio": {"speeds": [0.9]}, "family": "qwen2_audio"},
    }
    for message, settings in refused.items():
        with pytest.raises(InputError, match=message):
            counts(hearing(CLIPS, **settings))
    monkeypatch.setitem(sys.modules, "jiwer", None)
    with pytest.raises(InputError, match="pip install soundfile soxr jiwer"):
        counts(hearing(CLIPS))


@pytest.mark.slow
def test_fine_tuning_whisper_tiny_lowers_its_word_error_rate(shared_data, tmp_path, write):
    from transformers.utils import cached_file

    example, folder = Path(__file__).parents[2] / "examples" / "whisper.yaml", shared_data / "speech_fsdd"
    try:
        cached_file("openai/whisper-tiny", "model.safetensors")
    except OSError:
        pytest.skip("Whisper cannot be downloaded")
    lines = (folder / "manifest.jsonl").read_text().splitlines()
    rows = [row | {"audio": str(folder / row["audio"])} for row in map(json.loads, lines)]
    train, held_out = [row for row in rows if row["take"]], [row for row in rows if not row["take"]][::2]
    settings = [f"data.train={write('train.jsonl', train)}", f"data.eval={write('eval.jsonl', held_out)}"]
    settings += [f"output={tmp_path / 'run'}", "train.batch_size=4", "train.length=15", "eval.sample_tokens=8"]
    with jobs.Job(1, jobs.command_line, "train", example, *settings, "layout.device=cpu") as job:
        assert job.statuses(1500) == [0], job.said()
    before, after = jobs.column({"output": tmp_path / "run"}, "wer", "eval")
    print(f"word error rate {before} -> {after}")
    assert after < before

    import soxr

    model, processor = tiny.load(tmp_path / "run" / "model")
    samples = soxr.resample(soundfile.read(held_out[7]["audio"], dtype="float32")[0], 8000, 16_000)
    ids = model.generate(processor(audio=samples, sampling_rate=16_000, return_tensors="pt").input_features)
    ours = sample(str(tmp_path / "run"), held_out[7]["audio"], 8, None, 0)
    assert processor.decode(ids[0], skip_special_tokens=True).strip() == ours


def test_verify_covers_whisper(hearing):
    verdict = Trainer(hearing(CLIPS, model__processor=GERMAN, model__overrides={"dropout": 0.3})).verify()
    assert verdict.agrees and "model.encoder.conv1.weight" in verdict.differences
