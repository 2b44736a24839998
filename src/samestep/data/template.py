"""Rendering a chat with its template, with loss weights by character and warnings about what the template changes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from samestep.data.answers import Answer, AnswerFinder
from samestep.data.examples import REASONING_KEYS, BadRecord, Chat
from samestep.data.rendering import AsParts, Message, Renderer

Span = tuple[int, int, float]  # start character, end character, loss weight

_THINK, _END_THINK = "<think>", "</think>"
_EACH_TURN = "data.train_on = each_turn trains on each answer as the model saw it"
_USUAL_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}


class ChatTemplate:
    """A tokenizer's chat template. `as_parts` converts text to content parts, for templates that require those."""

    def __init__(self, tokenizer: Any, as_parts: AsParts | None = None) -> None:
        @lru_cache(64)
        def finder(kwargs: str, with_tools: bool) -> AnswerFinder:
            return AnswerFinder(Renderer(tokenizer, json.loads(kwargs), with_tools, as_parts))

        self._finders = finder

    def render(self, chat: Chat, train_on: str = "answers") -> tuple[str, list[Span], set[str]]:
        """Return the chat's text, its weighted spans and its warnings. Where spans overlap, the later one wins."""
        finder = self.finder(chat.template_kwargs, bool(chat.tools))
        text, answers = finder.find(chat)
        if answers and answers[-1].message == len(chat.messages) - 1:
            text, answers[-1] = _restore_reasoning(chat.messages[-1], text, answers[-1])
        if train_on in ("last_answer", "each_turn"):
            answers = [answer for answer in answers if answer.message == answers[-1].message]
        spans = [(0, len(text), 1.0)] if train_on == "all" else []
        generated: dict[int, str] = {}
        for answer in answers:
            generated[answer.message] = generated.get(answer.message, "") + text[answer.start : answer.end]
            spans += _spans(chat, text, answer)
        remarks = {*chat.remarks, *_record_warnings(chat, finder)}
        for index in (index for index in generated if chat.weights[index]):
            remarks.update(_answer_warnings(chat, index, generated[index], is_last=index == answers[-1].message))
        remarks.update(_format_warnings(chat, text, [item for item in answers if chat.weights[item.message]], finder))
        for answer in answers if finder.format.has_stop else ():
            following = [message["role"] for message in chat.messages[answer.message + 1 : answer.message + 2]]
            if chat.weights[answer.message] and not answer.stop and following not in (["assistant"], ["tool"]):
                remarks.add("the chat template follows an answer with no token at which generation stops")
        if answers and chat.weights[answers[-1].message] and answers[-1].missing_prompt:
            remarks.add(
                "the last answer does not follow the generation prompt that the model will get; if the chat template "
                "has a switch such as enable_thinking, set it in data.chat_template_kwargs to match the data"
            )
        return text, spans, remarks

    def text(self, chat: Chat) -> str:
        """Render a chat as transformers' `apply_chat_template` does."""
        return self.finder(chat.template_kwargs, bool(chat.tools)).renderer.text(chat.messages, chat.tools)

    def prompt(self, content: str, kwargs: Mapping[str, Any] | None = None) -> str:
        """Render a user's message, followed by the generation prompt."""
        return self.prompt_for(Chat([{"role": "user", "content": content}], [0.0], None, dict(kwargs or {})))

    def prompt_for(self, chat: Chat) -> str:
        """Render a chat, followed by the generation prompt."""
        return self.finder(chat.template_kwargs, bool(chat.tools)).renderer.text(chat.messages, chat.tools, True)

    def stops(self, kwargs: Mapping[str, Any] | None = None) -> list[str]:
        """The strings that end an answer or a tool call. They are trained on, and generation should stop at them."""
        stops = list(self.finder(kwargs or {}, with_tools=False).format.stops)
        with suppress(BadRecord):  # the template may refuse tools
            stops += self.finder(kwargs or {}, with_tools=True).format.stops
        return list(dict.fromkeys(stops))

    def finder(self, kwargs: Mapping[str, Any], with_tools: bool) -> AnswerFinder:
        """What has been learned about the template with these `chat_template_kwargs`."""
        return self._finders(json.dumps(kwargs, default=str), with_tools)


def single_tokens(tokenizer: Any, texts: list[str]) -> list[int]:
    """The ids of the `texts` that are a single added token."""
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()} if texts else {}
    return [added[text] for text in texts if text in added]


def each_turn(chat: Chat) -> list[Chat]:
    """One chat for each trained answer, ending with that answer."""
    ends = [at + 1 for at, weight in enumerate(chat.weights) if weight] or [len(chat.messages)]
    return [replace(chat, messages=chat.messages[:end], weights=chat.weights[:end]) for end in ends]


def _split_reasoning(message: Message) -> tuple[list[str], str]:
    """Split a message into its reasoning, from a key or from before `</think>`, and the rest of its text."""
    inline, _, rest = message["content"].rpartition(_END_THINK)
    thoughts = [*inline.replace(_THINK, _END_THINK).split(_END_THINK), *map(message.get, REASONING_KEYS)]
    return [thought.strip() for thought in thoughts if isinstance(thought, str) and thought.strip()], rest.strip()


