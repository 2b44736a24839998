"""Preference pairs with images and audio: their formats, and DPO against plain PyTorch with a second model."""

import math
import shutil

import pytest
import spoken
import torch
import torch.nn.functional as F

from samestep.data import summary
from samestep.errors import InputError
from samestep.modalities.speech import summary as speech_summary

import jobs
import media_models as tiny
import plain
from building import modality_of

pytest.importorskip("PIL")

SIDES, BETA = ("chosen", "rejected"), 0.5
ANSWERS = [("one two", "one three"), ("four", "five and six"), ("seven", "")]
TOKEN_ANSWERS = [([5, 6, 7], [5, 6, 9]), ([9], [4, 4, 30]), ([8, 77], [])]
# With next to no momentum, each checkpoint holds its own step's gradient.
TWO_STEPS = jobs.KEEP_GRADIENTS | {"train__length": 2, "checkpoint__every": 1, "optimizer__momentum": 1e-30}
IMAGE, QUESTION = {"type": "image"}, {"type": "text", "text": "What?"}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


@pytest.fixture(autouse=True)
def media_files(tmp_path, monkeypatch):
    """The cache is the test's own, or one case would compute the reference for the others."""
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    for index in range(3):
        tiny.picture(index, 24 - 4 * index).save(tmp_path / f"{index}.png")
        spoken.soundfile.write(tmp_path / f"{index}.wav", tiny.sound(index, 0.3 + 0.2 * index), 16_000, "FLOAT")


@pytest.fixture
def dpo(setup, tmp_path_factory):
    def config(records, family="llava", **settings):
        defaults = {"objective__kind": "dpo", "objective__beta": BETA, "data__packing": "auto"}
        if family != "llama":
            folder = tiny.folder_of(family, tmp_path_factory.getbasetemp())
            defaults |= {"model__name": folder, "data__seq_len": "auto"}
        return setup(records, **defaults | settings)

    return config


def dump(config):
    return list(summary.examples(modality_of(config).datasets.train))


def processor_logprob(model, processor, prompt, answer):
    if model.config.model_type == "whisper":
        inputs = processor(audio=prompt[0], text=answer, sampling_rate=16_000, return_tensors="pt")
        targets = inputs["labels"][0, 1:]
        logits = model(inputs["input_features"], labels=targets[None]).logits[0]
    else:
        inputs, is_target = tiny.chat_inputs(processor, tiny.chat(prompt, answer))
        targets, logits = inputs["input_ids"][0, is_target], model(**inputs).logits[0, :-1][is_target[1:]]
    return -F.cross_entropy(logits, targets, reduction="none").double().sum()


def recognizer_logprob(recognizer, frames, ids):
    logits = recognizer.run(frames, [spoken.START, *ids]).logits[0, len(frames) :]
    return -F.cross_entropy(logits, torch.tensor([*ids, spoken.END]), reduction="none").double().sum()


def assert_steps_are_plain_dpo(config, weights, logprobs):
    """`logprobs()` gives (pairs, 2) with the current `weights`. The reference is that of the initial ones."""
    reference = logprobs().detach()
    for step in (1, 2):
        ratios = logprobs() - reference
        loss = -F.logsigmoid(BETA * (ratios[:, 0] - ratios[:, 1])).mean()
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        stored = jobs.stored(config, "optimizer/", "/momentum_buffer", step)
        plain.assert_close(stored, dict(zip(weights, gradients, strict=True)))
        assert jobs.column(config, "loss")[step - 1] == pytest.approx(loss.item(), rel=2e-5)
        trained = jobs.stored(config, "model/", step=step)
        trained |= {f"speech.{name}": value for name, value in jobs.stored(config, "speech/", step=step).items()}
        for name, weight in weights.items():
            weight.data = trained[name]
    assert jobs.column(config, "loss")[1] < math.log(2) - 1e-3


