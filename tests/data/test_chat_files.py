"""Chats as providers and other trainers write them, and files that are not what they seem."""

import json
import re
from itertools import groupby

import numpy as np
import pytest

from samestep import InputError
from samestep.config import load_config
from samestep.data import cache, cached_dataset, summary, token_files
from samestep.modalities.datasets import Datasets

import templates

TIDE = {"name": "tide", "description": "Height.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TIDE}]
CALL = {"name": "tide", "arguments": {"port": "Oban"}}
RESULT = {"metres": 3}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Tide?"},
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": json.dumps(RESULT)},
    {"role": "assistant", "content": "High.", "reasoning_content": "Hmm."},
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(question="q", answer="a", **more):
    return [turn("user", question), turn("assistant", answer, **more)]


@pytest.fixture
def prepare(tmp_path, write):
    def prepare(train, template=templates.QWEN3, **data):
        templates.tokenizer_with(template).save_pretrained(tmp_path / "tokenizer")
        if isinstance(train, list) and "path" not in train[0]:
            train = write("data.jsonl", train)
        return Datasets(load_config({"model": {"tokenizer": tmp_path / "tokenizer"}, "data": {"train": train, **data}}))

    return prepare


def examples(inputs):
    return list(summary.examples(inputs.train))


def texts(inputs):
    return [inputs.tokenizer.decode(example["input_ids"]) for example in examples(inputs)]


def weighed(inputs):
    """Of each example, the stretches that are trained on, with their weights."""
    found = []
    for example in examples(inputs):
        runs = groupby(zip(example["input_ids"], example["weights"], strict=True), key=lambda pair: pair[1])
        found.append([(inputs.tokenizer.decode([token for token, _ in run]), weight) for weight, run in runs if weight])
    return found


SPELLINGS = {
    "OpenAI's functions": {
        "functions": [TIDE],
        "messages": [
            *MESSAGES[:2],
            {"role": "assistant", "function_call": CALL | {"arguments": '{"port":"Oban"}'}},
            turn("function", json.dumps(RESULT), name="tide"),
            MESSAGES[-1],
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [TIDE]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": CALL["arguments"]}}]},
            {"parts": [{"functionResponse": {"name": "tide", "response": RESULT}}]},
            {"role": "model", "parts": [{"text": "Hmm.", "thought": True}, {"text": "High."}]},
        ],
    },
    "Anthropic": {
        "system": "Be brief.",
        "tools": [{"name": "tide", "description": "Height.", "input_schema": TIDE["parameters"]}],
        "messages": [
            MESSAGES[1],
            turn("assistant", [{"type": "tool_use", "id": "1", "name": "tide", "input": CALL["arguments"]}]),
            turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": json.dumps(RESULT)}]),
            turn("assistant", [{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "High."}]),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "tide", "description": "Height.", "inputSchema": {"json": TIDE["parameters"]}}}
            ]
        },
        "messages": [
            turn("user", [{"text": "Tide?"}]),
            turn("assistant", [{"toolUse": {"toolUseId": "1", "name": "tide", "input": CALL["arguments"]}}]),
            turn("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": RESULT}]}}]),
            turn("assistant", [{"reasoningContent": {"reasoningText": {"text": "Hmm."}}}, {"text": "High."}]),
        ],
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_providers_formats_are_the_same_chat(prepare, spelling, caplog):
    first, second = examples(prepare([{"messages": MESSAGES, "tools": TOOLS}, SPELLINGS[spelling]]))
    assert first == second
    assert not caplog.text


