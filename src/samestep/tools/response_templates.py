"""The common forms of a tool call, as response templates for transformers' parser.

None is tied to a model's name. `CallFormat` takes the first that reads back a call which the chat template has written.
"""

from typing import Any, NamedTuple


class ResponseTemplate(NamedTuple):
    spec: dict[str, Any]
    opener: str  # a text that only a call has, by which one is noticed that the parser did not match


def _template(opener: str, call: dict[str, Any], anchor: str = r"<think>\s*", **fields: Any) -> ResponseTemplate:
    """Of the prompt, the parser sees only `anchor`, if the prompt ends with that opening of the reasoning."""
    function = {"name": "{name}", "arguments": "{content}"} if "<name>" in call["open_pattern"] else "{content}"
    calls = {"content": "json", "repeats": True, "transform": {"function": function}} | call
    defaults = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {"repeats": True}}
    spec = {
        "start_anchor_pattern": rf"\A(?:.*(?={anchor}\Z)|.*)",
        "fields": (fields or defaults) | {"tool_calls": calls},
    }
    return ResponseTemplate(spec, opener)


def _tagged(name: str, argument: str) -> ResponseTemplate:
    """Each argument is text between tags, and takes its type from the tool's schema."""
    call = {"open_pattern": rf"<tool_call>\s*{name}", "close": "</tool_call>", "content": "xml-inline"}
    return _template("<tool_call>", call | {"content_args": {"tag_pattern": argument}})


RESPONSE_TEMPLATES = (
    # Qwen2.5, Qwen3 and the built-in ChatML: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
    _template("<tool_call>", {"open_pattern": "<tool_call>", "close": "</tool_call>"}),
    # Qwen3.5 and Nemotron: <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    _tagged(r"<function=(?P<name>[^>\n]+)>", r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    # GLM: <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    _tagged(r"(?P<name>[^<\s]+)", r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    # Llama 3, where the call is the entire answer: {"name": "add", "parameters": {"a": 1}}
    _template(
        "<|python_tag|>",
        {"open_pattern": r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{[^{}]*"name"\s*:[^{}]*"parameters"\s*:)'},
    ),
    # Mistral: [TOOL_CALLS]add[ARGS]{"a": 1}
    _template(
        "[TOOL_CALLS]",
        {"open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", "close_pattern": r"(?=\[TOOL_CALLS\])"},
        r"\[THINK\]",
        reasoning_content={"open": "[THINK]", "close": "[/THINK]"},
        content={"repeats": True},
    ),
    # gpt-oss, which names the tool before or after the channel: to=functions.add<|channel|>...<|message|>{"a": 1}
    _template(
        "<|constrain|>",
        {"open_pattern": r"to=functions\.(?P<name>[^<\s]+).*?<\|message\|>", "close": "<|call|>"},
        thinking={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        content={
            "open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>",
            "close": "<|end|>",
            "repeats": True,
        },
    ),
    # Gemma 4: <|tool_call>call:add{a:1,unit:<|"|>m<|"|>}<tool_call|>
    _template(
        "<|tool_call>",
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)",
            "close": "<tool_call|>",
            "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
        },
        r"<\|channel>thought\n",
        reasoning_content={"open": "<|channel>thought\n", "close": "<channel|>"},
        content={"repeats": True},
    ),
)
