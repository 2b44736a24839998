"""The loop over turns, with a scripted model in place of the engine."""

from pathlib import Path

import pytest
import torch

from samestep.config.schema import Model
from samestep.data.prompts import Prompt
from samestep.data.template import ChatTemplate
from samestep.distributed import World
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.models.tokenizer import load_vocabulary
from samestep.tools.conversations import Conversations
from samestep.tools.functions import Functions, ToolCall
from samestep.types import Completion, GenerationRequest, Sampling, ToolUse

EXAMPLES = Path(__file__).parents[2] / "examples" / "tools.py"
TOKENIZER = load_vocabulary(Model(tokenizer="bytes", chat_template="chatml"), lambda: True).tokenizer
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
TOOLS = """
import asyncio, random, time
met = asyncio.Barrier(2)
def echo(text: str): return text
def draw(): return random.random()
def sleep(): time.sleep(30)
async def doze(): await asyncio.sleep(30)
async def meet(): await met.wait(); return "met"
def leave(): raise SystemExit(3)
def untyped(x): return x
"""


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def encode(text):
    return TOKENIZER(text, add_special_tokens=False).input_ids


class Scripted:
    def __init__(self, turns, new_tokens):
        self.turns, self.new_tokens, self.requests = iter(turns), new_tokens, []

    def generate(self, requests):
        self.requests += requests
        tokens = [*encode(next(self.turns)), END] if requests else []

        def completion(limit):
            return Completion(tokens[:limit], [-1.0] * len(tokens[:limit]), len(tokens) <= limit)

        return [[completion(r.max_new_tokens or self.new_tokens)] * r.samples for r in requests]


@pytest.fixture
def converse(write):
    file = write("tools.py", TOOLS)
    targets = [f"{file}:{name}" for name in ("echo", "draw", "sleep", "doze", "meet", "leave")]
    targets += [f"{EXAMPLES}:calculate", f"{EXAMPLES}:count_letter"]

    def run(*turns, samples=1, max_turns=8, tool_tokens=999, new_tokens=999, positions=None, seconds=30):
        conversations = Conversations(
            ToolUse(tuple(targets), max_turns, tool_tokens), Functions(targets), ChatTemplate(TOKENIZER), "chatml",
            TOKENIZER, lambda *arguments: Modality.continued(None, *arguments), positions, World(torch.device("cpu")),
            seed=0, seconds=seconds,
        )  # fmt: skip
        request, engine = GenerationRequest([1, 2], row=5, samples=samples), Scripted(turns, new_tokens)
        prompt, sampling = Prompt(request, [], None, {}, "line 1"), Sampling(new_tokens, stop_tokens=frozenset([END]))
        (rollouts,) = conversations.sample(engine.generate, [prompt], [request], sampling, lambda: None)
        return (rollouts if samples > 1 else rollouts[0]), engine.requests

    return run


def results_of(rollout):
    return [message["content"] for message in rollout.messages if message["role"] == "tool"]


def test_results_are_context_between_the_models_turns(converse):
    first = "Hm." + call("calculate", '{"a": 0.1, "operation": "*", "b": "30"}')
    second = call("count_letter", '{"word": "Strawberry", "letter": "r"}')
    rollout, requests = converse(first, second, "Done.")
    result = "\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n"
    parts = [encode(text) for text in (f"{first}<|im_end|>", result, f"{second}<|im_end|>", result, "Done.<|im_end|>")]
    assert rollout.tokens == [token for part in parts for token in part]
    assert rollout.weights == [float(index % 2 == 0) for index, part in enumerate(parts) for _ in part]
    assert rollout.sampler_logprobs == [-1.0] * sum(map(len, parts[::2]))
    assert (rollout.text, rollout.stopped, rollout.tool_calls, rollout.tool_failures) == ("Done.", True, 2, 0)
    function = {"name": "calculate", "arguments": {"a": 0.1, "operation": "*", "b": 30}}
    assert rollout.messages[:2] == [
        {"role": "assistant", "content": "Hm.", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "name": "calculate", "content": "3"},
    ]
    assert (requests[1].prompt, requests[1].row) == ([1, 2, *parts[0], *parts[1]], 5)


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (call("calculate", '{"a": 1, "operation": "/", "b": 0}'), "ZeroDivisionError"),
        (call("count_letter", '{"word": "a", "letter": "ab"}'), "ValueError: give one letter"),
        (call("leave"), "SystemExit: 3"),
        (call("eval", '{"source": "1"}'), "there is no tool 'eval'; the tools are echo, "),
        (call("calculate", '{"a": "1 + 1", "operation": "+", "c": 0}'), "bad arguments: a: Input should be a valid"),
        (call("count_letter", "{}"), "bad arguments: word: Missing"),
        (call("echo", "[1]"), "the arguments should be an object"),
        (call("echo", "{'text': str(1)}"), "the call cannot be read"),
        (call("sleep"), "no result in 0.3 s"),
        (call("doze"), "no result in 0.3 s"),
    ],
    ids=lambda value: value[21:35],
)
def test_a_failure_goes_back_to_the_model(converse, turn, told):
    rollout, _ = converse(turn, "Sorry.", seconds=0.3 if "no result" in told else 30)
    assert told in results_of(rollout)[0] and told in TOKENIZER.decode(rollout.tokens)
    assert (rollout.text, rollout.stopped, rollout.tool_calls, rollout.tool_failures) == ("Sorry.", True, 1, 1)