def test_dollys_context_is_part_of_the_question(prepare):
    dolly = {"instruction": "When?", "context": "In 1871.", "response": "1871", "category": "closed_qa"}
    first, second = examples(prepare([dolly, {"messages": exchange("When?\n\nIn 1871.", "1871")}]))
    assert first == second


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"message_id": "a", "parent_id": None, "text": "Hi", "role": "prompter"}, "message tree"),
        ({"prompt": {"message_id": "a", "text": "Hi", "role": "prompter", "replies": []}}, "message tree"),
        ({"prompt": "2+2=", "completion": "5", "label": False}, "would learn the bad answer"),
        ({"messages": exchange(), "kto_tag": False}, "would learn the bad answer"),
        ({"context": "c", "question": "q", "answer": "a"}, "{instruction: question, input: context, output: answer}"),
        ({"messages": exchange(answer=[{"type": "text", "text": "a", "weight": -1}])}, "0 or more, not -1"),
        ({"messages": exchange(loss_scale="default")}, "loss_scale should be a number"),
        ({"messages": exchange(loss_mask=[0, 1])}, "loss_mask should be true or false"),
        ({"messages": exchange([{"type": "text", "text": "q", "weight": 1}])}, "only the assistant's turns"),
        ({"messages": exchange(), "chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_a_record_that_would_be_misread_is_refused(prepare, record, cause):
    with pytest.raises(InputError, match=f"line 1: .*{re.escape(cause)}"):
        examples(prepare([record]))


def test_the_good_answers_of_labelled_data_can_be_trained_alone(prepare):
    records = [{"prompt": "2+2=", "completion": answer, "label": answer == "4"} for answer in "45"]
    assert texts(prepare(records, bad_records="skip")) == ["<|bos|>2+2=4<|eos|>"]


def test_weights_on_parts_scale_the_turns(prepare):
    parts = [{"type": "text", "text": text, "weight": weight} for text, weight in [(" No. ", 0), ("A ", 1), ("B ", 3)]]
    records = [{"messages": exchange(answer=parts, weight=2)}, {"messages": exchange(answer=parts[:1]) + exchange()}]
    assert weighed(prepare(records, templates.LLAMA3)) == [[("A ", 2), ("B", 6), ("<|eot|>", 2)], [("a<|eot|>", 1)]]


@pytest.mark.parametrize(
    "mask", [{"step_loss_mask": 0}, {"loss_weight": 0.0}, {"loss_scale": 0.0}, {"loss_mask": False}, {"masked": True}]
)
def test_other_trainers_masks_on_a_turn_apply(prepare, mask, caplog):
    records = [{"messages": exchange(answer="bad", **mask) + exchange(answer="good")}]
    assert weighed(prepare(records, templates.CHATML)) == [[("good<|im_end|>", 1)]]
    assert not caplog.text


def test_unused_keys_of_turns_and_parts_are_named(prepare, caplog):
    examples(prepare([{"messages": exchange(answer=[{"type": "text", "text": "a", "score": 1}], learn=False)}]))
    assert "in 1 records, the key learn of a message is not used" in caplog.text
    assert "in 1 records, the key score of a message's part is not used" in caplog.text


def test_each_turn_is_trained_as_the_model_saw_it(prepare, caplog):
    messages = [
        *exchange("1", "a", reasoning_content="x"),
        *exchange("2", "b", weight=0),
        *exchange("3", "c", weight=2),
    ]
    assert weighed(prepare([{"messages": messages}])) == [[("a<|im_end|>", 1), ("<think></think>c<|im_end|>", 2)]]
    assert "leaves out the reasoning of earlier answers; data.train_on = each_turn" in caplog.text
    caplog.clear()
    inputs = prepare([{"messages": messages}], train_on="each_turn")
    assert weighed(inputs) == [[("<think>x</think>a<|im_end|>", 1)], [("<think></think>c<|im_end|>", 2)]]
    assert texts(inputs) == [inputs.tokenizer.apply_chat_template(messages[:end], tokenize=False) for end in (2, 6)]
    assert not caplog.text


def test_a_held_out_share_takes_all_of_a_chats_turns_or_none(prepare):
    records = [{"messages": exchange(f"#{number}#") + exchange() + exchange()} for number in range(20)]
    inputs = prepare(records, train_on="each_turn", eval=0.25)
    trained = [text.split("#")[1] for text in texts(inputs)]
    assert (len(trained), len(set(trained)), len(inputs.eval["eval"][0])) == (45, 15, 15)


def test_template_variables_come_from_the_record_its_source_and_the_config(prepare, write, caplog):
    own = {"messages": exchange(), "chat_template_kwargs": {"enable_thinking": True}}
    sources = [
        {"path": write("a.jsonl", [{"messages": exchange()}, own])},
        {"path": write("b.jsonl", [{"messages": exchange()}]), "chat_template_kwargs": {"persona": "B", "typo": 1}},
    ]
    inputs = prepare(sources, templates.SWITCHED, chat_template_kwargs={"enable_thinking": False, "persona": "A"})
    assert [text.partition("<")[0] for text in texts(inputs)] == ["No thoughts. A", "A", "No thoughts. B"]
    assert "the chat template does not use typo" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [1, 3, 4, 9])
def test_max_records_takes_the_first_of_each_training_source(prepare, write, tmp_path, stream, limit):
    write("set/1.jsonl", [{"text": text} for text in "abc"])
    write("set/2.json", json.dumps([{"text": text} for text in "def"]))
    held_out = write("eval.jsonl", [{"text": text} for text in "uvwxyz"])
    inputs = prepare(tmp_path / "set", max_records=limit, stream=stream, stream_block=2, packing="none", eval=held_out)
    assert [text[7] for text in texts(inputs)] == list("abcdef"[:limit])
    size = min(limit, 6)
    rows = inputs.train.sources[0].take(0, 2 * size, 0)
    assert sorted(chr(row[0].read()[0][1]) for row in rows) == sorted("abcdef"[:limit] * 2)
    assert len(inputs.eval["eval"][0]) == 6


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


def test_columns_of_the_json_type_give_the_same_examples(prepare, write, tmp_path, datasets):
    parts = [{"type": "text", "text": 'Say "hi"\n'}]
    call = CALL | {"arguments": {"port": None, "depth": 1}}
    records = [
        {"messages": MESSAGES, "tools": TOOLS},
        {"messages": exchange(parts, "123") + exchange('"q"', "", tool_calls=[{"function": call}]), "tools": TOOLS},
    ]
    clean = examples(prepare(write("set/train.jsonl", records)))
    assert examples(prepare({"dataset": tmp_path / "set"})) == clean
    loaded = datasets.load_dataset(str(tmp_path / "set"), split="train")
    assert "Json" in str(loaded.features)
    loaded.to_parquet(tmp_path / "a.parquet")
    assert examples(prepare(tmp_path / "a.parquet")) == clean

    mixed = [{"messages": exchange(parts, 'a "b"')}, {"messages": exchange("123", '{"a":  1.50}')}]
    features = datasets.Features({"messages": [{"role": datasets.Value("string"), "content": datasets.Json()}]})
    datasets.load_dataset("json", data_files=write("b.jsonl", mixed), features=features, split="train").to_parquet(
        tmp_path / "b.parquet"
    )
    assert examples(prepare(tmp_path / "b.parquet")) == examples(prepare(mixed))


def test_a_dataset_streams_one_split_of_one_subset(prepare, write, tmp_path, datasets):
    card = "".join(
        f"- config_name: {name}\n  data_files:\n"
        + "".join(f"  - {{split: {split}, path: {name}/{split}-*}}\n" for split in ("train", "test"))
        for name in ("en", "fr")
    )
    write("set/README.md", f"---\nconfigs:\n{card}---\n")
    for name in ("en/train-0", "en/train-1", "en/test-0", "fr/train-0", "fr/test-0"):
        write(f"set/{name}.jsonl", [{"text": name}])
    source = {"dataset": tmp_path / "set", "subset": "en", "stream": True}
    inputs = prepare(source, packing="none")
    assert [text[7:-7] for text in texts(inputs)] == ["en/train-0", "en/train-1"]
    assert inputs.train.sources[0].size is None
    assert [text[7:-7] for text in texts(prepare(source | {"split": "test"}))] == ["en/test-0"]
    assert not list(tmp_path.glob("datasets/**/*.arrow"))
    with pytest.raises(InputError, match="has no split dev; its splits are train, test"):
        examples(prepare(source | {"split": "dev"}))


def ids(train, **data):
    inputs = Datasets(load_config({"model": {"tokenizer": "bytes"}, "data": {"train": train, **data}}))
    return [example["input_ids"] for example in examples(inputs)]


def test_documents_may_begin_with_bos(write, monkeypatch):
    monkeypatch.setattr(token_files, "_SCAN", 3)
    documents = [[7, 8], [128000, 5, 257, 6], [128000, 9], [128000, 1, 2, 3, 4]]
    flat = np.concatenate(documents).astype("<u4")
    whole = np.int32([20240801, 7, len(flat), *[0] * 253]).tobytes() + flat.tobytes()
    assert ids(write("llama.bin", whole)) == documents
    assert [ids(write("llama.bin", whole), max_records=n) for n in (1, 2, 4, 5)] == [
        documents[:n] for n in (1, 2, 4, 5)
    ]
    assert ids(write("llama.bin", whole), end_token=9) == [flat[:8].tolist(), flat[8:].tolist()]
    with pytest.raises(InputError, match="its header counts 13 tokens, and it holds 11; it was cut short"):
        ids(write("cut.bin", whole[:-8]))

    raw = write("no-header.npy", np.uint16([256, 1, 2, 256, 3]).tobytes())
    assert ids(raw, token_dtype="uint16") == [[256, 1, 2], [256, 3]]
    with pytest.raises(InputError, match=r"has no header .* set data\.token_dtype"):
        ids(raw)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"
PAGE = "<!DOCTYPE html>\n<html><title>404 Not Found</title></html>\n"


@pytest.mark.parametrize(
    ("kinds", "content"),
    [
        (["jsonl", "json", "csv", "txt", "parquet", "arrow", "pt", "bin", "npy", "jsonl.gz"], POINTER),
        (["jsonl", "json", "csv", "parquet", "bin"], PAGE),
        (["jsonl", "json", "parquet"], "Access to this dataset is restricted.\n"),
        (["json"], "[Errno 2] No such file\n"),
    ],
)
def test_a_file_that_is_something_else_shows_how_it_begins(write, kinds, content):
    for kind in kinds:
        with pytest.raises(InputError, match=f"a.{kind}.*the file begins '{re.escape(content[:15])}"):
            ids(write(f"a.{kind}", content), token_dtype="uint8")


def test_the_preview_shortens_a_long_prompt_and_shows_the_targets(prepare, capsys):
    inputs = prepare(
        [{"messages": exchange("Start " + "word " * 20_000, "The answer.")}], templates.CHATML, seq_len=10**6
    )
    summary.show(inputs.train, inputs.tokenizer)
    shown = capsys.readouterr().out
    assert re.search(
        r"user\nStart .* \[\.\.\. 99,825 tokens \.\.\.\] .*\n.*assistant\n«The answer\.<\|im_end\|>»", shown
    )
    assert "packing efficiency" not in shown


def test_what_an_earlier_version_cached_is_not_used(prepare, monkeypatch, tmp_path):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    records = [{"messages": exchange()}]
    with monkeypatch.context() as earlier:
        earlier.setattr(cached_dataset, "_FORMAT", cached_dataset._FORMAT - 1)
        right = examples(prepare(records))
    (weights,) = cache.cache_root().glob("tokens/*/weights")
    weights.write_bytes(np.ones(len(right[0]["weights"]), np.float32).tobytes())
    assert examples(prepare(records)) == right
