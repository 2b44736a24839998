"""Finding the text that the model would generate in a rendered chat, for any template, in linear time.

Templates need no generation tags. Rendering each prefix of the chat would not work, because many templates drop earlier
reasoning. The full chat is rendered three times, with marks (unique placeholders) in place of some of its text:

1. The outline has marks for all texts and tool arguments. It shows that the template drops nothing, the order in
   which it writes things, and where each generation prompt and stop token is.
2. The frame has marks in the assistant's turns only. It gives the exact text from each stop token to the next prompt.
3. The real text is searched for those pieces in order. The text between them is what the model generates.

Chats with the same roles and calls share one outline.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from samestep.data.examples import REASONING_KEYS, BadRecord, Chat
from samestep.data.rendering import MARK, MARK_PREFIX, Message, Renderer, mark, with_arguments
from samestep.data.turn_format import Opening, TurnFormat

_OTHER_TEMPLATE = "set model.chat_template to a template that does"
_MAX_CACHED_OUTLINES = 256
_TOOLS_INDEX = 9_999_999  # the message index in the marks that stand for tool definitions


class Answer(NamedTuple):
    """A range of text that the model generates. A turn has two if the template puts a tool result inside it."""

    message: int
    start: int
    end: int
    stop: str  # the token that ends it, if any does
    missing_prompt: str  # the end of the generation prompt, if the text does not have it


class _Slot(NamedTuple):
    """The place of an answer in the outline, with the template's text around it."""

    message: int
    first: str  # the answer's first and last mark
    last: str
    opening: Opening
    lead: str  # from the opening to the first mark
    closing: str  # from the last mark through the stop token
    stop: str
    is_prompted: bool  # False if it directly follows another answer


class AnswerFinder:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.format = renderer, TurnFormat(renderer)
        self._outlines: dict[str, list[_Slot]] = {}

    def find(self, chat: Chat) -> tuple[str, list[Answer]]:
        text = self._text(chat.messages, chat.tools)
        if MARK_PREFIX in text:
            raise BadRecord(f"the text holds the number {MARK_PREFIX}, which samestep uses to find the answers")
        framed = [_marked_answer(m, at) if m["role"] == "assistant" else m for at, m in enumerate(chat.messages)]
        slots = self._outline(chat, framed)
        return text, list(self._locate(chat, text, self._text(framed, chat.tools), slots)) if slots else []

    def _text(self, messages: list[Message], tools: list[Any] | None) -> str:
        text, last = self.renderer.text(messages, tools), messages[-1]
        return text + self.format.appended("tool_calls" in last) if last["role"] == "assistant" else text

    def _outline(self, chat: Chat, framed: list[Message]) -> list[_Slot]:
        messages = [m if m["role"] == "assistant" else m | {"content": mark(at)} for at, m in enumerate(framed)]
        has_text = [bool(m["content"].rpartition("</think>")[2].strip()) for m in chat.messages]
        if (slots := self._outlines.get(key := repr((messages, chat.tools, has_text)))) is None:
            tools = chat.tools and [_marked_tool(tool, number) for number, tool in enumerate(chat.tools)]
            outline = self._text(messages, tools)
            self._check_nothing_is_lost(chat, has_text, Counter(match[0] for match in MARK.finditer(outline)))
            if len(self._outlines) >= _MAX_CACHED_OUTLINES:
                self._outlines.clear()
            slots = self._outlines[key] = list(self._find_slots(messages, outline))
        return slots

    def _check_nothing_is_lost(self, chat: Chat, has_text: list[bool], written: Counter[str]) -> None:
        def lost(what: str) -> BadRecord:
            return BadRecord(f"the chat template does not render {what}; {_OTHER_TEMPLATE}")

        for number, tool in enumerate(chat.tools or []):
            if _marked_tool(tool, number) != tool and not written[mark(_TOOLS_INDEX, number)]:
                raise lost("tools")
        for at, message in enumerate(chat.messages):
            role, calls = message["role"], len(message.get("tool_calls", ()))
            for number in range(1, calls + 1):
                if not written[mark(at, number)]:
                    raise lost(f"the tool call{f' {number}' * (calls > 1)} in message {at + 1}")
            if role == "assistant" and (written[mark(at)] > 1 or not (calls or written[mark(at)])):
                raise lost(f"message {at + 1} once")
            # Some templates take the text beside a call for reasoning, and drop it from earlier turns only.
            if has_text[at] and not written[mark(at)] and not (calls and self.format.writes_text_with_calls):
                raise lost(f"the text of the {role} turn, message {at + 1}")

    def _find_slots(self, messages: list[Message], outline: str) -> Iterator[_Slot]:
        groups = [(index, list(group)) for index, group in groupby(MARK.finditer(outline), lambda match: int(match[1]))]
        at, speaker = 0, "system"
        for number, (index, marks) in enumerate(groups):
            role = "system" if index == _TOOLS_INDEX else messages[index]["role"]
            if role != "assistant":
                at, speaker = marks[-1].end(), role
                continue
            before = outline[at : marks[0].start()]
            if (opening := self.format.opening(before, speaker)) is None:
                raise _not_found(index, "its generation prompt is not how it begins an answer")
            inside = outline[marks[0].end() : marks[-1].start()]
            if len(marks) > 1 and any(stop in inside for stop in self.format.stops):
                raise _not_found(index, "generation would stop in the middle of it")
            following = groups[number + 1][1][0].start() if number + 1 < len(groups) else len(outline)
            has_calls = any(int(match[2]) for match in marks)
            closing, stop = self.format.closing(outline[marks[-1].end() : following], has_calls)
            yield _Slot(index, marks[0][0], marks[-1][0], opening, before[opening.at :], closing, stop, speaker != role)
            at, speaker = marks[-1].end() + len(closing), role

    def _locate(self, chat: Chat, text: str, frame: str, slots: list[_Slot]) -> Iterator[Answer]:
        stop_at = 0  # in the frame, where the previous answer's stop token begins
        previous: Answer | None = None
        for slot in slots:
            first = frame.find(slot.first, stop_at)
            if first < 0 or (prompt_at := _prompt_in(frame, first, slot)) < stop_at:
                raise _not_found(slot.message)
            # Only the prompt's first piece is certain to be present. The rest may depend on the answer's reasoning.
            between = frame[stop_at : prompt_at + len("".join(slot.opening.prompt[:1] if slot.opening.shared else ()))]
            if previous is None:
                index = 0 if text.startswith(between) else -1
            else:
                index = _find_after(chat.messages[previous.message], text, previous.start, between)
                yield previous._replace(end=index + len(previous.stop))
            last = frame.find(slot.last, first) + len(slot.last)
            if index < 0 or not frame.startswith(slot.closing, last):
                raise _not_found(slot.message)
            start, missing = self.format.start(text, index + prompt_at - stop_at, slot.opening.prompt)
            previous = Answer(slot.message, start, start, slot.stop, missing if slot.is_prompted else "")
            stop_at = last + len(slot.closing) - len(slot.stop)
        assert previous is not None
        if not text.endswith(rest := frame[stop_at:], previous.start):
            raise _not_found(previous.message)
        yield previous._replace(end=len(text) - len(rest) + len(previous.stop))


