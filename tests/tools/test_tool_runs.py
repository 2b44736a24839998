"""GRPO from end to end, with a tiny model that has been taught to call a tool."""

import json
import random
import runpy
from itertools import groupby
from pathlib import Path

import pytest
import torch
from sampled import gradients_at, gradients_of
from transformers import GenerationConfig
from transformers.utils import get_json_schema

from samestep.config.schema import Model
from samestep.errors import InputError
from samestep.models.tokenizer import load_vocabulary
from samestep.report import page
from samestep.report.run import read_runs
from samestep.tools.call_format import CallFormat, Turn

import families
import jobs
import media_models
import plain
from answering import chat
from layouts import configure

CODE = '''
import json, os

def note(name, value):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        print(json.dumps(value), file=file)

def half(n: int):
    """Halves.

    Args:
        n: Even.
    """
    note("calls.jsonl", n)
    if n % 2:
        raise ValueError("odd")
    return n // 2

def reward(prompts, completions, completion_ids, **columns):
    rewards = [sum(ids) % 5 for ids in completion_ids]
    note("samples.jsonl", list(zip(prompts, completions, completion_ids, rewards)))
    return rewards

def results(completions, **columns):
    return [sum(message["role"] == "tool" for message in messages) for messages in completions]
'''
ERROR = "{'error': 'ValueError: odd'}"
RECORDS = [{"prompt": chat(question)} for question in ("a", "b", "<i>c")]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """It calls the tool once or twice with a random digit, and then answers. Long fixed texts are single tokens."""
    folder = tmp_path_factory.mktemp("taught")
    (folder / "code.py").write_text(CODE)
    tools = [get_json_schema(runpy.run_path(str(folder / "code.py"))["half"])]
    tokenizer = load_vocabulary(Model(tokenizer="bytes", chat_template="chatml"), lambda: True).tokenizer
    opening, closing = '<tool_call>{"name": "half", "arguments": {"n": ', "}}</tool_call>"
    tokenizer.add_tokens([f"system\n<tools>\n{json.dumps(tools[0])}\n</tools>", opening, closing, ERROR])
    draw = random.Random(0)

    def example():
        messages = list(draw.choice(RECORDS)["prompt"])
        for n in draw.choices(range(4), k=draw.choice([1, 1, 2])):
            call = {"type": "function", "function": {"name": "half", "arguments": {"n": n}}}
            messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
            messages += [{"role": "tool", "content": ERROR if n % 2 else str(n // 2)}]
        messages += [{"role": "assistant", "content": draw.choice("xyz")}]
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

    with torch.random.fork_rng():
        model = families.make("llama")
        torch.manual_seed(0)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(120):
        batch = tokenizer([example() for _ in range(4)], add_special_tokens=False, padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder), tokenizer, tools


@pytest.fixture
def with_tools(setup, write, taught):
    def config(output="run", layout=None, records=RECORDS, **settings):
        file = write(f"{output}-code/code.py", CODE)
        common = {"kind": "grpo", "rewards": f"{file}:reward", "tools": f"{file}:half", "group_size": 4}
        common = {f"objective__{key}": value for key, value in (common | {"max_turns": 3}).items()}
        common |= {"objective__max_tool_tokens": 64, "sampling__max_new_tokens": 16, "sampling__temperature": 0.8}
        common |= {"model__name": taught[0], "train__length": 2, "checkpoint__every": 1, "checkpoint__keep": None}
        layout = {"micro_batch_tokens": 200} | (layout or {})
        return configure(setup, "llama", layout, records, output=output, **common | settings)

    return config


def noted(config, name):
    return [json.loads(line) for line in Path(f"{config['output']}-code", name).read_text().splitlines()]


def assert_plain_gradient(config, tokenizer, tools):
    """A token is the model's if it follows an assistant's header, through the end of that turn."""
    model, samples, losses = plain.load(config["model"]["name"]), noted(config, "samples.jsonl")[0], []
    header, end = tokenizer.encode("<|im_start|>assistant\n")[1:], tokenizer.convert_tokens_to_ids("<|im_end|>")
    for prompt, group in groupby(samples, lambda sample: sample[0]):
        start = tokenizer.apply_chat_template(prompt, tools=tools, add_generation_prompt=True, return_dict=False)
        _, _, answers, rewards = zip(*group, strict=True)
        rewards = torch.tensor(rewards, dtype=torch.float64)
        for answer, advantage in zip(answers, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ids, targets, is_own = start + answer, [], True
            for at in range(len(start), len(ids)):
                is_own = is_own or ids[at - len(header) : at] == header
                targets += [at] * is_own
                is_own = is_own and ids[at] != end
            logprobs = (model(torch.tensor([ids])).logits[0] / 0.8).log_softmax(-1)
            losses += [-advantage.float() * logprobs[at - 1, ids[at]] for at in targets]
    plain.assert_close(gradients_at(config, 1), gradients_of(torch.stack(losses).mean(), model))


def test_a_run_with_tools_has_plain_pytorchs_gradient_on_any_layout_and_resumes_exactly(with_tools, taught):
    _, tokenizer, tools = taught
    alone, resumed, sharded = with_tools("alone"), with_tools("resumed"), with_tools("sharded", {"shard": 2})
    jobs.fit(alone)
    jobs.fit(resumed, stop_at=1)
    jobs.fit(resumed)
    jobs.fit(sharded, 2)
    for config in (alone, sharded):
        assert_plain_gradient(config, tokenizer, tools)
    jobs.assert_identical(jobs.stored(alone), jobs.stored(resumed))
    for name in ("samples.jsonl", "calls.jsonl"):  # so each call ran once, and not once for each rank
        assert noted(alone, name) == noted(resumed, name) == noted(sharded, name)

    record, samples = jobs.records(alone)[0], noted(alone, "samples.jsonl")[0]
    results = [m["content"] for _, messages, _, _ in samples for m in messages if m["role"] == "tool"]
    assert record["tool_calls"] == len(results) >= 10 and {"0", "1", ERROR} <= set(results)
    assert record["tool_failures"] == sum("error" in result for result in results)
    assert record["sampler_gap"] < 1e-5
    whole = [sample for sample in samples if [m["role"] for m in sample[1]] == ["assistant", "tool", "assistant"]]
    rendered = [tokenizer.apply_chat_template(p + c, tools=tools, return_dict=False)[:-1] for p, c, _, _ in whole]
    assert sum(text[-len(ids) :] == ids for text, (_, _, ids, _) in zip(rendered, whole, strict=True)) >= 4

    html, log = page.render(read_runs([alone["output"]]), ""), jobs.said(alone)
    assert "[call] half" in html and "Failed tool calls" in html and "tool calls" in log and "[result] " in log


def test_evaluations_and_a_resume_within_a_round_use_the_tools(with_tools, write):
    settings = {"objective__steps_per_round": 2, "data__eval": write("held.jsonl", RECORDS), "model__lora": {}}
    config = with_tools(**settings)
    config["eval"] = {"scores": config["objective"]["tools"].replace(":half", ":results")}
    jobs.fit(config, stop_at=1)
    jobs.fit(config)
    (record,) = jobs.records(config, "eval")
    assert record["results"] >= 1 and record["tool_calls"] >= 1
    assert all(jobs.column(config, "tool_calls"))


def test_mistakes_are_found_before_the_weights_load(with_tools, write, monkeypatch):
    monkeypatch.setattr("samestep.trainer.build._place_with_fsdp", None)
    template = write("plain.jinja", "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    other = [{"type": "function", "function": {"name": "other"}}]
    mistakes = {
        "chat template of .*plain.jinja: it does not show the tools": {"model__chat_template": template},
        "line 1: objective.tools needs the chat template": {"records": [{"prompt": "Text"}]},
        "line 1: it lists the tool other": {"records": [RECORDS[0] | {"tools": other}]},
        "max_turns needs objective.tools": {"objective__tools": []},
        "two tools are called f": {"objective__tools": ["a.py:f", "b.py:f"]},
    }
    for message, settings in mistakes.items():
        with pytest.raises(InputError, match=message):
            jobs.fit(with_tools(**settings))


def test_later_turns_see_the_prompts_image_as_the_trainer_does(with_tools, write, tmp_path, monkeypatch):
    """Every turn of this random model counts as a call, and a third of its tokens end a turn."""
    pytest.importorskip("PIL")
    folder = Path(media_models.folder_of("gemma3", tmp_path))
    GenerationConfig(eos_token_id=list(range(90))).save_pretrained(folder)
    calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>"
    template = "{{ tools | tojson if tools }}" + (folder / "chat_template.jinja").read_text()
    call = {"type": "function", "function": {"name": "half", "arguments": {"n": 2}}}
    turn = Turn({"role": "assistant", "content": "", "tool_calls": [call]})
    monkeypatch.setattr(CallFormat, "parse", lambda *arguments: turn)
    media_models.picture(0).save(tmp_path / "0.png")
    settings = {"model__name": str(folder), "model__chat_template": write("t.jinja", template.replace("<end>", calls))}
    records = [RECORDS[0] | {"images": ["0.png"]}, RECORDS[1]]
    jobs.fit(
        config := with_tools(
            layout={"micro_batch_tokens": 2000}, records=records, data__seq_len=400, train__length=1, **settings
        )
    )
    (record,) = jobs.records(config)
    assert record["tool_calls"] >= 8 and record["sampler_gap"] < 1e-5 and record["grad_norm"] > 0
