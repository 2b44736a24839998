"""Calling a chat template, with content, tools and arguments in the forms that it expects.

Templates disagree on these forms, and many render nonsense for the wrong one without failing. Each form is therefore
tried on a small probe chat whose texts are marks (unique placeholders). The form is right if the marks appear in the
output.
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from samestep.data.examples import BadRecord
from samestep.errors import first_line, reraise_as

Message = dict[str, Any]
AsParts = Callable[[str], list[dict[str, str]]]

#: A mark is all digits, which no template trims, escapes or changes the case of.
MARK_PREFIX = "90817263544536271807"
MARK = re.compile(rf"{MARK_PREFIX}(\d{{7}})(\d{{4}})")
_TODAY = datetime(2026, 1, 1)


def mark(message: int, call: int = 0) -> str:
    """The placeholder for a message's text, or for the arguments of its n-th tool call, counted from 1."""
    return f"{MARK_PREFIX}{message:07}{call:04}"


def marked(role: str, index: int) -> Message:
    return {"role": role, "content": mark(index)}


def marked_exchange(name: str = "look", call_id: str = "a1b2c3d4e") -> list[Message]:
    """A question, a tool call and its result."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"query": mark(1, 1)}}}
    return [
        marked("user", 0),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        marked("tool", 2) | {"name": name, "tool_call_id": call_id},
    ]


def _probe_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for."}}}
    return {"name": name, "description": "Looks it up.", "parameters": parameters | {"required": ["query"]}}


def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare tool schema in OpenAI's `{type: function, function: ...}`."""
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


@cache
def _with_fixed_date(source: str) -> str:
    """Fix the date that some templates print, so that the same files give the same tokens on any day."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_TODAY.strftime(call[2])), source)


def _text_parts(content: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}]


class Renderer:
    """One template with one set of `chat_template_kwargs`. A tokenizer may have another template for tools."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], with_tools: bool, as_parts: AsParts | None) -> None:
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents", "kwargs"}
        for name in reserved.intersection(kwargs):
            raise BadRecord(f"chat_template_kwargs cannot set {name}, which is an argument of apply_chat_template")
        with reraise_as(BadRecord, "cannot choose a chat template", ValueError):
            self.source = _with_fixed_date(tokenizer.get_chat_template(None, [] if with_tools else None))
        self.tokenizer, self._kwargs, self._with_tools, self._as_parts = tokenizer, kwargs, with_tools, as_parts
        self._names = set(re.findall(r"\w+", self.source))
        question = [marked("user", 0), marked("assistant", 1)]
        if as_parts is None and mark(0) not in self._try_apply(question):
            self._as_parts = _text_parts
            if mark(0) not in self._try_apply(question):
                self._as_parts = None

    def text(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        if any("tool_calls" in message for message in messages) and self._wants_json_arguments:
            messages = list(map(_with_json_arguments, messages))
        return self._apply(messages, tools and list(map(self._in_expected_form, tools)), prompt)

    def probe(self, messages: list[Message], prompt: bool = False, must_work: bool = False) -> str:
        """Render a probe chat. Returns an empty string if the template refuses it, unless `must_work` is set."""
        tools = [wrapped(_probe_tool("look"))] if self._with_tools else None
        with suppress(BadRecord):
            return self.text(messages, tools, prompt)
        try:  # some templates insist on a system message
            return self.text([{"role": "system", "content": "Be brief."}, *messages], tools, prompt)
        except BadRecord:
            return self.text(messages, tools, prompt) if must_work else ""

    def mentions(self, name: str) -> bool:
        return name in self._names

    def _apply(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        if self._as_parts:
            messages = [message | {"content": self._as_parts(message["content"])} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **self._kwargs,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(f"the chat template refuses this conversation: {first_line(error)}") from None

    def _try_apply(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        with suppress(BadRecord):
            return self._apply(messages, tools, prompt=False)
        return ""

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """Whether tool arguments must be a JSON string. Such templates fail on a dict, or print its Python repr."""
        messages = marked_exchange()[:2]
        tools = [self._in_expected_form(wrapped(_probe_tool("look")))] if self._with_tools else None
        text = self._try_apply(messages, tools)
        if mark(1, 1) in text and repr({"query": mark(1, 1)}) not in text:
            return False
        return mark(1, 1) in self._try_apply(list(map(_with_json_arguments, messages)), tools)

    @cached_property
    def _tool_forms(self) -> tuple[bool, bool]:
        """Whether the template renders a bare tool schema, and whether it renders a wrapped one."""
        question, tool = [marked("user", 0), marked("assistant", 1)], _probe_tool(mark(2))
        return mark(2) in self._try_apply(question, [tool]), mark(2) in self._try_apply(question, [wrapped(tool)])

    def _in_expected_form(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Wrap or unwrap a tool schema, if the template renders only one of the two forms."""
        reads_bare, reads_wrapped = self._tool_forms
        if reads_bare == reads_wrapped:
            return tool
        return wrapped(tool) if reads_wrapped else tool.get("function", tool)


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_json_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"].get("arguments", {})
        as_json = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(with_arguments(call, as_json))
    return message | {"tool_calls": calls}
