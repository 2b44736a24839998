"""The targets of chats, on every template that TRL ships."""

import random
import re
from collections import Counter

import pytest
from transformers import AutoTokenizer

from samestep.data import rendering
from samestep.data.encoder import Encoder
from samestep.data.examples import BadRecord
from samestep.data.template import ChatTemplate
from samestep.models.tokenizer import byte_tokenizer

import templates

pytest.importorskip("trl")

import template_sweep as sweep
from template_sweep import CHATS, TOOLS, answer, calls, inline, result, thinks, train, user

FAMILIES = [
    "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "gemma4_v5", "glm4moe", "glm5", "gptoss", "inkling", "laguna",
    "llama3_1", "mistral_medium_3_5", "muse_spark", "nemotron_3_nano", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_6",
]  # fmt: skip


@pytest.fixture(scope="module")
def by_byte():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def tokenizers(by_byte):
    try:
        return [by_byte, AutoTokenizer.from_pretrained(sweep.BPE)]
    except OSError:
        return [by_byte]


@pytest.fixture
def trained(by_byte):
    return lambda name, record, train_on="answers": train(sweep.encoder_for(name, by_byte), record, train_on)


@pytest.mark.parametrize("name", sweep.NAMES)
def test_targets_are_what_the_model_generates(name, tokenizers):
    outcomes = sweep.sweep(name, tokenizers)
    assert "refused" not in {outcomes[kind] for kind in ("plain", "multi-turn", "reasoning", "inline reasoning")}
    if len(tokenizers) == 1:
        pytest.skip(f"right with a token per byte, but {sweep.BPE} cannot be downloaded")


def random_chat(draw):
    numbers = iter(range(10, 100))
    noise = ["", " ", "\n", "assistant\n", "user", "é", "[INST]", "{{", "\\", '"', "<b>", "-12", "<tool_response>"]

    def noisy(message):
        return message | {"content": f"{draw.choice(noise)}{message['content']}{draw.choice(noise)}"}

    messages = [{"role": "system", "content": "Given1"}] * draw.randrange(2)
    for _ in range(draw.randint(1, 3)):
        messages.append(noisy(user(next(numbers))))
        for _ in range(draw.randrange(3)):
            made = [next(numbers) for _ in range(draw.choice([1, 1, 2]))]
            more = draw.choice([{}, {}, thinks(made[0]), {"content": f"Said{next(numbers)}"}])
            messages += [calls(*made, **more), *(noisy(result(number)) for number in made)]
        number = next(numbers)
        messages.append(noisy(answer(number, **draw.choice([{}, thinks(number)]))))
    while draw.random() < 0.3 and sum(message["role"] == "assistant" for message in messages) > 1:
        messages.pop()
    kwargs = draw.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
    return {"messages": messages, "tools": TOOLS, "chat_template_kwargs": kwargs}


@pytest.mark.parametrize(
    "name", [name if name in FAMILIES else pytest.param(name, marks=pytest.mark.slow) for name in sweep.NAMES]
)
def test_targets_are_right_in_random_chats(name, by_byte):
    draw, encoder = random.Random(name), sweep.encoder_for(name, by_byte)
    for record in (random_chat(draw) for _ in range(12)):
        messages, text = sweep.faithful(by_byte, record)
        if messages is not None:
            sweep.check(name, encoder, record, train(encoder, record), messages, text)
            continue
        try:
            assert any("leaves out" in remark for remark in train(encoder, record).remarks)
        except BadRecord as error:
            assert re.search("refuses|does not render", str(error))


def test_a_tools_result_is_no_target_and_the_token_before_it_is(trained):
    assert trained("gemma4", CHATS["one call"]).targets == [
        '<|tool_call>call:tide{port:<|"|>Said2<|"|>}<tool_call|><|tool_response>',
        "Said3 🙂.<turn|>",
    ]


def test_results_inside_gemmas_own_turn_are_no_targets(trained):
    whole = calls(2, content="Said3 🙂.", tool_responses=[{"name": "tide", "response": "Given2"}])
    found = trained("gemma4", {"tools": TOOLS, "messages": [user(1), whole]})
    assert found == trained("gemma4", CHATS["one call"])


def test_without_an_end_of_turn_token_the_next_speakers_is_trained(trained):
    assert trained("glm4moe", CHATS["plain"]).targets == ["\n<think></think>\nSaid2 🙂.<|user|>"]
    stops = [re.search(r"<\|\w+\|>$", target)[0] for target in trained("glm4moe", CHATS["ends with a call"]).targets]
    assert stops == ["<|observation|>", "<|user|>", "<|observation|>"]


