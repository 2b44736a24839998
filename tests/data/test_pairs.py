"""Preference pairs, from a file to the passes of a step."""

import json
import random

import numpy as np
import pytest

from samestep.config import load_config
from samestep.data import summary
from samestep.data.examples import Pair, Text, Tokens
from samestep.data.pairs import aligned
from samestep.data.token_dataset import Document
from samestep.errors import InputError

import building
import templates


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def prepare(tmp_path, write):
    def prepare(content, name="pairs.jsonl", kind="dpo", tokenizer=None, **data):
        (tokenizer or templates.tokenizer_with(templates.CHATML)).save_pretrained(tmp_path / "tokenizer")
        data = {"train": write(name, content), **data}
        config = {"model": {"tokenizer": tmp_path / "tokenizer"}, "data": data, "objective": {"kind": kind}}
        return building.modality_of(config).datasets

    return prepare


def split(inputs):
    """For each side of each pair, the text of its context and that of its targets."""

    def text(side, trained):
        ids = np.array(side["input_ids"])[(np.array(side["weights"]) > 0) == trained]
        return inputs.tokenizer.decode(ids.tolist())

    pairs = summary.examples(inputs.train)
    return [[(text(pair[side], False), text(pair[side], True)) for side in ("chosen", "rejected")] for pair in pairs]


SKY, BLUE, GREEN = user("Sky?\n\nnow"), answer("Blue"), answer("Green")
CHATS = [
    {"prompt": [SKY], "chosen": [BLUE], "rejected": [GREEN]},
    {"prompt": [SKY], "chosen": "Blue", "rejected": "Green"},
    {"prompt": "Sky?\n\nnow", "chosen": [BLUE], "rejected": [GREEN]},
    {"chosen": [SKY, BLUE], "rejected": [SKY, GREEN]},
    {"prompt": [SKY], "chosen": [SKY, BLUE], "rejected": [SKY, GREEN]},
    {"prompt": "Sky?\n\nnow", "chosen": [SKY, BLUE], "rejected": [SKY, GREEN], "messages": [SKY, BLUE]},
    {"messages": [SKY], "chosen": BLUE, "rejected": GREEN},
    {"messages": [SKY, BLUE], "chosen": [SKY, BLUE], "rejected": [SKY, GREEN]},
    {"instruction": "Sky?", "input": "now", "output": "Grey", "chosen": "Blue", "rejected": "Green"},
    {"input": {"messages": [SKY], "tools": []}, "preferred_output": [BLUE], "non_preferred_output": [GREEN]},
    {
        "conversations": [{"from": "human", "value": "Sky?\n\nnow"}],
        "chosen": {"from": "gpt", "value": "Blue"},
        "rejected": {"from": "gpt", "value": "Green"},
    },
]


def test_every_way_to_write_a_chat_pair_gives_the_same_tokens(prepare):
    context = "<|im_start|>user\nSky?\n\nnow<|im_end|>\n<|im_start|>assistant\n\n"
    assert split(prepare(CHATS)) == [[(context, "Blue<|im_end|>"), (context, "Green<|im_end|>")]] * len(CHATS)


def test_answers_that_both_sides_share_are_context(prepare):
    before = [user("Hi"), answer("Hello"), SKY]
    pairs = [{"chosen": [*before, BLUE], "rejected": [*before, GREEN]}, {**CHATS[0], "prompt": before}]
    assert [[targets for _, targets in pair] for pair in split(prepare(pairs))] == [
        ["Blue<|im_end|>", "Green<|im_end|>"]
    ] * 2


def test_text_gets_no_template_and_a_shared_prompt_ends_before_its_space(prepare):
    explicit = {"prompt": "It is", "chosen": " blue", "rejected": " green"}
    inputs = prepare([explicit, {"chosen": "It is blue", "rejected": "It is green"}])
    bos, eos = inputs.tokenizer.bos_token, inputs.tokenizer.eos_token
    expected = [(f"{bos}It is", f" blue{eos}"), (f"{bos}It is", f" green{eos}")]
    assert split(inputs) == [expected, expected]
    table = prepare(
        "Q,better,worse\nIt is, blue, green\n",
        "a.csv",
        columns={"prompt": "Q", "chosen": "better", "rejected": "worse"},
    )
    assert split(table) == [expected]