def fit_with_a_pause(config_for, ranks, cache):
    """Returns the config of a run that is paused after one step, once it has ended exactly as an unbroken one."""
    unbroken, paused = config_for("unbroken"), config_for("paused")
    jobs.fit(unbroken, ranks)
    jobs.fit(paused, ranks, stop_at=1)
    shutil.rmtree(cache)
    jobs.fit(paused, ranks)
    jobs.assert_identical(jobs.stored(paused), jobs.stored(unbroken))
    assert jobs.column(paused, "loss") == jobs.column(unbroken, "loss")
    return paused


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("idefics3", 1),
        ("whisper", 2),
        jobs.slow("idefics3", 2),
        jobs.slow("gemma3", 1),
        jobs.slow("whisper", 1),
        jobs.slow("qwen2_audio", 1),
        jobs.slow("qwen2_audio", 2),
    ],
)
def test_dpo_through_a_processor_has_plain_pytorchs_gradients_and_resumes_exactly(dpo, tmp_path, family, ranks):
    if family in ("whisper", "qwen2_audio"):
        records = [{"audio": f"{index}.wav"} for index in range(3)]
        prompts = [[tiny.sound(index, 0.3 + 0.2 * index)] for index in range(3)]
    else:
        records = [{"prompt": "What?", "image": image} for image in ("0.png", "1.png", None)]
        prompts = [[tiny.picture(0), "What?"], [tiny.picture(1, 20), "What?"], ["What?"]]
    records = [record | dict(zip(SIDES, sides, strict=True)) for record, sides in zip(records, ANSWERS, strict=True)]
    settings = TWO_STEPS | {"optimizer__lr": 1e-3}
    config = fit_with_a_pause(lambda name: dpo(records, family, output=name, **settings), ranks, tmp_path / "cache")

    model, processor = tiny.load(config["model"]["name"])
    is_fixed = "encoder.embed_positions.weight", "audio_tower.embed_positions.weight"
    weights = {name: weight for name, weight in model.named_parameters() if not name.endswith(is_fixed)}

    def logprobs():
        pairs = zip(prompts, ANSWERS, strict=True)
        values = [processor_logprob(model, processor, prompt, side) for prompt, sides in pairs for side in sides]
        return torch.stack(values).view(-1, 2)

    assert_steps_are_plain_dpo(config, weights, logprobs)


@pytest.fixture
def speech_pairs(tmp_path):
    clips = spoken.write(tmp_path)[::2]
    return [
        {"audio": clip["audio"], "chosen": spoken.words(chosen), "rejected": spoken.words(rejected)}
        for clip, (chosen, rejected) in zip(clips, TOKEN_ANSWERS, strict=False)
    ]


@pytest.mark.parametrize("ranks", [1, jobs.slow(2)])
def test_dpo_on_a_recognizer_has_plain_pytorchs_gradients_and_resumes_exactly(
    dpo, setup, speech_pairs, tmp_path, ranks
):
    transcribed = [{"audio": pair["audio"], "text": pair["chosen"]} for pair in speech_pairs]
    jobs.fit(setup(transcribed, output="base", model__tokenizer=str(tmp_path / "words"), train__length=1))
    settings = TWO_STEPS | {"model__name": str(tmp_path / "base/model"), "optimizer__lr": 1e-2}
    config = fit_with_a_pause(
        lambda name: dpo(speech_pairs, "llama", output=name, **settings), ranks, tmp_path / "cache"
    )

    recognizer = spoken.Recogniser(tmp_path / "base/model")
    weights = dict(recognizer.model.named_parameters())
    weights |= {f"speech.{name}": weight for name, weight in recognizer.speech.items()}
    frames = [spoken.frames_of(tmp_path / pair["audio"]) for pair in speech_pairs]

    def logprobs():
        pairs = zip(frames, TOKEN_ANSWERS, strict=True)
        return torch.stack([recognizer_logprob(recognizer, clip, ids) for clip, sides in pairs for ids in sides]).view(
            -1, 2
        )

    assert_steps_are_plain_dpo(config, weights, logprobs)


def test_cached_reference_scores_are_not_reused_for_other_features_or_another_projection(dpo, speech_pairs, tmp_path):
    variants = {"first": {}, "seed": {"seed": 1}, "bins": {"data__audio": {"bins": 40}}}
    for name, settings in variants.items():
        settings |= {"model__tokenizer": str(tmp_path / "words"), "train__length": 1}
        config = dpo(speech_pairs, "llama", output=name, **settings)
        config["data"]["eval"] = config["data"]["train"]
        jobs.fit(config)
        assert jobs.column(config, "loss") == [pytest.approx(math.log(2), abs=1e-5)]
        assert jobs.column(config, "reward_accuracy", "eval")[0] > 0.5