def _not_found(message: int, why: str = "the text around it depends on what it says") -> BadRecord:
    return BadRecord(
        f"cannot tell which tokens of message {message + 1} the model would generate with this chat template, "
        f"since {why}; set model.chat_template to another"
    )


def _marked_answer(message: Message, index: int) -> Message:
    marked = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [with_arguments(call, {"query": mark(index, n)}) for n, call in enumerate(calls, 1)]
    marked["content"] = "" if calls and not message["content"].strip() else mark(index)
    return marked


def _marked_tool(tool: dict[str, Any], number: int) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _marked_tool(tool["function"], number)}
    return tool | {"name": mark(_TOOLS_INDEX, number)} if "name" in tool else tool


def _prompt_in(frame: str, first_mark: int, slot: _Slot) -> int:
    if frame.endswith(slot.lead, 0, first_mark):
        return first_mark - len(slot.lead)
    # The user's text may change how the answer begins, as when a tool result is sent as a user turn.
    shared, at = slot.opening.shared, first_mark
    for _ in range(slot.lead.count(shared)):
        at = frame.rfind(shared, 0, max(at, 0))
    return at if shared else -1


def _find_after(message: Message, text: str, start: int, between: str) -> int:
    """The index of `between` after the answer at `start`, skipping occurrences in the answer's own text."""
    if not between:  # the next answer follows at once
        content = message["content"].strip()
        return index + len(content) if (index := text.find(content, start)) >= 0 else -1
    index = text.find(between, start)
    for string in _strings([message["content"], *map(message.get, (*REASONING_KEYS, "tool_calls"))]):
        if between in string and 0 <= (at := text.find(string.strip(), start)) <= index:
            index = text.find(between, max(index, at + len(string.strip())))
    return index


def _strings(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            yield from _strings(value.values() if isinstance(value, dict) else value)