def _restore_reasoning(message: Message, text: str, answer: Answer) -> tuple[str, Answer]:
    """Put back the last answer's reasoning, which templates written only for inference remove."""
    content, reply_end = message["content"].strip(), answer.end - len(answer.stop)
    if _END_THINK not in content or text[answer.start : reply_end].strip() != _split_reasoning(message)[1]:
        return text, answer
    prompt = text[: answer.start] + answer.missing_prompt
    if answer.missing_prompt.strip() == _THINK:
        content = content.removeprefix(_THINK).lstrip()
    elif answer.missing_prompt or not content.startswith(_THINK) or prompt.rstrip().endswith(_END_THINK):
        return text, answer  # the prompt has switched reasoning off
    end = len(prompt) + len(content) + len(answer.stop)
    return prompt + content + text[reply_end:], answer._replace(start=len(prompt), end=end, missing_prompt="")


def _spans(chat: Chat, text: str, answer: Answer) -> Iterator[Span]:
    """An answer's weighted spans. Content parts have their own weights, and other text has the turn's weight."""
    weight, at = chat.weights[answer.message], answer.start
    parts = chat.parts.get(answer.message, [])
    content = "".join(part for part, _ in parts)
    if parts and weight:
        kept = next((item for item in (content, content.strip()) if text.find(item, at, answer.end) >= 0), None)
        if kept is None:
            raise BadRecord(
                f"the parts of message {answer.message + 1} have weights, and the chat template rewrites its text, so "
                "they cannot be found; give reasoning as reasoning_content, or weigh the whole turn"
            )
        start = text.rfind(kept, at, answer.end - len(answer.stop))
        yield at, start, weight
        at, end = start - content.index(kept), start + len(kept)
        for part, part_weight in parts:
            if max(at, start) < min(at + len(part), end):
                yield max(at, start), min(at + len(part), end), weight * part_weight
            at += len(part)
        at = end
    yield at, answer.end, weight


def _answer_warnings(chat: Chat, index: int, generated: str, is_last: bool) -> Iterator[str]:
    message = chat.messages[index]
    thoughts, reply = _split_reasoning(message)
    lost_thought, lost_reply = any(thought not in generated for thought in thoughts), reply not in generated
    if lost_thought and is_last:
        yield "the chat template leaves out the last answer's reasoning"
    elif lost_thought:
        yield f"the chat template leaves out the reasoning of earlier answers; {_EACH_TURN}"
    elif lost_reply and "tool_calls" in message and not is_last:
        yield f"the chat template leaves out the text beside earlier tool calls, as if it were reasoning; {_EACH_TURN}"
    elif lost_reply:
        yield "the chat template changes an answer's text, or leaves out a part of it"
    if not message["content"].strip() and "tool_calls" not in message:
        yield "an answer is empty"


def _format_warnings(chat: Chat, text: str, answers: list[Answer], finder: AnswerFinder) -> Iterator[str]:
    """Warn where the template renders an answer differently from how the model would generate it."""
    renderer = finder.renderer
    has_reasoning_format = _END_THINK not in renderer.source and any(map(renderer.mentions, REASONING_KEYS))
    for before, answer in zip([None, *answers], answers, strict=False):
        message, generated = chat.messages[answer.message], text[answer.start : answer.end]
        if has_reasoning_format and _END_THINK in generated:
            yield (
                "this chat template has its own form for reasoning, so text in <think> tags is trained on as part of "
                "the answer; move it to the turn's reasoning_content"
            )
        if before and before.message == answer.message and "tool_calls" in message and message["content"].strip():
            yield f"the chat template moves the text beside a tool call behind the call's result; {_EACH_TURN}"
        if answer.stop and answer.stop not in (*finder.format.stops, renderer.tokenizer.eos_token):
            yield f"the chat template ends earlier answers with {answer.stop}, which is no stop token; {_EACH_TURN}"


def _record_warnings(chat: Chat, finder: AnswerFinder) -> Iterator[str]:
    mentions = finder.renderer.mentions
    if not finder.format.has_stop:
        yield (
            "the chat template ends an answer with no token at which generation can stop, so the tokenizer's EOS "
            "is added after the last answer; write {{ eos_token }} after every answer in the template"
        )
    for name in (name for name in chat.template_kwargs if not mentions(name)):
        yield f"the chat template does not use {name}, of chat_template_kwargs"
    for message in chat.messages:
        for key in message.keys() - _USUAL_KEYS:
            if not mentions(key) and (key, message["role"]) != ("name", "tool"):
                yield f"the key {key} of a message is not used"
        if any(isinstance(call["function"].get("arguments"), str) for call in message.get("tool_calls", ())):
            yield "a call's arguments are not a JSON object, and reach the chat template as text"
        if any(token in message["content"] for token in finder.format.control_tokens):
            yield "a message spells out one of the template's own tokens, and it is read as that token"