def test_every_pair_format_gives_the_tokens_of_its_two_chats(dpo):
    answers, in_part = {"chosen": "Yes", "rejected": "No"}, {"type": "image", "path": "0.png"}
    replies = {side: [assistant(text)] for side, text in answers.items()}
    records = [
        {"prompt": [user(IMAGE | {"text": None}, QUESTION)], **replies, "images": ["0.png"]},  # TRL's
        {"question": "What?", **answers, "image": "0.png"},  # RLAIF-V's
        {  # LLaMA-Factory's
            "conversations": [{"from": "human", "value": "<image>What?"}],
            **{side: {"from": "gpt", "value": text} for side, text in answers.items()},
            "images": ["0.png"],
        },
        {"prompt": "What?", **answers, "image": "0.png"},
        {"instruction": "What?", **answers, "image": "0.png"},
        {"messages": [user(in_part, QUESTION)], **replies},
        {side: [user(in_part, QUESTION), *reply] for side, reply in replies.items()},
        {side: [user(IMAGE, QUESTION), *reply] for side, reply in replies.items()} | {"images": ["0.png"]},
        {name: [user(in_part, QUESTION), *replies.get(name, [])] for name in ("prompt", *SIDES)},
        {
            "input": {"messages": [user({"type": "image_url", "image_url": {"url": "0.png"}}, QUESTION)]},
            "preferred_output": replies["chosen"],
            "non_preferred_output": replies["rejected"],
        },
    ]
    config = dpo(records)
    processor, expected = tiny.load(config["model"]["name"])[1], {}
    for side, text in answers.items():
        inputs, is_target = tiny.chat_inputs(processor, tiny.chat([tiny.picture(0), "What?"], text))
        expected[side] = {"input_ids": inputs["input_ids"][0].tolist(), "weights": is_target.tolist()}
    assert dump(config) == [expected] * len(records)
    dataset = modality_of(config).datasets.train.sources[0].rows.dataset
    assert len(set(dataset.hashes.tolist())) == 1 and not dataset.stats.remarks


def test_a_pair_is_dropped_cut_and_held_out_as_one(dpo):
    answers = [("a", "b" * 99), *((str(index), "no") for index in range(8))]
    records = [
        {"prompt": "?", "chosen": chosen, "rejected": rejected, "image": "0.png"} for chosen, rejected in answers
    ]
    for overlong, kept, cut in (("cut", 9, 1), ("drop", 8, 0)):
        datasets = modality_of(dpo(records, data__seq_len=60, data__overlong=overlong, data__eval=0.3)).datasets
        train, held_out = datasets.train.sources[0].rows, datasets.eval["eval"][0]
        assert (len(train) + len(held_out), train.counts.cut + held_out.counts.cut) == (kept, cut) and len(held_out)
        for rows in (train, held_out):
            for row in range(len(rows)):
                chosen, rejected = map(rows.dataset.record_of, rows.documents(row))
                assert (chosen % 2, rejected) == (0, chosen + 1)


@pytest.mark.parametrize("family", ["whisper", "llama"])
def test_a_clip_that_is_filtered_out_takes_its_pair_along(dpo, speech_pairs, tmp_path, family):
    records = [{"audio": f"{index}.wav", "better": "w5 w6", "worse": "w5"} for index in range(3)]
    columns = {"audio": "audio", "chosen": "better", "rejected": "worse"}
    settings = {"model__tokenizer": str(tmp_path / "words")} if family == "llama" else {}
    config = dpo(records, family, data__columns=columns, data__audio={"max_seconds": 0.6}, **settings)
    sampler = modality_of(config).datasets.train
    assert summary.counts(sampler).items() >= {"records": 3, "examples": 2, "dropped": 1}.items()
    pairs = list((speech_summary if family == "llama" else summary).examples(sampler))
    assert [len(pair["chosen"]["input_ids"]) > len(pair["rejected"]["input_ids"]) for pair in pairs] == [True, True]


def test_what_is_no_pair_is_refused(dpo, speech_pairs, tmp_path):
    differing = {side: [user({"type": "image", "path": f"{n}.png"}), assistant("a")] for n, side in enumerate(SIDES)}
    with pytest.raises(InputError, match="line 1: chosen and rejected have different images"):
        dump(dpo([differing | {"prompt": [{"role": "system", "content": "Look"}]}]))
    with pytest.raises(InputError, match="line 1: this objective needs preference pairs"):
        dump(dpo([{"prompt": "a", "completion": "b", "image": "0.png"}]))
    words = {"model__tokenizer": str(tmp_path / "words")}
    with pytest.raises(InputError, match="line 1: this objective needs preference pairs"):
        dump(dpo([{"audio": "0.wav", "text": "w5"}], "llama", **words))
    with pytest.raises(InputError, match="without augmentation"):
        jobs.fit(dpo(speech_pairs, "llama", data__audio={"speeds": [0.9, 1.0]}, **words))