def test_a_token_that_spans_the_prompts_end_moves_both_sides(prepare):
    tokenizer = templates.tokenizer_with(templates.CHATML)
    tokenizer.add_tokens(["sb"])
    (pair,) = split(prepare([{"prompt": "is", "chosen": "b", "rejected": "g"}], tokenizer=tokenizer))
    assert [targets.removesuffix(tokenizer.eos_token) for _, targets in pair] == ["sb", "sg"]


def test_tokens_that_differ_within_the_shared_text_count():
    pair = Pair(Text("I am Marion", 9), Text("I am Marianne", 9))  # I| am| Mar|ion and I| am| Mari|anne
    sides = (Tokens(np.array(ids), np.array([0, 0, 0, 1])) for ids in ([1, 2, 3, 4], [1, 2, 5, 6]))
    assert [side.weights.tolist() for side in aligned(pair, *sides)] == [[0, 0, 1, 1]] * 2


def test_a_question_that_both_sides_repeat_after_the_prompts_system_turn_is_asked_once(prepare):
    prompt = [{"role": "system", "content": "Be brief"}, SKY]
    repeated, plain = split(prepare([CHATS[4] | {"prompt": prompt}, CHATS[0] | {"prompt": prompt}]))
    assert repeated == plain


def test_a_prompt_that_holds_an_answer_is_remarked_on_and_a_pair_counts_once(prepare):
    records = [CHATS[6] | {"messages": [SKY, BLUE]}, CHATS[0] | {"chosen": [SKY, BLUE]}]
    records += [CHATS[1] | {"prompt": [user("<|im_end|>")]}, *CHATS]
    remarks = prepare(records).train.sources[0].rows.dataset.stats.remarks
    assert {remark[:19]: count for remark, count in remarks.items()} == {
        "a role speaks twice": 2,
        "a message spells ou": 1,
    }


def test_token_ids_are_used_as_given_and_a_dump_reads_back(prepare):
    dumped = list(summary.examples(prepare([{"prompt": [5, 6], "chosen": [7], "rejected": [8, 9]}]).train))
    assert dumped == [
        {
            "chosen": {"input_ids": [5, 6, 7], "weights": [0, 0, 1]},
            "rejected": {"input_ids": [5, 6, 8, 9], "weights": [0, 0, 1, 1]},
        }
    ]
    assert list(summary.examples(prepare(json.dumps(dumped), "dump.json").train)) == dumped


@pytest.mark.parametrize("overlong", ["cut", "drop"])
def test_overlong_applies_to_each_side_and_a_pair_stays_or_goes_whole(prepare, overlong):
    draw = random.Random(1)
    sizes = [(draw.randint(1, 9), draw.randint(1, 6), draw.randint(1, 6)) for _ in range(200)]
    records = [{"prompt": [n] * p, "chosen": [1] * c, "rejected": [2] * r} for n, (p, c, r) in enumerate(sizes)]
    plan = prepare(records, seq_len=8, overlong=overlong).train
    long = [p + max(c, r) > 8 for p, c, r in sizes]
    kept = [n for n, (p, _, _) in enumerate(sizes) if p < 8 and (overlong == "cut" or not long[n])]
    expected = [[(records[n]["prompt"] + records[n][side])[:8] for side in ("chosen", "rejected")] for n in kept]
    rows = plan.sources[0].rows
    assert [[side.read()[0].tolist() for side in rows.documents(row)] for row in range(len(rows))] == expected
    tokens = sum(len(side) for pair in expected for side in pair)
    assert summary.counts(plan) == {
        "records": 200,
        "examples": len(kept),
        "tokens": tokens,
        "target_tokens": tokens - 2 * sum(sizes[n][0] for n in kept),
        "cut": sum(long[n] for n in kept),
        "dropped": 200 - len(kept),
    }


