"""`samestep generate --input FILE --to FILE.jsonl`"""

import json
import os
import signal

import pytest

from samestep import answer_file as module
from samestep.answer_file import Options, answer_file
from samestep.config import load_config
from samestep.errors import InputError

import jobs
from answering import COLORS, chat, chat_model, greedy

GREEDY, RANDOM = Options(5, 0.0), Options(5, 1.0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("generate"))


def answered(model, source, output, options=GREEDY, *overrides):
    answer_file(str(model), source, output, load_config({"layout": {"device": "cpu"}}, overrides), options)
    return [json.loads(line) for line in output.read_text().splitlines()]


def test_each_record_comes_back_in_order_with_its_last_answer_held_back(model, write, tmp_path):
    asked = [
        ({"messages": chat("a", "b", "c", "d"), "id": "é\u2028"}, chat("a", "b", "c")),
        ({"messages": chat("a", "b", "e")}, chat("a", "b", "e")),
        ({"instruction": "f", "input": "g"}, chat("f\n\ng")),
        ({"prompt": "h", "completion": "i"}, chat("h")),
        ({"prompt": chat("j"), "chosen": "k", "rejected": "l"}, chat("j")),
        ({"question": "m", "answer": "n"}, chat("m")),
        ({"text": "o"}, chat("o")),
    ]
    source, output = write("in.jsonl", [record for record, _ in asked]), tmp_path / "new" / "out.jsonl"
    jobs.forked_command("generate", model, "--input", source, "--to", output, "--temperature", 0, "--max-new-tokens", 5)
    expected = [record | {"generated": greedy(model, prompt, 5)} for record, prompt in asked]
    assert [json.loads(line) for line in output.read_text().splitlines()] == expected
    raw = answered(model, source, tmp_path / "raw.jsonl", Options(5, 0.0, raw=True))
    assert [record["generated"] for record in raw[2:]] == [greedy(model, text, 5) for text in ("f\n\ng", *"hjmo")]


def test_a_run_reads_a_file_with_the_columns_that_it_was_trained_on(model, setup, write, tmp_path):
    table = write("colors.csv", "text,color\n" + "".join(f"{thing},{color}\n" for thing, color in COLORS.items()))
    columns = {"instruction": "color", "output": "text"}
    config = setup(
        [{}], model__name=model, data__train=table, data__columns=columns, data__seq_len=128, train__length=1
    )
    jobs.fit(config)
    expected = [greedy(f"{config['output']}/model", chat(color), 5) for color in COLORS.values()]
    for name, source in {"a": table, "b": write("new.csv", "color\n" + "\n".join(COLORS.values()))}.items():
        assert [r["generated"] for r in answered(config["output"], source, tmp_path / f"{name}.jsonl")] == expected


def killed_in_the_second_group(*arguments):
    append = module._Output.append

    def die(self, lines):
        if self.path.stat().st_size:
            append(self, [*lines[:3], lines[3][:9]])
            os.kill(os.getpid(), signal.SIGKILL)
        append(self, lines)

    module._Output.append = die
    answered(*arguments)


def test_a_killed_command_goes_on_to_the_same_output_and_mixes_with_no_other(model, write, tmp_path):
    records = [{"prompt": str(number % 50)} for number in range(140)]
    source, output = write("in.jsonl", records), tmp_path / "out.jsonl"
    expected = answered(model, source, tmp_path / "whole.jsonl", RANDOM)
    assert expected[0]["generated"] != expected[50]["generated"]
    with jobs.Job(1, killed_in_the_second_group, model, source, output, RANDOM, variables=[{}]) as job:
        assert job.statuses() == [-signal.SIGKILL], job.said()
    partial = output.read_bytes()
    assert partial.count(b"\n") == 67
    others = {
        "model": (chat_model(tmp_path, "qwen3"), source, output, RANDOM),
        "input": (model, write("other.jsonl", [*records[:-1], {"prompt": "x"}]), output, RANDOM),
        "--temperature": (model, source, output, GREEDY),
    }
    for cause, arguments in others.items():
        with pytest.raises(InputError, match=f"made with another {cause}"):
            answered(*arguments)
    assert output.read_bytes() == partial
    assert answered(model, source, output, RANDOM) == answered(model, source, output, RANDOM) == expected
    assert jobs.on_ranks(2, answered, model, source, tmp_path / "two.jsonl", RANDOM)[0] == expected


def test_bad_input_is_refused_before_anything_is_written(model, write, tmp_path):
    source, output = write("in.jsonl", '{"prompt": "a"}\n{"what": 1}\nnot JSON\n'), tmp_path / "out.jsonl"
    with pytest.raises(InputError, match="line 2: no known format"):
        answered(model, source, output)
    assert not output.exists()
    with pytest.raises(InputError, match="did not write it"):
        answered(model, source, tmp_path / "in.jsonl")
    skipped = answered(model, source, output, GREEDY, "data.bad_records=skip")
    assert [record["generated"] for record in skipped] == [greedy(model, chat("a"), 5), None, None]
    assert (
        "takes no PROMPT"
        in jobs.forked_command("generate", model, "Hi", "--input", source, "--to", output, status=2).stderr
    )
