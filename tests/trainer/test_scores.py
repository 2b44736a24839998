"""`eval.scores`: which records are answered, with what, and where the scores go."""

import json
import random
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import T5Config, T5ForConditionalGeneration

from samestep import Trainer
from samestep.errors import InputError, RunError
from samestep.report import page
from samestep.report.run import read_runs

import jobs
import media_models
from answering import COLORS, chat, chat_model, greedy
from building import modality_of

SPY = """
import json, os
def spy(**arguments):
    with open(__file__ + ".calls", "a") as file:
        print(json.dumps(arguments), file=file)
    return [1] * len(arguments["prompts"])
def fragile(thing, **columns):
    return [{"sky": 1}[name] if os.path.exists(__file__ + ".broken") and name == "coal" else 1 for name in thing]
def accuracy(thing):
    return [1] * len(thing)
"""
CHATS = [{"messages": chat(thing, color), "thing": thing} for thing, color in COLORS.items()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("scores"))


@pytest.fixture
def scored(setup, write, model):
    def config(records=CHATS, **settings):
        common = {"model__name": model, "data__seq_len": 128, "eval__max_new_tokens": 6}
        common |= {"data__eval": write("held.jsonl", records), "eval__scores": f"{write('spy.py', SPY)}:spy"}
        return setup(records, **common | settings)

    return config


def calls(tmp_path):
    return [json.loads(line) for line in (tmp_path / "spy.py.calls").read_text().splitlines()]


def prompts_of(config, name="eval"):
    modality = modality_of(config)
    modality.prepare(training=False)
    return modality, modality.evaluation_prompts("eval", name)


def test_exact_match_rises_and_reaches_the_records_the_tracker_the_best_rule_and_the_report(scored, write):
    markup = {"messages": chat("<script>a</script>", "<img src=b>")}
    sets = [write("known.jsonl", CHATS), write("new.jsonl", [markup])]
    settings = {"eval__scores": [{"scorer": "exact_match", "weight": 2}, "contains"], "eval__max_new_tokens": 20}
    settings |= {"eval__best": {"top": {"metric": "exact_match", "sets": "known"}}, "eval__at_start": True}
    config = scored(data__eval=sets, data__test=write("test.jsonl", CHATS[:2]), log__to="tensorboard", **settings)
    config["train"]["length"], config["schedule"] = 100, {"kind": "constant"}
    state = jobs.fit(config)
    before, _, after, new, test = jobs.records(config, "eval")
    assert (before["exact_match"], after["exact_match"], new["exact_match"], test["exact_match"]) == (0, 1, 0, 1)
    assert (after["weighted_score"], after["answers"], after["cut_off"], test["answers"]) == (3, 7, 0, 2)
    assert (state.best["top"]["step"], state.best["top"]["mode"]) == (100, "max")
    events = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("eval/known/exact_match")] == [(0, 0), (100, 1)]
    assert "token accuracy 1.0000  " in jobs.said(config)
    html = page.render(read_runs([config["output"]]), "")
    assert html.count('<td class="text">green</td>') == 4  # as the answer and the reference, in two sets
    assert "&lt;img src=b&gt;" in html and "<img src=b>" not in html and "<script>a" not in html

    moved = Path(config["output"]).rename(Path(config["output"]).with_name("moved"))
    lines = jobs.forked_command("eval", moved, "eval.max_new_tokens=3").stdout.splitlines()
    assert [(record["step"], record["exact_match"]) for record in map(json.loads, lines)] == [(100, 1 / 7), (100, 0)]


@pytest.mark.parametrize("layout", [{}, {"shard": 2}, {"tensor": 2}, jobs.slow({"pipeline": 2})], ids=str)
def test_each_record_is_answered_once_as_transformers_would(scored, model, tmp_path, layout):
    records = [*CHATS[:3], {"messages": chat("a", "b", "c", "d", "e")}, {"prompt": "1 + 1 =", "completion": " 2"}]
    config = scored(records, **{f"layout__{axis}": degree for axis, degree in layout.items()})
    (record,) = jobs.evaluate(config, 1 + len(layout))
    (call,) = calls(tmp_path)
    assert call["prompts"] == [chat("sky"), chat("grass"), chat("snow"), chat("a", "b", "c"), "1 + 1 ="]
    assert call["reference"] == ["blue", "green", "white", "d", " 2"]
    assert call["thing"] == ["sky", "grass", "snow", None, None]
    texts = [greedy(model, prompt, 6) for prompt in call["prompts"]]
    assert call["completions"] == [*([{"role": "assistant", "content": text}] for text in texts[:4]), texts[4]]
    assert (record["spy"], record["answers"]) == (1, 5)


