"""Records with a label that says whether their answer is desirable, and the mismatched answers of KTO's baseline."""

import random

import pytest

from samestep.config import load_config
from samestep.data import mismatched
from samestep.data.examples import BadRecord
from samestep.data.feedback import is_desirable
from samestep.errors import InputError
from samestep.modalities.text import TextModality
from samestep.objectives.kto import KTO

ASKED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Go"}]
ANSWER = {"role": "assistant", "content": "No."}


@pytest.fixture
def modality(model_of):
    def make(file, **data):
        model = {"name": model_of("llama"), "tokenizer": "bytes", "chat_template": "chatml", "init": "random"}
        model["overrides"] = {"vocab_size": 300, "max_position_embeddings": 256}
        config = {"model": model, "data": {"train": file, **data}, "objective": {"kind": "kto"}}
        return TextModality(load_config(config), KTO.needs)

    return make


def labeled_answers(modality):
    examples = modality.datasets.train.sources[0].rows.examples()
    read = ((document.read(), document.annotation["label"]) for document in examples)
    return [(modality.model.tokenizer.decode(ids[weights > 0])[:3], label) for (ids, weights), label in read]


def test_labels_as_people_save_them():
    assert all(map(is_desirable, [True, 1, 1.0, "1", "+1", "1.0", "True", " TRUE ", "yes", "Good", "thumbs up"]))
    assert not any(map(is_desirable, [False, 0, 0.0, -1, "0", "-1", "False", "no", "BAD", "Thumbs-Down"]))
    for label in (None, "", 2, 0.5, "maybe", "nan", [True], {}, 10**400):
        with pytest.raises(BadRecord, match="should be true or false"):
            is_desirable(label)


def test_every_format_trains_on_the_last_answer_and_a_pair_gives_both(modality, write):
    sharegpt = [{"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in [*ASKED, ANSWER]]
    records = [
        {"prompt": "Go: ", "completion": "No.", "label": False},
        {"prompt": ASKED, "completion": [ANSWER], "label": False},
        {"prompt": "Go: ", "chosen": "Yes", "rejected": "No."},
        {"messages": [*ASKED, ANSWER], "label": 0},
        {"conversations": sharegpt, "kto_tag": "false"},
        {"instruction": "Go", "history": [["Hi", "Yes?"]], "output": "No.", "label": "bad"},
        {"instruction": "Go", "output": "Maybe", "chosen": "Yes", "rejected": "No."},
    ]
    bad, good = ("No.", False), ("Yes", True)
    made = modality(write("a.jsonl", records))
    assert labeled_answers(made) == [bad, bad, good, bad, bad, bad, bad, good, bad]


def test_a_csv_file_with_other_column_names(modality, tmp_path, caplog):
    (file := tmp_path / "a.csv").write_text(
        'Question,Answer,Liked\r\nGo,Yes,TRUE\r\n"Go, now",No.,FALSE\r\nGo,No.,0\r\n'
    )
    made = modality(str(file), columns={"instruction": "question", "output": "answer", "label": "liked"})
    with caplog.at_level("INFO", "samestep"):
        assert labeled_answers(made) == [("Yes", True), ("No.", False), ("No.", False)]
    assert "1 answers are desirable, and 2 undesirable" in caplog.text


def test_a_set_with_one_label_is_told_what_follows(modality, write, caplog):
    labeled_answers(modality(write("a.jsonl", [{"prompt": "Go", "completion": "Yes", "label": True}] * 2)))
    assert "0 undesirable. So this set's loss only asks for likelier answers" in caplog.text
    assert "the prompts and their answers are trained on as plain text" in caplog.text


def test_the_sides_of_a_pair_are_held_out_together_and_only_a_good_answer_is_a_reference(modality, write):
    records = [{"prompt": f"{number}?", "chosen": " Yes", "rejected": " No"} for number in range(20)]
    records += [{"prompt": f"{number}!", "completion": " No", "label": False} for number in range(20)]
    made = modality(write("a.jsonl", records), eval=0.5)
    prompts = made.evaluation_prompts("eval", "eval")
    assert {(prompt.text[-1], prompt.reference) for prompt in prompts} == {("?", " Yes"), ("!", None)}
    assert len(made.datasets.eval["eval"][0]) == sum(1 + prompt.text.endswith("?") for prompt in prompts)


@pytest.mark.parametrize(
    ("record", "data", "message"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "needs answers with a label .* columns are prompt, completion;"),
        ({"prompt": "a", "completion": "b", "label": 4}, {}, "a.jsonl.*its label is 4"),
        ({"messages": ASKED, "label": True}, {}, "should end with the assistant's answer"),
        ({}, {"packing": "whole"}, "data.packing = whole is not possible with objective.kind = kto"),
        ({}, {"train_on": "all"}, "data.train_on = all is not possible"),
        ({}, {"stream": True}, "cannot stream"),
    ],
)
def test_what_cannot_be_trained_on_is_named(modality, write, record, data, message):
    with pytest.raises(InputError, match=message):
        modality(write("a.jsonl", [record]), **data).prepare(training=True)


@pytest.mark.parametrize("seed", range(4))
def test_each_prompt_gets_another_answer_of_its_own_set(modality, write, monkeypatch, seed):
    monkeypatch.setattr(mismatched, "_SCAN_TOKENS", 7)
    draw = random.Random(seed)
    records = [  # Token n is in prompt n, and token 100 + n in its answer. Some are cut, and some are dropped.
        {"prompt": [n] * draw.randint(1, 24), "completion": [100 + n] * draw.randint(1, 12), "label": n % 2}
        for n in range(40)
    ]
    datasets = modality(write("a.jsonl", records), eval=0.3, seq_len=draw.choice([20, 64])).datasets
    for rows in (datasets.train.sources[0].rows, datasets.eval["eval"][0]):
        own = {int(ids[0]): (ids, weights) for ids, weights in (document.read() for document in rows.examples())}
        partners = []
        for number, document in zip(own, rows.examples(), strict=True):
            ids, weights = datasets.mismatched(document).read()
            partners.append(partner := int(ids[-1]) - 100)
            prompt, answer = records[number]["prompt"], own[partner][0][own[partner][1] > 0].tolist()
            assert partner != number
            assert ids.tolist() == (prompt + answer)[: rows.longest_document]
            assert weights.tolist() == ([0] * len(prompt) + [1] * len(answer))[: rows.longest_document]
        assert sorted(partners) == sorted(own)