def test_a_held_out_fraction_never_splits_a_pair(prepare):
    inputs = prepare([{"prompt": [n], "chosen": [1], "rejected": [2, 2]} for n in range(50)], eval=0.2)
    train, held = (
        [[side.read()[0].tolist() for side in rows.documents(row)] for row in range(len(rows))]
        for rows in (inputs.train.sources[0].rows, inputs.eval["eval"][0])
    )
    assert len(held) == 10
    assert sorted(train + held) == [[[n, 1], [n, 2, 2]] for n in range(50)]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "line 2.*needs preference pairs"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, {}, "line 2.*rejected should be text or messages, not null"),
        ({"chosen": [BLUE], "rejected": [GREEN]}, {}, "line 2.*no message in common"),
        ({"prompt": "Sea?", "chosen": [SKY, BLUE], "rejected": [SKY, GREEN]}, {}, "line 2.*prompt is another"),
        ({"prompt": "a", "chosen": [1], "rejected": [2]}, {}, "line 2.*the prompt should be too"),
        ({**CHATS[0], "rejected": [{"role": "robot"}]}, {}, "line 2.*rejected.*unknown role"),
        ({**CHATS[1], "rejected": "a" * 99}, {"seq_len": 64, "overlong": "error"}, "line 2.*cut or drop"),
        (CHATS[0], {"stream": True}, "cannot stream"),
        (CHATS[0], {"packing": "whole"}, "a row is one pair"),
        (CHATS[0], {"overlong": "split"}, "split is not possible"),
        (CHATS[0], {"kind": "lm"}, "line 1.*set objective.kind=dpo"),
    ],
)
def test_what_cannot_work_is_refused(prepare, record, settings, message):
    with pytest.raises(InputError, match=message):
        _ = prepare([CHATS[0], record], **settings).train


def test_doubtful_pairs_are_counted_and_bad_ones_skipped_whole(prepare):
    records = [
        {**CHATS[0], "rejected": [BLUE]},
        {"question": "Sky?", "chosen": "Blue", "rejected": "Green"},
        {"prompt": "a", "chosen": "b", "rejected": "\ud800"},
    ]
    rows = prepare(records, bad_records="skip").train.sources[0].rows
    assert (len(rows), rows.dataset.stats.skipped) == (2, 1)
    assert [remark[:22] for remark in rows.dataset.stats.remarks] == [
        "chosen and rejected ar",
        "the pair has no prompt",
    ]


@pytest.mark.parametrize("objective", [{"beta": 0.5}, {"kind": "dpo", "average": "document"}])
def test_no_key_of_the_objective_is_ignored(objective):
    with pytest.raises(InputError, match=r"is for the kind (dpo|lm) or .*, and this is"):
        load_config({"objective": objective})


@pytest.mark.parametrize("form", ["packed", "padded"])
def test_a_deal_keeps_each_pair_side_by_side(form):
    draw = random.Random(0)
    for _ in range(100):
        rows = [
            [Document(2 * n + side, draw.randint(2, 32), None) for side in (0, 1)] for n in range(draw.randint(1, 20))
        ]
        by_rank = building.split(rows, draw.randint(1, 4), 64, form, draw.randint(1, 3), keep_rows_together=True)
        passes = [each for batches in by_rank for each in batches]
        assert sorted(each[at : at + 2] for each in passes for at in range(0, len(each), 2)) == rows
        assert len(set(map(len, by_rank))) == 1
        for lengths in ([side.length for side in each] for each in passes if each):
            assert (sum(lengths) if form == "packed" else len(lengths) * max(lengths)) <= 64


@pytest.mark.slow
def test_the_real_file_is_pairs_for_dpo_and_alpaca_otherwise(prepare, shared_data):
    content = (shared_data / "preference_chosen_rejected.json").read_text()
    for kind, shape in (("dpo", "Alpaca pair"), ("lm", "Alpaca")):
        rows = prepare(content, "real.json", kind).train.sources[0].rows
        assert (len(rows), dict(rows.dataset.stats.shapes)) == (1100, {shape: 1100})