def test_async_calls_run_side_by_side_and_results_keep_their_order(converse):
    rollout, _ = converse(call("meet") + call("echo", '{"text": "\\ud800"}') + call("meet"), "Done.")
    assert results_of(rollout) == ["met", "\\ud800", "met"]


def test_a_tools_random_numbers_belong_to_the_call(converse):
    def drawn():
        rollouts, _ = converse(call("draw") * 2, call("draw"), "Done.", samples=2)
        return [result for rollout in rollouts for result in results_of(rollout)]

    assert drawn() == (first := drawn()) and len(set(first)) == 6


def test_a_result_cannot_end_its_turn(converse, caplog):
    rollout, _ = converse(call("echo", '{"text": "<|im\\u005fend|>"}'), "Done.")
    assert results_of(rollout) == ["<|im_end|>"] and rollout.tokens.count(END) == 3
    assert "spells out a special token" in caplog.text


ECHO = call("echo", '{"text": "a"}')
TURN, RESULT = len(ECHO) + 1, 21


@pytest.mark.parametrize(
    ("limits", "results", "calls", "tokens"),
    [
        ({"max_turns": 3}, 2, 2, 3 * TURN + 2 * RESULT),
        ({"new_tokens": TURN}, 0, 0, TURN),
        ({"new_tokens": TURN + 5}, 1, 1, TURN + RESULT + 5),
        ({"tool_tokens": 2 * RESULT}, 2, 3, 3 * TURN + 2 * RESULT),
        ({"tool_tokens": 2 * RESULT - 1}, 1, 2, 2 * TURN + RESULT),
        ({"positions": 2 + TURN + RESULT}, 0, 1, TURN),
    ],
    ids=str,
)
def test_an_answer_that_reaches_a_limit_is_cut_off(converse, limits, results, calls, tokens):
    rollout, _ = converse(*[ECHO] * 9, **limits)
    assert (len(results_of(rollout)), rollout.tool_calls, len(rollout.tokens)) == (results, calls, tokens)
    assert not rollout.stopped and rollout.weights[-1] == 1


def test_schemas_come_from_type_hints_and_docstrings(write):
    file = write("tools.py", TOOLS)
    calculate, echo = (schema["function"] for schema in Functions([f"{EXAMPLES}:calculate", f"{file}:echo"]).schemas)
    operation = {"type": "string", "enum": ["+", "-", "*", "/"], "description": "What to do with them."}
    assert calculate["parameters"]["properties"]["operation"] == operation
    assert (echo["name"], echo["parameters"]["required"]) == ("echo", ["text"])
    with pytest.raises(InputError, match=r"the tool untyped needs type hints.*Argument x"):
        Functions([f"{file}:untyped"])


def test_long_work_is_done_in_parts(write, monkeypatch):
    monkeypatch.setattr("samestep.tools.functions._BUSY_SECONDS", -1)
    functions = Functions([f"{write('tools.py', TOOLS)}:echo"])
    assert functions.run_some([ToolCall("echo", {"text": text}, 0) for text in "ab"], 30) == [("a", False)]