@pytest.mark.parametrize("seed", range(12))
def test_the_records_are_those_of_the_evaluated_rows(scored, write, seed):
    """On one line of a JSON array too, where bad records and chats with several answers upset the count."""
    draw = random.Random(seed)
    records = [
        {
            "messages": chat(*(f"<{number}>" for _ in range(draw.choice([2, 4])))) if draw.random() < 0.8 else 5,
            "n": number,
        }
        for number in range(40)
    ]
    files = [write("a.json", json.dumps(records[:25])), write("b.jsonl", records[25:])]
    options = {"packing": ["none", "whole"], "train_on": ["answers", "each_turn"], "eval": [0.5, files[0]]}
    settings = {f"data__{key}": draw.choice(values) for key, values in options.items()}
    config = scored(data__train=files, data__bad_records="skip", eval__max_rows=draw.choice([None, 5]), **settings)
    config["data"]["seq_len"] = 256
    modality, prompts = prompts_of(config)
    documents = [document for row in modality.evaluation_sets("eval")["eval"] for document in row]
    texts = {modality.model.tokenizer.decode(document.read()[0]) for document in documents}
    expected = [number for number in range(40) if any(f"<{number}>" in text for text in texts)]
    assert [prompt.columns["n"] for prompt in prompts] == expected != []
    assert [prompt.reference for prompt in prompts] == [f"<{number}>" for number in expected]


def test_a_preference_pair_is_scored_against_its_chosen_side(scored, write):
    pairs = [{"prompt": thing, "chosen": color, "rejected": "no"} for thing, color in COLORS.items()]
    config = scored(pairs, objective__kind="dpo", data__eval=write("pairs.json", json.dumps(pairs)))
    assert [(prompt.content, prompt.reference) for prompt in prompts_of(config)[1]] == list(COLORS.items())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_scorer_that_raises_is_named_with_its_record_and_no_step_is_lost(scored, tmp_path, ranks):
    config = scored(eval__scores=f"{tmp_path}/spy.py:fragile", train__length=3, eval__every=2)
    (tmp_path / "spy.py.broken").touch()
    with pytest.raises(RunError, match=r"the scorer fragile raised KeyError.*held\.jsonl, line 4"):
        jobs.fit(config, ranks)
    assert jobs.saved_steps(config) == [2]
    (tmp_path / "spy.py.broken").unlink()
    jobs.fit(config, ranks)
    assert [(record["step"], record["fragile"]) for record in jobs.records(config, "eval")] == [(2, 1), (3, 1)]
    jobs.fit(without := scored(eval__scores=[], train__length=3, output="without"), ranks)
    jobs.assert_identical(jobs.stored(config), jobs.stored(without))


STUCK = """
import os, time
from concurrent.futures import ThreadPoolExecutor
def with_threads(thing, **columns):
    pool = ThreadPoolExecutor()
    return list(pool.map(lambda name: time.sleep(600) if name == "coal" else 1, thing))
def retrying(thing, **columns):
    while True:
        try:
            time.sleep(600)
        except:
            pass
"""


@pytest.mark.parametrize(
    ("name", "message"),
    [("with_threads", "held.jsonl, line 4, "), jobs.slow("retrying", "cannot be interrupted (at ")],
)
def test_the_command_saves_and_exits_when_a_scorer_hangs(scored, write, name, message):
    config = scored(eval__scores=f"{write('stuck.py', STUCK)}:{name}", train__length=3, eval__every=2)
    ended = jobs.forked_command("train", write("config.json", json.dumps(config)), "timeout.scorer_s=2", status=1)
    assert f"error: the scorer {name}" in ended.stderr and message in ended.stderr
    assert jobs.saved_steps(config) == [2]