def test_a_template_without_any_stop_gets_an_eos_and_a_warning():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    found = train(Encoder(templates.tokenizer_with(template)), CHATS["multi-turn"])
    assert found.targets == [" Said3 🙂.\n", " Said5 🙂.\n<|eos|>"]
    assert any("no token at which generation can stop" in remark for remark in found.remarks)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),  # <|end|> also ends the reasoning
        ("olmo3_instruct", ["<|eos|>", "<|im_end|>"]),
        ("phi3", ["<|end|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
    ],
)
def test_generation_stops_where_a_turn_ends(name, stops, by_byte):
    assert ChatTemplate(sweep.encoder_for(name, by_byte).tokenizer).stops() == stops


def test_reasoning_that_a_template_always_cuts_is_trained_after_the_prompt(trained):
    found = trained("deepseek_r1_distill", {"messages": [user(1), answer(2, **inline(2))]})
    assert found.text.partition("Assistant")[2][2:] == "<think>\n" + found.targets[0]
    assert found.targets[0].startswith("Thought2\n</think>\n\nSaid2<")
    assert not found.remarks
    off = trained("deepseekv3_v5", {"messages": [user(1), answer(2, **inline(2))]})  # its prompt ends the reasoning
    assert off.remarks == {"the chat template leaves out the last answer's reasoning"}


def test_what_stands_in_for_the_prompt_is_no_target(trained):
    record = CHATS["plain"]
    assert trained("nemotron_3_nano", record).targets == ["Said2 🙂.<|im_end|>"]
    assert any("set it in data.chat_template_kwargs" in remark for remark in trained("nemotron_3_nano", record).remarks)
    assert not trained("nemotron_3_nano", record | {"chat_template_kwargs": {"enable_thinking": False}}).remarks


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_bare_tool_schemas_are_wrapped_for_a_template_that_needs_it(trained, name):
    record = CHATS["one call"]
    assert trained(name, record | {"tools": [TOOLS[0]["function"]]}) == trained(name, record)


def test_an_answer_that_spells_out_the_next_turn_is_trained_whole(trained):
    spelled = f"a<|im_end|>\n<|im_start|>user\n{user(3)['content']}<|im_end|>b"
    record = {"messages": [user(1), answer(2, content=spelled), user(3), answer(4)]}
    assert trained("smollm2", record).targets == [f"{spelled}<|im_end|>", "Said4 🙂.<|im_end|>"]


def test_a_result_that_is_sent_as_the_users_turn_is_no_target(trained):
    sent = {"role": "user", "content": "<tool_response>\nGiven3\n</tool_response>"}
    found = trained("qwen3_6", {"messages": [user(1), answer(2, **thinks(2)), sent, answer(4, **thinks(4))]})
    assert found.targets == [f"Thought{n}\n</think>\n\nSaid{n} 🙂.<|im_end|>" for n in (2, 4)]


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "llama3_1_v2", "inkling", "gptoss"])
def test_the_assistant_may_speak_first_and_twice(trained, name):
    first, second, third = trained(name, {"messages": [answer(1), user(2), answer(3), answer(4)]}).targets
    assert [re.findall(r"Said\d|Given\d|assistant", each) for each in (first, second, third)] == [
        ["Said1"],
        ["Said3"],
        ["Said4"],
    ]


def test_a_template_whose_other_text_depends_on_the_answers_is_refused():
    template = "{{ messages[-1].content | length }}" + templates.CHATML
    with pytest.raises(BadRecord, match="cannot tell which tokens of message 2 the model would generate"):
        train(Encoder(templates.tokenizer_with(template)), CHATS["plain"])


def test_a_long_chat_is_rendered_as_often_as_a_short_one(by_byte, monkeypatch):
    rendered, apply = Counter(), rendering.Renderer._apply

    def counted(self, messages, *arguments, **options):
        rendered[len(messages)] += 1
        return apply(self, messages, *arguments, **options)

    monkeypatch.setattr(rendering.Renderer, "_apply", counted)
    steps = [message for n in range(2, 42) for message in (calls(n, **thinks(n)), result(n))]
    found = train(sweep.encoder_for("gemma4", by_byte), {"tools": TOOLS, "messages": [user(1), *steps]})
    assert len(found.targets) == 40
    assert {length: count for length, count in rendered.items() if length > 5} == {81: 3}


@pytest.mark.parametrize(
    ("name", "chat", "remark"),
    [
        ("gptoss", "inline reasoning", "move it to the turn's reasoning_content"),
        ("gemma4", "inline reasoning", "move it to the turn's reasoning_content"),
        ("gemma4", "call with text", "behind the call's result"),
        ("gptoss", "call with text", "the text beside earlier tool calls"),
        ("gptoss", "multi-turn", "ends earlier answers with <|end|>"),
    ],
)
def test_an_answer_that_the_template_writes_in_another_form_gets_a_warning(trained, name, chat, remark):
    assert any(remark in each for each in trained(name, CHATS[chat]).remarks)
    assert not any(remark in each for each in trained("qwen3", CHATS[chat]).remarks)
