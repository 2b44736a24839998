"""From files to tokens and weights."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from samestep import InputError
from samestep.config import load_config
from samestep.data import summary, tokenizing
from samestep.modalities.datasets import Datasets
from samestep.models.tokenizer import byte_tokenizer

import templates

BOS, EOS = 256, 257


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.fixture
def prepare(tmp_path, write):
    def prepare(content, template=templates.CHATML, name="data.jsonl", **data):
        templates.tokenizer_with(template).save_pretrained(tmp_path / "tokenizer")
        train = write(name, content) if content is not None else str(tmp_path / name)
        return Datasets(load_config({"model": {"tokenizer": tmp_path / "tokenizer"}, "data": {"train": train, **data}}))

    return prepare


def rows(inputs):
    return inputs.train.sources[0].rows


def examples(inputs):
    return [(example["input_ids"], example["weights"]) for example in summary.examples(inputs.train)]


def trained(inputs):
    """The stretches of the first example that are trained on, as text."""
    runs = groupby(zip(*examples(inputs)[0], strict=True), key=lambda pair: pair[1] > 0)
    return [inputs.tokenizer.decode([token for token, _ in run]) for is_target, run in runs if is_target]


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (templates.CHATML, "<|im_end|>"),
        (templates.LLAMA3, "<|eot|>"),
        (templates.MISTRAL, "<|eos|>"),
        (templates.GEMMA, "</turn>"),
        (templates.HANDMADE, " END"),
    ],
    ids=["chatml", "llama3", "mistral", "gemma", "handmade"],
)
def test_targets_are_the_answers_and_their_stop_token(prepare, template, end):
    # The answers repeat the questions and a role's name. The pad token is the end-of-text token.
    messages = chat("s:Be brief.", "u:assistant", "a:assistant", "u:Zoë 🙂?", "a:Zoë 🙂")[template is templates.GEMMA :]
    inputs = prepare([{"messages": messages}], template)
    assert trained(inputs) == ["assistant" + end, "Zoë 🙂" + end]
    dated = template.replace("{{ strftime_now('%d %b %Y') }}", "01 Jan 2026")
    own = inputs.tokenizer.apply_chat_template(messages, chat_template=dated, return_dict=True)
    ids, _ = examples(inputs)[0]
    assert ids == own["input_ids"]
    assert ids.count(BOS) == ("bos_token" in template)


def test_answers_are_found_when_the_template_rewrites_them(prepare):
    assert trained(prepare([{"messages": chat("u:q", "a:  padded \n")}], templates.LLAMA3)) == ["padded<|eot|>"]
    messages = chat("u:1+1?", "a:<think>easy</think>2", "u:2+2?", "a:<think>hard</think>4")
    assert trained(prepare([{"messages": messages}], templates.QWEN3)) == [
        "2<|im_end|>",
        "<think>hard</think>4<|im_end|>",
    ]


def test_answers_are_found_in_random_chats(prepare):
    draw = random.Random(0)
    pieces = ["a", " b", "\n", "assistant\n", "user", "é", "[INST]", "{{", "\\", "E"]
    for template in (templates.CHATML, templates.LLAMA3, templates.MISTRAL, templates.QWEN3):
        chats = [
            chat(
                *(
                    f"{role}:x{''.join(draw.choices(pieces, k=draw.randrange(5)))}."
                    for role in "ua" * draw.randint(1, 4)
                )
            )
            for _ in range(40)
        ]
        inputs = prepare([{"messages": messages} for messages in chats], template)
        for messages, (ids, weights) in zip(chats, examples(inputs), strict=True):
            targets = inputs.tokenizer.decode(
                [i for i, w in zip(ids, weights, strict=True) if w], skip_special_tokens=True
            )
            assert targets.replace("<think></think>", "") == "".join(m["content"] for m in messages[1::2])


def test_a_turn_of_weight_zero_is_context(prepare):
    messages = chat("u:q", "a:bad", "u:again", "a:good")
    messages[1]["weight"], messages[3]["weight"] = 0, 2
    inputs = prepare([{"messages": messages}])
    assert trained(inputs) == ["good<|im_end|>"]
    assert set(examples(inputs)[0][1]) == {0, 2}
    messages[1] |= {"weight": None, "train": False}
    assert trained(prepare([{"messages": messages}])) == ["good<|im_end|>"]


def test_every_chat_format_gives_the_same_example(prepare):
    messages = chat("s:Be brief.", "u:Add\n\n1 2", "a:3")
    sharegpt = [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]
    records = [
        {"messages": messages},
        {"messages": [*messages[:2], {"role": "assistant", "content": [{"type": "text", "text": "3"}]}]},
        {"conversations": sharegpt, "system": "Be brief."},
        {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief.", "text": "pre-rendered"},
        {"prompt": messages[:2], "completion": messages[2:]},
    ]
    first, *others = examples(prepare(records))
    assert others == [first] * 4


def test_tool_calls_are_trained_or_refused(prepare):
    turns = [("human", "Time?"), ("function_call", '{"name": "now"}'), ("observation", "12"), ("gpt", "Noon")]
    record = {"conversations": [{"from": who, "value": what} for who, what in turns], "tools": '[{"name": "now"}]'}
    assert trained(prepare([record], templates.QWEN3)) == [
        '<call>{"name": "now"}</call><|im_end|>',
        "<think></think>Noon<|im_end|>",
    ]
    with pytest.raises(InputError, match="does not render tools"):
        examples(prepare([record]))
    with pytest.raises(InputError, match="does not render the tool call in message 2"):
        examples(prepare([record | {"tools": "[]"}]))


def test_plain_text_gets_one_bos_and_one_eos(prepare):
    found = examples(prepare([{"text": "hé"}, {"text": "<|bos|>hé<|eos|>"}, "hé"]))
    assert found == [([BOS, *"hé".encode(), EOS], [0, 1, 1, 1, 1])] * 3


def test_a_completion_is_trained_with_its_stop_token(prepare):
    inputs = prepare([{"q": "2+2=", "a": "4", "text": "other"}], columns={"prompt": "q", "completion": "a"})
    assert examples(inputs) == [([BOS, *b"2+2=4", EOS], [0, 0, 0, 0, 0, 1, 1])]
    assert (rows(inputs).packing, list(rows(inputs).dataset.stats.unused_columns)) == ("none", ["text"])


def test_token_ids_are_used_as_given(prepare):
    records = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7], "labels": [5, -100, 7]},
        {"input_ids": [5, 6, 7], "weights": [1, 0.5, 2]},
        {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1]},
    ]
    assert examples(prepare(records)) == [([5, 6, 7], w) for w in ([0, 1, 1], [0, 0, 1], [0, 0.5, 2], [0, 1, 1])]


def test_weights_that_first_appear_in_a_later_chunk(prepare, monkeypatch):
    monkeypatch.setattr(tokenizing, "CHUNK_SIZE", 4)
    records = [{"input_ids": [1, 2, 3, 4, 5]}] * 3 + [{"input_ids": [1, 2], "weights": [0, 3]}]
    assert [weights for _, weights in examples(prepare(records))] == [[0, 1, 1, 1, 1]] * 3 + [[0, 3]]


def test_the_byte_tokenizer_is_utf8_and_loads_in_transformers(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(map(chr, range(300))) + " , 日本語 🙂"
    assert tokenizer(text)["input_ids"] == [BOS, *text.encode()]
    assert tokenizer.decode(list(text.encode())) == text


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("last_answer", ["b<|im_end|>"]),
        (
            "all",
            [
                "user\nq<|im_end|>\n<|im_start|>assistant\n",
                "\n<|im_start|>user\nr<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n",
            ],
        ),
    ],
)
def test_all_tokens_or_the_last_answer(prepare, train_on, expected):
    messages = chat("u:q", "a:a", "u:r", "a:b")
    messages[1]["weight"] = 0
    assert trained(prepare([{"messages": messages}], train_on=train_on)) == expected


def test_tool_arguments_reach_the_template_as_written(prepare):
    def record(value):
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": value}}}
        return {"messages": [*chat("u:q"), {"role": "assistant", "content": None, "tool_calls": [call]}]}

    inputs = prepare([record(value) for value in ("7", 7, [7.0])], templates.QWEN3)
    found = [re.search('"x": (.*)}}', inputs.tokenizer.decode(ids))[1] for ids, _ in examples(inputs)]
    assert found == ['"7"', "7", "[7.0]"]


def test_reasoning_is_trained_or_its_loss_is_reported(prepare, caplog):
    records = [{"messages": [*chat("u:q"), {"role": "assistant", "content": "4", "reasoning_content": "hmm"}]}]
    assert trained(prepare(records, templates.QWEN3)) == ["<think>hmm</think>4<|im_end|>"]
    assert not caplog.text
    assert trained(prepare(records)) == ["4<|im_end|>"]
    assert "in 1 records, the chat template leaves out the last answer's reasoning" in caplog.text


def test_bad_records_can_be_skipped_and_counted(prepare, caplog):
    inputs = prepare('{"text": "a"}\n{"text": 1}\n{oops\n{"text": "b"}\n', bad_records="skip")
    assert [ids[1] for ids, _ in examples(inputs)] == list(b"ab")
    assert re.search(r"2 bad records are skipped.*\n.*line 2: text should.*\n.*line 3: not valid JSON", caplog.text)
    assert [summary.counts(inputs.train)[name] for name in ("records", "examples", "dropped")] == [4, 2, 2]


def test_folders_globs_and_names_with_brackets(prepare, write):
    write("set [v1]/b.txt", "b\r\n")
    write("set [v1]/a[1].jsonl", [{"text": "a"}])
    write("set [v1]/deep/c.json", '[{"text": "c"}]')
    for name, texts in {"": ["a", "b\n", "c"], "*.txt": ["b\n"], "a[1].jsonl": ["a"], "**/*.json": ["c"]}.items():
        found = examples(prepare(None, name=f"set [v1]/{name}"))
        assert [bytes(ids[1:-1]).decode() for ids, _ in found] == texts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "open', "not valid JSON"),
        ('{"text": "a"} {"text": "b"}', "more follows"),
        ('{"text": null}', "text should be text, not null"),
        ('{"text": "\\ud83d"}', "unpaired surrogate"),
        (b'{"text": "\xc3\xa9\xc3\xa9 \xe9"}', "0xE9 is not UTF-8"),
        ("[" * 100_000, "nested more than 100 deep"),
        ('{"text": "a", "b": ' + "[" * 150 + "]" * 150 + "}", "nested more than 100 deep"),
        ('{"text": "a", "Text": "b"}', "differ in case or spacing only"),
        ('{"prompt": "q", "chosen": "a", "rejected": "b"}', "preference pair"),
        ("7", "should be a JSON object"),
        ('{"question": "a", "answer": "b"}', "columns: {prompt: question, completion: answer}"),
        ('{"text": "a", "audio": "a.wav"}', "cannot train on audio"),
        ('{"input_ids": [1, 2.5]}', "list of whole numbers"),
        ('{"input_ids": [1, -2]}', "not negative"),
        ('{"input_ids": [1, 99999999999]}', "too large"),
        ('{"input_ids": [1, 2], "labels": [2, 3]}', "labels are unshifted"),
        ('{"input_ids": [1, 2], "weights": [1]}', "weights has 1 entries"),
        ('{"input_ids": [1, 2], "weights": [1, NaN]}', "finite"),
        ('{"messages": []}', "list of messages"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "message 1: unknown role 'bot'"),
        ('{"messages": [{"role": "user"}]}', "message 1: content should be text"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "refuses this conversation: No system role"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_record_is_named_with_its_file_line_and_cause(prepare, line, cause):
    content = b'{"text": "fine"}\n' * 135 + b"\n" + (line if isinstance(line, bytes) else line.encode()) + b"\n"
    with pytest.raises(InputError, match=rf"data\.jsonl, line 137: .*{re.escape(cause)}"):
        examples(prepare(content, templates.GEMMA))


@pytest.mark.parametrize(
    "text", ['[{"text": "a"}', '[{"text": "a"} {"text": "b"}]', '[{"text": "a"}] x', '[{"text": "a"},']
)
def test_a_json_array_that_is_cut_off_is_refused(prepare, text):
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        examples(prepare(text, name="data.json"))


def test_an_id_outside_the_vocabulary_is_refused(setup):
    with pytest.raises(InputError, match="line 2: token id 101 is outside the model's vocabulary of 101"):
        _ = Datasets(load_config(setup([{"input_ids": [1, 2]}, {"input_ids": [3, 101]}]))).train


def test_the_cache_follows_content_and_builds_once(prepare, monkeypatch, tmp_path):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    records = [{"messages": chat("u:q", "a:r")}]

    def entries_after(*inputs):
        with ThreadPoolExecutor() as pool:
            assert len({str(found) for found in pool.map(examples, inputs)}) == 1
        return sum(os.path.isdir(path) for path in (tmp_path / "cache" / "tokens").iterdir())

    assert entries_after(*[prepare(records) for _ in range(3)]) == 1
    assert entries_after(prepare(records, name="moved.jsonl", seq_len=999)) == 1
    assert entries_after(prepare(records * 2)) == 2
    assert entries_after(prepare(records, templates.LLAMA3)) == 3
    assert (
        entries_after(
            Datasets(
                load_config(
                    None,
                    [
                        "model.tokenizer=bytes",
                        f"data.train={tmp_path}/moved.jsonl",
                        f"model.chat_template={tmp_path}/tokenizer/chat_template.jinja",
                    ],
                )
            )
        )
        == 4
    )