def test_mistakes_are_found_before_the_first_step(scored, write, tmp_path):
    mistakes = {
        "eval has no spi; did you mean spy": {"eval__best": {"a": {"metric": "spi", "mode": "max"}}},
        "eval has no wer": {"eval__best": {"a": {"metric": "wer"}}},
        "needs a mode": {"eval__best": {"a": {"metric": "exact_match"}}},
        "a field accuracy already": {"eval__scores": f"{tmp_path}/spy.py:accuracy"},
        "line 1: it is one text": {"data__test": write("text.jsonl", [{"text": "No prompt"}])},
        "eval.scores needs data.eval": {"data__eval": None},
    }
    for message, settings in mistakes.items():
        with pytest.raises(InputError, match=message):
            jobs.fit(config := scored(**settings))
        assert jobs.last_step(config) == 0


def test_a_best_rule_starts_afresh_when_its_score_changes_its_meaning(scored):
    config = scored(train__length=3, eval__every=1, eval__best={"a": {"metric": "spy"}})
    assert Trainer(config).fit(stop_at=1).best["a"]["step"] == Trainer(config).fit(stop_at=2).best["a"]["step"] == 1
    config["eval"]["max_new_tokens"] = 2
    assert Trainer(config).fit().best["a"]["step"] == 3


def test_answers_about_images_are_those_of_transformers(scored, tmp_path):
    pytest.importorskip("PIL")
    folder = media_models.folder_of("llava", tmp_path)
    for seed in range(3):
        media_models.picture(seed).save(tmp_path / f"{seed}.png")
    records = [{"messages": chat("What?", f"No. {seed}"), "image": f"{seed}.png"} for seed in range(3)]
    jobs.evaluate(scored([*records, CHATS[0]], model__name=folder))
    (call,), (model, processor) = calls(tmp_path), media_models.load(folder)
    assert call["prompts"][0] == [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    assert call["reference"] == ["No. 0", "No. 1", "No. 2", "blue"]
    questions = [*([media_models.picture(seed), "What?"] for seed in range(3)), "sky"]
    for question, (completion,) in zip(questions, call["completions"], strict=True):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(media_models.chat(question), **options)
        with torch.no_grad():
            ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert completion["content"] == processor.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["speech", "whisper", "qwen2_audio"])
def test_transcripts_are_those_that_generate_gives(scored, model_of, tmp_path, family):
    spoken = pytest.importorskip("spoken")
    from samestep.inference import sample

    records = spoken.write(tmp_path, [(0.3, [5, 6]), (0.02, [9]), (0.5, [7])])
    settings = {"model__name": model_of("llama"), "model__tokenizer": str(tmp_path / "words")}
    if family != "speech":
        settings = {"model__name": media_models.folder_of(family, tmp_path), "data__seq_len": "auto"}
    config = scored(records, train__length=1, data__audio={"min_seconds": 0.1}, **settings)
    config["eval"]["best"] = {"a": {"metric": "wer"}}
    jobs.fit(config)
    (call,) = calls(tmp_path)
    assert call["reference"] == ["w5 w6", "w7"]
    texts = [text if isinstance(text, str) else text[0]["content"] for text in call["completions"]]
    assert texts == [sample(config["output"], str(tmp_path / file), 6, 0, 0) for file in call["audio"]]

    from samestep.answer_file import Options, answer_file
    from samestep.config import Config

    (tmp_path / "new.csv").write_text("audio\n" + "\n".join(call["audio"]))
    answer_file(config["output"], str(tmp_path / "new.csv"), tmp_path / "out.jsonl", Config(), Options(6, None))
    assert [json.loads(line)["generated"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == texts


def test_an_encoder_decoder_gives_its_prompts_to_the_encoder(scored, tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 256}
    T5ForConditionalGeneration(T5Config(vocab_size=258, eos_token_id=257, **sizes)).save_pretrained(tmp_path / "t5")
    records = [{"prompt": thing, "completion": color} for thing, color in COLORS.items()]
    _, prompts = prompts_of(scored(records, model__name=str(tmp_path / "t5"), model__tokenizer="bytes"))
    assert [prompt.reference for prompt in prompts] == list(COLORS.values())
    assert prompts[0].request.prompt == [256]
    assert prompts[0].request.inputs()["input_ids"][0, -3:].tolist() == list(b"sky")
