"""Finding the assistant's output in a rendered chat, on any template.

Templates need no generation tags, and a chat's beginning need not render as the beginning of the
whole (some drop earlier reasoning). So only whole chats are rendered: once as they are, and once
with a marker in place of each answer. What differs is the answer. It is then widened to the left
up to the generation prompt, and to the right over the end-of-turn token.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any

from samestep.data.examples import BadRecord, Chat
from samestep.errors import first_line

Span = tuple[int, int, float]  # characters from, to, and their weight

_MARKER = "\U000f0000\U000f0001"  # private-use characters, which no template trims or escapes
_TODAY = datetime(2026, 1, 1)
_OTHER_TEMPLATE = "set model.chat_template to a template that does"


@cache
def _with_fixed_date(source: str) -> str:
    """Some templates print today's date, which would give the same files other tokens tomorrow."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_TODAY.strftime(call[2])), source)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        choices = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
        self._stop_token = re.compile(rf"\s*(?:{choices})")

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The chat's text, and the parts of it that are trained on."""
        text = self._text(chat)
        if _MARKER in text:
            raise BadRecord("the text holds U+F0000 U+F0001, which samestep uses to find the answers")
        self._check_nothing_is_lost(chat, text)
        answers = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        places = self._locate_at_once(chat, text, answers) or [self._locate(chat, text, i) for i in answers]
        spans, previous_end = [], 0
        for index, (start, end) in zip(answers, places, strict=True):
            if self._header and (header := text.rfind(self._header, previous_end, start)) >= 0:
                start = header + len(self._header)
            previous_end = self._end_of_turn(text, end)
            spans.append((start, previous_end, chat.weights[index]))
        return text, spans

    def remarks(self, chat: Chat, text: str) -> Iterator[str]:
        """Templates drop earlier reasoning on purpose. That of the last answer is expected to stay."""
        thoughts = (chat.messages[-1].get(key) for key in ("reasoning_content", "reasoning", "thinking"))
        if any(isinstance(thought, str) and thought.strip() not in text for thought in thoughts):
            yield "the chat template leaves out the last answer's reasoning"
        calls = [call["function"] for message in chat.messages for call in message.get("tool_calls", [])]
        quoted = [
            call["arguments"] for call in calls if isinstance(call, dict) and isinstance(call.get("arguments"), str)
        ]
        if any('"' in arguments and json.dumps(arguments, ensure_ascii=False) in text for arguments in quoted):
            yield "a call's arguments are a JSON string, which the template quotes again; write them as an object"
        if any(
            weight and not m["content"].strip() and "tool_calls" not in m
            for m, weight in zip(chat.messages, chat.weights, strict=True)
        ):
            yield "an answer is empty"
        if any(token in message["content"] for message in chat.messages for token in self._turn_tokens):
            yield "a message spells out one of the template's own tokens, and it is read as that token"

    @cached_property
    def _turn_tokens(self) -> set[str]:
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        return {token for token in special if token in self._header + self._closer}

    def _text(self, chat: Chat, prompt: bool = False) -> str:
        try:
            source = _with_fixed_date(self._tokenizer.get_chat_template(None, chat.tools))
            return self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, chat_template=source, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(f"the chat template refuses this conversation: {first_line(error)}") from None

    def _marked(self, chat: Chat, indices: list[int]) -> list[str]:
        """The text around the messages at `indices`."""
        marker = {"role": "assistant", "content": _MARKER}
        messages = [marker if i in indices else message for i, message in enumerate(chat.messages)]
        return self._text(replace(chat, messages=messages)).split(_MARKER)

    def _locate_at_once(self, chat: Chat, text: str, answers: list[int]) -> list[tuple[int, int]] | None:
        """One rendering serves all turns if the template copies answers as they are, or trimmed."""
        around = self._marked(chat, answers)
        if len(around) != len(answers) + 1:
            return None
        for tidy in (str, str.strip):
            rebuilt, places = around[0], []
            for index, after in zip(answers, around[1:], strict=True):
                answer = tidy(chat.messages[index]["content"])
                places.append((len(rebuilt), len(rebuilt) + len(answer)))
                rebuilt += answer + after
            if rebuilt == text:
                return places
        return None

    def _locate(self, chat: Chat, text: str, index: int) -> tuple[int, int]:
        around = self._marked(chat, [index])
        if len(around) != 2:
            raise BadRecord(f"the chat template does not render message {index + 1} once; {_OTHER_TEMPLATE}")
        start = len(commonprefix([text, around[0]]))
        return start, len(text) - len(commonprefix([text[start:][::-1], around[1][::-1]]))

    def _end_of_turn(self, text: str, end: int) -> int:
        if stop := self._stop_token.match(text, end):
            return stop.end()
        closer = self._closer.rstrip() or self._closer
        return end + len(commonprefix([closer, text[end : end + len(closer)]]))

    @cached_property
    def _header(self) -> str:
        """What the template adds to make the model answer."""
        question = Chat([{"role": "user", "content": "?"}], [0.0])
        plain, prompted = self._text(question), self._text(question, prompt=True)
        return prompted[len(commonprefix([plain, prompted])) :]

    @cached_property
    def _closer(self) -> str:
        """What the template puts after a last answer."""
        return self._marked(Chat([{"role": "user", "content": "?"}, {}], [0.0, 1.0]), [1])[-1]

    def _check_nothing_is_lost(self, chat: Chat, text: str) -> None:
        for what, without in self._without_each_doubtful_part(chat, text):
            if self._text(without) == text:
                raise BadRecord(f"the chat template does not render {what}; {_OTHER_TEMPLATE}")

    def _without_each_doubtful_part(self, chat: Chat, text: str) -> Iterator[tuple[str, Chat]]:
        if chat.tools:
            yield "tools", replace(chat, tools=None)
        for index, message in enumerate(chat.messages):
            others = {}
            content, calls = message["content"].strip(), message.get("tool_calls", [])
            for at in range(len(calls)):
                fewer = {**message, "tool_calls": calls[:at] + calls[at + 1 :]}
                others[f"the tool call{f' {at + 1}' * (len(calls) > 1)} in message"] = {
                    key: value for key, value in fewer.items() if value != []
                }
            if (calls or message["role"] != "assistant") and content.rpartition("</think>")[2].strip() not in text:
                others[f"the text of the {message['role']} turn, message"] = {**message, "content": _MARKER}
            for what, other in others.items():
                messages = [*chat.messages[:index], other, *chat.messages[index + 1 :]]
                yield f"{what} {index + 1}", replace(chat, messages=messages)
