"""How a chat template writes tool calls and their results.

The model's tokens are decoded only to be parsed. What follows them is rendered apart, after a stand-in for the model's
turn, because many templates would rewrite the real one, and tokenizing it again could give other ids.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from samestep.data.answers import AnswerFinder
from samestep.data.examples import BadRecord, Chat
from samestep.data.rendering import MARK, MARK_PREFIX, Message, mark, marked
from samestep.data.template import single_tokens
from samestep.errors import InputError, first_line
from samestep.tools.response_templates import RESPONSE_TEMPLATES, ResponseTemplate

#: The name in the result of a call that could not be read.
UNKNOWN = "unknown"
_PROBE_ARGUMENTS = {"query": 'a "b"', "count": 2}
_PROBE_PROPERTIES = {
    "query": {"type": "string", "description": "What to look for."},
    "count": {"type": "integer", "description": "How many."},
}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Searches the shelves.",
        "parameters": {"type": "object", "properties": _PROBE_PROPERTIES, "required": ["query"]},
    },
}


class Turn(NamedTuple):
    message: Message  # the assistant's, with any `tool_calls` in OpenAI's form
    problem: str | None = None  # why its calls could not be read


class CallFormat:
    """Of one template with one set of `chat_template_kwargs`. Raises `InputError` if it is not understood."""

    def __init__(self, finder: AnswerFinder, name: str) -> None:
        """`name` says whose template it is."""
        self._finder, self._tokenizer = finder, finder.renderer.tokenizer
        added = self._tokenizer.added_tokens_decoder.values()
        source = finder.renderer.source
        control = {t.content for t in added if t.content.strip() and (t.special or t.content in source)}
        self._control = re.compile("|".join(map(re.escape, sorted({*control, MARK_PREFIX}, key=len, reverse=True))))
        try:
            self._template = self._find_response_template()
            #: The text with which the model hands over to the tools.
            self.stop = self._render_results(["look_up"], [mark(2)])[0]
        except BadRecord as error:
            cause = str(error).partition("; set model.chat_template")[0]
            raise InputError(
                f"objective.tools cannot be used with the chat template of {name}: {cause}. "
                "Set model.chat_template to chatml, or to a template of a model that calls tools"
            ) from None
        self._takes_several_calls = False
        with suppress(BadRecord):
            self._takes_several_calls = bool(self._render_results(["look_up"] * 2, [mark(2), mark(3)]))

    def parse(self, before: str, text: str, tools: Sequence[Mapping[str, Any]]) -> Turn:
        """`text` is a turn without its stop token, and `before` is the end of what precedes it."""
        turn = _parse(self._template, before, text, tools)
        if len(turn.message.get("tool_calls", ())) > 1 and not self._takes_several_calls:
            return Turn({"role": "assistant", "content": text}, "a turn can have only one call")
        return turn

    def result_ids(self, results: Sequence[Message], ending: str) -> tuple[list[int], bool]:
        """The ids from the model's stop token to its next turn, and whether a result spells out a control token.

        Such text gets ordinary tokens. `ending` is the model's stop token, with any text that came after it.
        """
        spelled: list[str] = []

        def hidden(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return mark(len(spelled) - 1)

        names, contents = ([self._control.sub(hidden, m[key]) for m in results] for key in ("name", "content"))
        stop, text = self._render_results(names, contents, must_show=False)
        if ending.startswith(stop):
            text = text.removeprefix(ending[len(stop) :])
        elif stop != self._finder.format.stops[0]:  # The model ended as if it had answered, and did not hand over.
            text = stop + text
        pieces = MARK.split(text)
        ids = self._encode(pieces[0])
        for number, after in zip(pieces[1::3], pieces[3::3], strict=True):
            ids += [token for character in spelled[int(number)] for token in self._encode(character)]
            ids += self._encode(after)
        return ids, bool(spelled)

    def _encode(self, text: str) -> list[int]:
        """After a stop token, since some tokenizers treat the start of a text differently."""
        lead = self.stop if single_tokens(self._tokenizer, [self.stop]) else self._tokenizer.eos_token or ""
        return self._tokenizer(lead + text, add_special_tokens=False, verbose=False).input_ids[bool(lead) :]

    def _render_results(self, names: Sequence[str], contents: Sequence[str], must_show: bool = True) -> tuple[str, str]:
        """The stop token after calls of these tools, and all that follows it through the generation prompt."""
        last, ids = mark(1, 1), [f"call{number:05}" for number in range(len(names))]
        calls = [_call(name, {"query": last}) | {"id": call_id} for name, call_id in zip(names, ids, strict=True)]
        results = [
            {"role": "tool", "name": name, "tool_call_id": call_id, "content": content}
            for name, call_id, content in zip(names, ids, contents, strict=True)
        ]
        messages = [marked("user", 0), {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        _, found, tail = self._finder.renderer.probe(messages, prompt=True, must_work=True).rpartition(last)
        generated, stop = self._finder.format.closing(tail, has_calls=True)
        if not found or stop not in (*self._finder.format.stops, self._tokenizer.eos_token):
            raise BadRecord("it ends a tool call with no token at which generation can stop")
        if must_show and not all(content in tail[len(generated) :] for content in contents):
            raise BadRecord("it leaves out a tool's result")
        return stop, tail[len(generated) :]

    def _find_response_template(self) -> ResponseTemplate:
        question, call = {"role": "user", "content": "Where?"}, _call("look_up", _PROBE_ARGUMENTS)
        if "Searches the shelves." not in self._finder.renderer.text([question], [_PROBE_TOOL], prompt=True):
            raise BadRecord("it does not show the tools to the model")
        calling = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "call00000"}]}
        text, (answer, *_) = self._finder.find(Chat([question, calling], [0.0, 1.0], [_PROBE_TOOL]))
        before, written = text[: answer.start], text[answer.start : answer.end].removesuffix(answer.stop)
        own: Any = getattr(self._tokenizer, "response_template", None)
        for template in (*RESPONSE_TEMPLATES, *[ResponseTemplate(own, "")] * bool(own)):
            if _parse(template, before, written, [_PROBE_TOOL]).message.get("tool_calls") == [call]:
                return template
        raise BadRecord(f"samestep cannot parse its calls, such as {written!r}")


def _call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _parse(template: ResponseTemplate, before: str, text: str, tools: Sequence[Any]) -> Turn:
    try:
        fields = parse_response(text, template.spec, prefix=before, tools=list(tools))
        content = fields.get("content") or ""
        if isinstance(content, list):  # the texts before, between and after the calls
            content = "\n".join(filter(None, content))
        message = {"role": "assistant", **fields, "content": content}
        if template.opener and template.opener in content:
            raise ValueError("it does not have the form of a call")
        if calls := fields.get("tool_calls"):
            message["tool_calls"] = [_normalized(call["function"]) for call in calls]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        problem = f"the call cannot be read: {first_line(error.__cause__ or error)}"
        return Turn({"role": "assistant", "content": text}, problem)
    return Turn(message)


def _normalized(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it has no name")
    arguments = function.get("arguments", function.get("parameters"))
    return _call(function["name"], {} if arguments is None else arguments)
