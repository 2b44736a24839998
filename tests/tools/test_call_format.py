"""Parsing calls, and the text between turns, for real chat templates."""

import random
import re
from functools import cache

import pytest
from template_sweep import FOLDER
from transformers import AddedToken

from samestep.config.schema import Model
from samestep.data.examples import Chat
from samestep.data.template import ChatTemplate
from samestep.errors import InputError
from samestep.models.tokenizer import byte_tokenizer, load_vocabulary
from samestep.tools.call_format import CallFormat

TEMPLATES = ["chatml", "qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "glm4_7", "gptoss", "gemma4"]
TEMPLATES += ["mistral_medium_3_5"]
ONE_CALL = ("llama3_1", "gptoss")
TYPES = {"text": "string", "count": "integer", "share": "number", "flag": "boolean", "items": "array", "map": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
PARAMETERS["properties"]["items"]["items"] = {"type": "string"}
NAMES = ["tide", "get_time2"]
TOOLS = [{"type": "function", "function": {"name": n, "description": "Does.", "parameters": PARAMETERS}} for n in NAMES]
QUESTION = {"role": "user", "content": "When?"}
WORDS = ["12", "true", "None", "Zoë", " ", "\n", '"', "'", "\\", "{", "}", ",a:", "<b>", "&", "[1]", "潮", "$(ls)"]


@cache
def template_of(name, has_added_tokens=True):
    if name == "chatml":
        tokenizer = load_vocabulary(Model(tokenizer="bytes", chat_template="chatml"), lambda: True).tokenizer
    else:
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
        pattern = r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]"
        tags = sorted(set(re.findall(pattern, tokenizer.chat_template))) * has_added_tokens
        tokenizer.add_tokens([AddedToken(tag, special="|" in tag, normalized=False) for tag in tags])
    template = ChatTemplate(tokenizer)
    return tokenizer, template, CallFormat(template.finder({}, with_tools=True), name)


def random_text(draw):
    return "".join(draw.choices(WORDS, k=draw.randint(0, 5)))


def random_calls(draw, name):
    def call():
        values = {"text": random_text(draw), "count": draw.randint(-99, 10**12), "share": draw.random()}
        values |= {"flag": draw.random() < 0.5, "items": [random_text(draw) for _ in range(draw.randint(0, 2))]}
        values["map"] = {"inner": {"list": [1, random_text(draw)]}}
        arguments = {key: values[key] for key in draw.sample(list(values), draw.randint(0, 6))}
        return {"type": "function", "function": {"name": draw.choice(NAMES), "arguments": arguments}}

    return [call() for _ in range(1 if name in ONE_CALL else draw.randint(1, 3))]


def calling(calls):
    return {"role": "assistant", "content": "", "tool_calls": [c | {"id": f"call{n:05}"} for n, c in enumerate(calls)]}


def written(template, messages):
    """The text before the last turn, the turn, and its stop token."""
    text, answers = template.finder({}, with_tools=True).find(Chat(messages, [1.0] * len(messages), TOOLS))
    last = answers[-1]
    return text[: last.start], text[last.start : last.end].removesuffix(last.stop), last.stop


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_call_that_the_template_writes_is_parsed_back(name):
    (_, template, call_format), draw = template_of(name), random.Random(name)
    for _ in range(25):
        calls = random_calls(draw, name)
        before, text, _ = written(template, [QUESTION, calling(calls)])
        turn = call_format.parse(before, text, TOOLS)
        assert (turn.problem, turn.message["tool_calls"], turn.message["content"]) == (None, calls, "")
        damaged = text[: draw.randrange(len(text))] + random_text(draw) + text[draw.randrange(len(text)) :]
        assert isinstance(call_format.parse(before, damaged, TOOLS).message["content"], str)
    before, text, _ = written(template, [QUESTION, {"role": "assistant", "content": '{"name": "noon"}'}])
    assert call_format.parse(before, text, TOOLS) == ({"role": "assistant", "content": '{"name": "noon"}'}, None)


@pytest.mark.parametrize(("name", "has_added_tokens"), [*((name, True) for name in TEMPLATES), ("qwen2_5", False)])
def test_the_assembled_ids_are_those_of_the_templates_own_rendering(name, has_added_tokens):
    (tokenizer, template, call_format), draw = template_of(name, has_added_tokens), random.Random(name)

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    for _ in range(4):
        calls = random_calls(draw, name)
        before, text, stop = written(template, [QUESTION, turn := calling(calls)])
        results = [{"role": "tool", "name": c["function"]["name"], "content": f"<{random_text(draw)}>"} for c in calls]
        ids, spells_token = call_format.result_ids(results, stop)
        answered = [result | {"tool_call_id": f"call{number:05}"} for number, result in enumerate(results)]
        whole = template.prompt_for(Chat([QUESTION, turn, *answered], [], TOOLS))
        if name == "qwen3":  # It writes an empty reasoning block only in a chat's last message.
            text = text.removeprefix("<think>\n\n</think>\n\n")
        assert encode(before) + encode(text + stop) + ids == encode(whole)
        assert not spells_token


@pytest.mark.parametrize("name", TEMPLATES)
def test_special_tokens_in_a_result_or_a_name_stay_text(name):
    tokenizer, _, call_format = template_of(name)
    added = tokenizer.get_added_vocab()
    plain, _ = call_format.result_ids([{"role": "tool", "name": "a", "content": "a"}], call_format.stop)
    text = " ".join(token for token in added if '"' not in token)
    ids, spells_token = call_format.result_ids([{"role": "tool", "name": text, "content": text}], call_format.stop)
    assert spells_token and text in tokenizer.decode(ids)
    assert [token for token in ids if token in added.values()] == [token for token in plain if token in added.values()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", '<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.tide '
         '<|constrain|>json<|message|>{"count": 1}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "tide", "parameters": {"count": 1}}'),
        ("qwen3", '<think><tool_call>{"name": "no"}</tool_call></think>So:\n<tool_call>{"name": "tide", '
         '"arguments": {"count": 1}}</tool_call>'),
        ("qwen3_5_think", "<tool_call><function=no></function></tool_call></think>\n<tool_call>\n<function=tide>\n"
         "<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"),
    ],
    ids=lambda value: value[:13],
)  # fmt: skip
def test_a_call_is_read_as_models_write_it_and_not_from_their_reasoning(name, text):
    _, template, call_format = template_of(name)
    turn = call_format.parse(template.prompt_for(Chat([QUESTION], [], TOOLS)), text, TOOLS)
    assert [call["function"] for call in turn.message["tool_calls"]] == [{"name": "tide", "arguments": {"count": 1}}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", '<tool_call>{"name": "tide", </tool_call>'),
        ("chatml", "<tool_call>[1]</tool_call>"),
        ("chatml", "<tool_call>" + "[" * 5000),
        ("qwen3_5_think", "<tool_call>tide(1)</tool_call>"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_call_is_no_answer(name, text):
    turn = template_of(name)[2].parse("", text, TOOLS)
    assert turn.problem.startswith("the call cannot be read") and turn.message["content"] == text


def test_a_model_that_ends_its_call_like_an_answer_still_hands_over():
    tokenizer, _, call_format = template_of("glm4moe")
    ids, _ = call_format.result_ids([{"role": "tool", "name": "tide", "content": "6"}], "<|user|>")
    assert tokenizer.decode(ids).startswith("<|observation|>\n<tool_response>\n6")


@pytest.mark.parametrize(("name", "cause"), [("smollm2", "does not show the tools"), ("lfm2_2_5", "cannot parse")])
def test_a_template_that_is_not_understood_is_refused_by_name(name, cause):
    with pytest.raises(InputError, match=f"chat template of {name}: .*{cause}.*model.chat_template"):
        template_of(name)
